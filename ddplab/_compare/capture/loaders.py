"""DataLoaders: the ranks note their batches, and one process gets them all together."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import IterableDataset

from ddplab._compare.capture.context import Context
from ddplab._compare.capture.forwards import Forwards
from ddplab._compare.records import Batches, Coverage, Deal, Epoch, LoaderKey
from ddplab._record import private
from ddplab._record.patching import patch
from ddplab._trace.events import Stack

_MOST_INDICES = 1_000_000  # noted by one rank


class Loaders:
    def __init__(self, context: Context, forwards: Forwards) -> None:
        self._context, self._account, self._forwards = context, context.account, forwards
        self._datasets: list[tuple[Callable[[], object], list[tuple[Stack, object]]]] = []
        self._keys: weakref.WeakKeyDictionary[Any, LoaderKey] = weakref.WeakKeyDictionary()
        self._room = _MOST_INDICES
        # The epochs that the next backward pass trains on, with the evaluations before each.
        self._feeding: dict[int, tuple[Epoch, int]] = {}
        forwards.after_backward.append(self._after_backward)
        patch("torch.utils.data:DataLoader.__init__")(self._construct)
        patch(private.NEXT_INDICES)(self._next_indices)
        patch(private.NEXT_BATCH)(self._next_batch)

    def _construct(self, original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if not self._context.is_on or type(loader.batch_sampler).__hash__ is None:
            return
        with self._context.guarded():
            if hasattr(loader.batch_sampler, "__weakref__"):
                is_users = self._context.recorder.sources.is_users(
                    sys._getframe(2).f_code.co_filename
                )
                key = self._keys[loader.batch_sampler] = self._key(loader, is_users)
                if deal := self._context.part.deals.get(key):
                    self._enlarge(loader, deal)

    def _key(self, loader: Any, is_users: bool) -> LoaderKey:
        """A key that finds this loader in the other run.

        Lightning and Accelerate rebuild the user's loader around the same dataset. The rebuilt
        loader gets the key of the original.
        """
        dataset, stack = loader.dataset, self._context.here()
        if isinstance(dataset, IterableDataset) and not is_users:
            dataset = getattr(dataset, "dataset", dataset)
        number = next((n for n, (ref, _) in enumerate(self._datasets) if ref() is dataset), None)
        if number is None:
            number = len(self._datasets)
            ref = weakref.ref(dataset) if hasattr(dataset, "__weakref__") else lambda: dataset
            self._datasets.append((ref, []))
        made, sampler = self._datasets[number][1], _innermost(loader.batch_sampler)
        if is_users or not made:
            if stack not in [theirs for theirs, _ in made]:
                made.append((stack, id(sampler)))
            which = [theirs for theirs, _ in made].index(stack)
        else:
            which = next((n for n, (_, s) in enumerate(made) if s == id(sampler)), len(made) - 1)
        self._account.loaders.setdefault((number, which), (stack, []))
        return number, which

    def _enlarge(self, loader: Any, deal: Deal) -> None:
        sampler, trains = _innermost(loader.batch_sampler), any(e.has_trained for e in deal.epochs)
        own = vars(sampler).get("batch_size")
        if deal.batch_size is None or not isinstance(own, int):
            return
        size = deal.batch_size // self._context.part.pieces if trains else deal.batch_size
        if size == own or (size < own and all(len(epoch.batches) < 2 for epoch in deal.epochs)):
            return
        sampler.batch_size = size
        if loader.batch_size is not None:
            vars(loader)["batch_size"] = size  # A DataLoader refuses to have it set.
        self._account.adjust(f"gave one process batches of {size:,} in place of {own:,}")
        if trains:
            self._account.scale, self._account.own_batch = size / own, own

    def _next_indices(self, original: Any, iterator: Any) -> Any:
        state = vars(iterator)
        if self._context.is_on and state["_sampler_iter"] is not state.get("_ddplab_indices"):
            with self._context.guarded():
                self._begin(state)
        return original(iterator)

    def _begin(self, state: dict[str, Any]) -> None:
        sampler, dataset = state["_index_sampler"], state["_dataset"]
        if type(sampler).__hash__ is None or (key := self._keys.get(sampler)) is None:
            return
        is_indexed = not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__")
        epoch, epochs = Epoch(len(dataset) if is_indexed else None), self._account.loaders[key][1]
        batches = state["_sampler_iter"]
        if self._context.part.leads:
            batches = self._noted(batches, epoch, _count(sampler) if is_indexed else None)
        elif (deal := self._context.part.deals.get(key)) and len(epochs) < len(deal.epochs):
            theirs = deal.epochs[len(epochs)]
            if theirs.has_trained and is_indexed and theirs.length == epoch.length:
                batches = self._followed(batches, theirs)
        epochs.append(epoch)
        state.update(_sampler_iter=batches, _ddplab_indices=batches, _ddplab_epoch=epoch)

    def _noted(self, batches: Iterator[Any], epoch: Epoch, count: int | None) -> Iterator[Any]:
        is_complete = True
        for batch in batches:
            is_complete = is_complete and self._room > 0
            if is_complete and (epoch.length is not None or len(epoch.batches) < 2):
                if all(hasattr(index, "__index__") for index in batch):
                    epoch.batches.append([int(index) for index in batch])
                else:
                    epoch.length = None
                    epoch.batches.append([0] * len(batch))
                self._room -= len(batch)
                # A loop may stop after the last batch without exhausting this generator.
                epoch.is_whole = len(epoch.batches) == count
            yield batch
        epoch.is_whole = is_complete

    def _followed(self, batches: Iterator[Any], theirs: Epoch) -> Iterator[Any]:
        """The ranks' batches, if those are the same epoch in another order, or padded."""
        pieces = self._context.part.pieces
        most = len(theirs.batches) * pieces
        if theirs.is_whole:
            most = max(most, 2 * (theirs.length or 0))
        own: Batches = [[int(index) for index in batch] for batch in islice(batches, most)]
        if fault := _coverage(theirs, own, self._context.part.leaders):
            coverage = Coverage(self._account.count, self._context.here(), *fault)
            self._account.coverage = self._account.coverage or coverage
            return chain(own, batches)
        dealt: Batches = []
        for number, batch in enumerate(theirs.batches):
            mine = own[number * pieces : (number + 1) * pieces]
            if sorted(chain(*mine)) != sorted(batch):
                self._account.adjust("gave one process the ranks' order of samples and padding")
                size = -(-len(batch) // pieces)
                mine = [batch[start : start + size] for start in range(0, len(batch), size)]
            dealt += mine
        return iter(dealt) if theirs.is_whole else chain(dealt, batches)

    def _next_batch(self, original: Any, iterator: Any) -> Any:
        if not self._context.is_on:
            return original(iterator)
        evaluations = self._forwards.evaluations
        self._feeding = {n: fed for n, fed in self._feeding.items() if fed[1] == evaluations}
        self._feeding.pop(id(iterator), None)
        batch = original(iterator)
        if epoch := vars(iterator).get("_ddplab_epoch"):
            self._feeding[id(iterator)] = epoch, evaluations
        return batch

    def _after_backward(self) -> None:
        for epoch, _ in self._feeding.values():
            epoch.has_trained = True
        self._feeding.clear()


def _innermost(batch_sampler: Any) -> Any:
    while hasattr(batch_sampler, "batch_sampler"):
        batch_sampler = batch_sampler.batch_sampler
    return batch_sampler


def _count(batch_sampler: Any) -> int | None:
    try:
        return len(batch_sampler)
    except (TypeError, ValueError):  # It, or the sampler inside it, has no length.
        return None


def _coverage(
    theirs: Epoch, own: Batches, ranks: int
) -> tuple[int, int, list[int], list[int]] | None:
    """Coverage's last four fields, or None if padding or `drop_last` explains any difference."""
    seen, ours = Counter(chain(*theirs.batches)), Counter(chain(*own))
    batch = max(map(len, theirs.batches), default=1)
    has_repeats = len(ours) < ours.total()  # It draws with replacement.
    unpadded = Counter(chain(*(theirs.batches[:-1] if theirs.is_whole else theirs.batches)))
    is_repeated = not has_repeats and len(unpadded) < unpadded.total()
    is_repeated |= not has_repeats and seen.total() - len(seen) >= batch + ranks
    # Padding may fill a last batch that one process drops.
    is_resized = theirs.is_whole and not -batch < seen.total() - ours.total() <= batch
    if not (is_repeated or is_resized):
        return None
    again = sorted(index for index, count in seen.items() if count > max(ours[index], 1))
    return seen.total(), ours.total(), again, sorted(ours - seen) if theirs.is_whole else []
