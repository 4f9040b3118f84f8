"""Hooks on DataLoaders, which give the reference run the same global batches as the ranks had.

Take a dataset of 8 samples and a batch size of 2. With two ranks, the first step trains on [0, 2]
and [1, 3]. Left alone, one process would train on just [0, 1], and get a different gradient.

So in the distributed run, each rank records the indices that its loaders draw. The driver joins
them into a `BatchPlan`. In the reference run, the same loader gets a batch size of 4, and draws
[0, 2, 1, 3]. Only loaders that are used for training are changed. An evaluation stays as it is
written, so that padding or a dropped last batch on the ranks shows up as a wrong result.

With random augmentation, equal indices still give different samples. So the ranks also save their
batches on the tape. If a loader proves to be random, the reference run gets those saved batches.
Other loaders keep their own batches, because a difference there is a bug that we want to find.
"""

import contextlib
import functools
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ddplab._compare.capture import tape
from ddplab._compare.capture.context import Context, random_states
from ddplab._compare.capture.draws import DrawHooks
from ddplab._compare.capture.forwards import ForwardHooks
from ddplab._compare.capture.generators import FetchWatcher, read_uses
from ddplab._compare.records import Batches, BatchPlan, Epoch, EpochMismatch, LoaderKey
from ddplab._record import checksums, private
from ddplab._record.patching import patch
from ddplab._trace.events import Stack

_MAX_INDICES = 1_000_000  # Each rank records at most this many dataset indices.
_UNDECIDED_BATCHES = 4
_FEWEST_SHARED_BATCHES = 4  # Fewer batches in a row could be equal by chance.
_BEYOND_CHANCE = 8  # If one run repeats this many samples and the other none, that is no chance.
_EPOCHS_WATCHED = 10  # We see which generators a loader uses in this many of its epochs.
_MAX_TESTS = 5  # A loader counts as deterministic once this many tests have found no randomness.


@dataclass
class _Progress:
    """Where a loader's iterator is in its epoch."""

    key: LoaderKey
    epoch: Epoch
    planned: Epoch | None = None  # In the reference run, this is the ranks' training epoch.
    has_planned_indices: bool = False  # The reference run draws the same indices as the ranks did.
    batches_given: int = 0


class LoaderHooks:
    def __init__(self, context: Context, forwards: ForwardHooks, draws: DrawHooks) -> None:
        self._draws, self._store = draws, tape.Store(context, "batches")
        self._tests_made = Counter[LoaderKey]()  # how often a loader was tested for randomness
        self._surplus: dict[LoaderKey, dict[int, Counter[int]]]  # See `_check_same_samples`.
        self._surplus = defaultdict(lambda: defaultdict(Counter))
        self._context, self._record, self._forwards = context, context.record, forwards
        # For each dataset, this holds a reference to it and a list of the loaders made for it. A
        # loader is listed as the place where it was made, and the id of its batch sampler.
        self._datasets: list[tuple[Callable[[], object], list[tuple[Stack, object]]]] = []
        # This maps a loader's batch sampler to the loader's key.
        self._keys: weakref.WeakKeyDictionary[Any, LoaderKey] = weakref.WeakKeyDictionary()
        self._indices_left = _MAX_INDICES
        # For each iterator that has just given out a batch, this holds its epoch, and the number of
        # evaluations so far. If a backward pass comes before another evaluation, the job is
        # training on that epoch.
        self._feeding: dict[int, tuple[Epoch, int]] = {}
        forwards.after_backward.append(self._after_backward)
        patch("torch.utils.data:DataLoader.__init__")(self._construct)
        patch("torch.utils.data:DataLoader.__iter__")(self._iterate)
        patch(private.NEXT_INDICES)(self._next_indices)
        patch(private.NEXT_BATCH)(self._next_batch)

    def _construct(self, original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if not self._context.is_recording or type(loader.batch_sampler).__hash__ is None:
            return
        with self._context.guarded():
            if hasattr(loader.batch_sampler, "__weakref__"):
                is_users = self._context.recorder.sources.is_users(
                    sys._getframe(2).f_code.co_filename
                )
                key = self._keys[loader.batch_sampler] = self._key(loader, is_users)
                self._note_sizes(key, loader.batch_sampler)
                if plan := self._context.config.alignment.batch_plans.get(key):
                    self._set_batch_size(loader, plan)
                    self._note_sizes(key, loader.batch_sampler)

    def _note_sizes(self, key: LoaderKey, batch_sampler: Any) -> None:
        """Record a loader's batch size and length, so that we recognise them in a printed line."""
        sizes = self._record.loader_sizes.setdefault(key, {"batch size": set(), "length": set()})
        if isinstance(size := vars(_innermost(batch_sampler)).get("batch_size"), int):
            sizes["batch size"].add(size)
        if count := _batch_count(batch_sampler):
            sizes["length"].add(count)

    def _key(self, loader: Any, is_users: bool) -> LoaderKey:
        """Make a key that will identify this same loader in the other run.

        Lightning and Accelerate rebuild the user's loader around the same dataset. The rebuilt
        loader gets the key of the original. `is_users` is False for such a loader.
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
            if stack not in [place for place, _ in made]:
                made.append((stack, id(sampler)))
            which = [place for place, _ in made].index(stack)
        else:
            which = next((n for n, (_, s) in enumerate(made) if s == id(sampler)), len(made) - 1)
        self._record.loaders.setdefault((number, which), (stack, []))
        return number, which

    def _set_batch_size(self, loader: Any, plan: BatchPlan) -> None:
        """Give one of the reference run's loaders the global batch size."""
        sampler = _innermost(loader.batch_sampler)
        original = vars(sampler).get("batch_size")
        if plan.global_batch_size is None or not isinstance(original, int):
            return
        size = plan.global_batch_size // self._context.config.alignment.micro_batches
        # If every epoch was a single batch, a small global batch only means a small dataset.
        is_single_batch = all(len(epoch.batches) < 2 for epoch in plan.epochs)
        if size == original or (size < original and is_single_batch):
            return
        sampler.batch_size = size
        if loader.batch_size is not None:
            vars(loader)["batch_size"] = size  # A DataLoader raises if this is set the usual way.
        self._record.note_adjustment(
            f"gave the one-process run batches of {size:,} in place of {original:,}"
        )
        self._record.batch_scale, self._record.original_batch_size = size / original, original

    def _iterate(self, original: Any, loader: Any) -> Any:
        own, key = loader.worker_init_fn, self._key_of(loader.batch_sampler)
        if loader.num_workers and (watcher := self._watcher(key)):
            watcher.own_worker_init_fn, loader.worker_init_fn = own, watcher.start_worker
        try:
            with self._draws.paused():  # A new iterator draws a seed for the loader's workers.
                return original(loader)
        finally:
            loader.worker_init_fn = own

    def _key_of(self, batch_sampler: Any) -> LoaderKey | None:
        is_known = type(batch_sampler).__hash__ is not None and batch_sampler in self._keys
        return self._keys[batch_sampler] if is_known else None

    def _watcher(self, key: LoaderKey | None) -> FetchWatcher | None:
        """A watcher for the epoch that is about to begin. Watching takes time, so we limit it."""
        if key is None or self._context.config.rerun.probe:
            return None
        stack, epochs = self._record.loaders[key]
        path = self._context.config.generator_uses_path(self._context.rank)
        if len(epochs) >= _EPOCHS_WATCHED:
            return None
        if epochs and stack not in {use.loader for use in read_uses(path)}:
            return None
        return FetchWatcher(path, stack)

    def _next_indices(self, original: Any, iterator: Any) -> Any:
        state = vars(iterator)
        # Torch makes a new `_sampler_iter` for each epoch, so a change shows that an epoch begins.
        is_recording = self._context.is_recording
        if is_recording and state["_sampler_iter"] is not state.get("_ddplab_indices"):
            with self._context.guarded():
                self._begin_epoch(state)
        return original(iterator)

    def _begin_epoch(self, state: dict[str, Any]) -> None:
        """Wrap the iterator over an epoch's indices. `state` has the loader iterator's fields."""
        sampler, dataset = state["_index_sampler"], state["_dataset"]
        if (key := self._key_of(sampler)) is None:
            return
        # Only a loader without workers has a fetcher in this process.
        if (fetcher := state.get("_dataset_fetcher")) and (watcher := self._watcher(key)):
            fetcher.fetch = functools.partial(watcher.fetch, fetcher.fetch)
        is_indexed = not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__")
        epoch, epochs = Epoch(len(dataset) if is_indexed else None), self._record.loaders[key][1]
        batches, progress = state["_sampler_iter"], _Progress(key, epoch)
        alignment = self._context.config.alignment
        batches = self._captured(batches, epoch, _batch_count(sampler) if is_indexed else None)
        if (plan := alignment.batch_plans.get(key)) and len(epochs) < len(plan.epochs):
            planned = plan.epochs[len(epochs)]
            if planned.was_trained_on:
                if is_indexed and planned.dataset_length == epoch.dataset_length:
                    batches = self._replayed(key, batches, planned)
                    progress.has_planned_indices = self._record.epoch_mismatch is None
                progress.planned = planned
        epochs.append(epoch)
        state.update(_sampler_iter=batches, _ddplab_indices=batches, _ddplab_progress=progress)

    def _captured(self, batches: Iterator[Any], epoch: Epoch, count: int | None) -> Iterator[Any]:
        """Pass a sampler's batches of indices through, and record them in `epoch`."""
        has_room = True
        for batch in batches:
            has_room = has_room and self._indices_left > 0
            # Without real indices, two batches are enough to learn the batch size.
            if has_room and (epoch.dataset_length is not None or len(epoch.batches) < 2):
                if all(hasattr(index, "__index__") for index in batch):
                    epoch.batches.append([int(index) for index in batch])
                else:
                    epoch.dataset_length = None
                    epoch.batches.append([0] * len(batch))
                self._indices_left -= len(batch)
                # A loop may stop after the last batch without exhausting this generator.
                epoch.is_complete = len(epoch.batches) == count
            yield batch
        epoch.is_complete = has_room

    def _replayed(self, key: LoaderKey, batches: Iterator[Any], planned: Epoch) -> Iterator[Any]:
        """Give the reference run the ranks' global batches, in place of its sampler's `batches`.

        We do that only if the ranks' epoch differs in nothing but order and padding. If the ranks
        repeated or missed samples, replaying their batches would hide that bug.
        """
        config, record = self._context.config, self._record
        pieces = config.alignment.micro_batches
        used = len(planned.batches) * pieces
        # The sampler may be endless. In an unfinished epoch, look only a little beyond the end.
        limit = max(used, 2 * (planned.dataset_length or 0)) if planned.is_complete else 2 * used
        sampled: Batches = [[int(index) for index in batch] for batch in islice(batches, limit)]
        if not planned.is_complete:
            is_shifted = _is_shifted(planned.batches, sampled)
            sampled, batches = sampled[:used], chain(sampled[used:], batches)
        else:
            is_shifted = False
        if is_shifted or _has_wrong_samples(planned, sampled, config.distributed_world_size):
            mismatch = _mismatch(planned, sampled, record.step_calls, self._context.here())
            record.epoch_mismatch = record.epoch_mismatch or mismatch
            return chain(sampled, batches)
        replayed: Batches = []
        for number, batch in enumerate(planned.batches):
            parts = sampled[number * pieces : (number + 1) * pieces]
            if sorted(chain(*parts)) != sorted(batch):
                record.note_adjustment(
                    "gave the one-process run the ranks' order of samples and padding"
                )
                if number < len(planned.batches) - 1:
                    record.reordered_loaders.add(key)
            size = -(-len(batch) // pieces)  # This divides and rounds up.
            replayed += [batch[start : start + size] for start in range(0, len(batch), size)]
        return iter(replayed) if planned.is_complete else chain(replayed, batches)

    def _next_batch(self, original: Any, iterator: Any) -> Any:
        if not self._context.is_recording:
            return original(iterator)
        evaluations = self._forwards.passes_without_gradients
        self._forwards.interruptions += 1
        self._feeding = {n: fed for n, fed in self._feeding.items() if fed[1] == evaluations}
        self._feeding.pop(id(iterator), None)
        with self._draws.paused():
            batch = original(iterator)
            if progress := vars(iterator).get("_ddplab_progress"):
                self._feeding[id(iterator)] = progress.epoch, evaluations
                with self._context.guarded():
                    self._save_or_replace(checksums.tensors_in(batch), progress, vars(iterator))
                progress.batches_given += 1
        return batch

    def _save_or_replace(
        self, tensors: list[torch.Tensor], progress: _Progress, state: dict[str, Any]
    ) -> None:
        """Save a rank's batch, or overwrite the reference run's batch with the ranks' batches."""
        config = self._context.config
        if config.is_capture:
            # An epoch that has not been trained on after many batches is an evaluation.
            may_train = progress.epoch.was_trained_on or progress.batches_given < _UNDECIDED_BATCHES
            if may_train and self._store.reserve(tensors):
                position = self._store.write(list(map(tape.view, tensors)))
                progress.epoch.on_tape.append([(self._context.rank, position)])
            return
        if progress.planned is None:
            return
        by_rank = self._saved_by_rank(progress, len(tensors))
        saved = self._joined(by_rank, progress, tensors)
        is_equal = bool(saved and all(map(np.array_equal, saved, map(tape.view, tensors))))
        self._record.batch_matches.add(is_equal or _is_only_padded_further(tensors, by_rank))
        if is_equal:
            return
        is_random = self._is_random(progress.key, state)
        may_take = is_random if progress.has_planned_indices else config.alignment.takes_all_batches
        if saved and may_take:
            if is_random and not progress.has_planned_indices:
                self._check_same_samples(progress.key, saved, tensors)
            if not is_random:
                self._record.reordered_loaders.add(progress.key)
            for values, tensor in zip(saved, tensors, strict=True):
                tape.put(values, tensor)
            what = "randomly augmented samples" if is_random else "batches"
            self._record.note_adjustment(f"gave the one-process run the ranks' {what}")
        elif is_random:
            self._draws.note_random_batch()

    def _check_same_samples(
        self, key: LoaderKey, saved: list[tape.Array], own: list[torch.Tensor]
    ) -> None:
        """Without indices, replacing a random batch could hide that the ranks' shards overlap.

        But augmentation usually leaves a part of each sample alone, such as its label. So for each
        part, we count how often the two runs have had each value. The counts must end up equal for
        some part that is not a constant.
        """
        for part, (values, tensor) in enumerate(zip(saved, own, strict=True)):
            surplus = self._surplus[key][part]
            surplus.update(hash(row.tobytes()) for row in values)
            surplus.subtract(hash(row.tobytes()) for row in tape.view(tensor))
        if any(len(one) > 1 and not any(one.values()) for one in self._surplus[key].values()):
            self._record.unchecked_loaders.discard(key)
        else:
            self._record.unchecked_loaders.add(key)

    def _saved_by_rank(self, progress: _Progress, count: int) -> list[list[tape.Array]]:
        """Each rank's batch for this step, or [] unless each was saved with `count` tensors."""
        number = progress.batches_given // self._context.config.alignment.micro_batches
        if not progress.planned or number >= len(progress.planned.on_tape):
            return []
        by_rank = [self._store.read(*place)[0] for place in progress.planned.on_tape[number]]
        return by_rank if all(len(arrays) == count for arrays in by_rank) else []

    def _joined(
        self, by_rank: list[list[tape.Array]], progress: _Progress, like: list[torch.Tensor]
    ) -> list[tape.Array] | None:
        """The ranks' batches, joined. Returns None unless that gives the shapes of `like`."""
        if not by_rank:
            return None
        pieces = self._context.config.alignment.micro_batches
        piece, joined = progress.batches_given % pieces, []
        for tensor, *parts in zip(like, *by_rank, strict=True):
            if not tensor.dim() or any(part.shape[1:] != tensor.shape[1:] for part in parts):
                return None
            whole = np.concatenate(parts)
            size = -(-len(whole) // pieces)
            joined.append(whole[piece * size : (piece + 1) * size])
        return joined if list(map(len, joined)) == list(map(len, like)) else None

    def _is_random(self, key: LoaderKey, state: dict[str, Any]) -> bool:
        """Whether a loader's samples are random. We find out by loading a few of them twice."""
        if key not in self._record.random_loaders and self._tests_made[key] < _MAX_TESTS:
            self._tests_made[key] += 1
            before = random_states()
            # Some datasets work only inside a worker. Those then count as deterministic.
            with contextlib.suppress(Exception):
                first, second = (_first_samples(state) for _ in range(2))
                if first != second or random_states() != before:
                    self._record.random_loaders.add(key)
        return key in self._record.random_loaders

    def _after_backward(self) -> None:
        for epoch, _ in self._feeding.values():
            epoch.was_trained_on = True
        self._feeding.clear()


def _is_only_padded_further(own: list[torch.Tensor], by_rank: list[list[tape.Array]]) -> bool:
    """Whether each rank's batch is a part of this global batch, cut to that rank's longest row."""
    if not (own and by_rank):
        return False
    for whole, *parts in zip(map(tape.view, own), *by_rank, strict=True):
        if not whole.ndim or any(part.ndim != whole.ndim for part in parts):
            return False
        ends = np.cumsum([len(part) for part in parts])
        for part, rows in zip(parts, np.split(whole, ends[:-1]), strict=True):
            length = part.shape[1] if part.ndim > 1 else 0
            cuts = [rows[:, :length], rows[:, -length:]] if length else [rows]
            if not any(np.array_equal(part, cut) for cut in cuts):
                return False
    return True


def _first_samples(state: dict[str, Any]) -> list[int]:
    """Checksums of a batch of the first samples in the dataset of a loader's iterator."""
    dataset, count = state["_dataset"], 4
    if isinstance(dataset, IterableDataset):
        samples = list(islice(dataset, count))
    else:
        samples = [dataset[index] for index in range(min(count, len(dataset)))]
    return list(map(checksums.of_tensor, checksums.tensors_in(state["_collate_fn"](samples))))


def _innermost(batch_sampler: Any) -> Any:
    """Unwrap a batch sampler, which Accelerate and Lightning wrap in their own."""
    while hasattr(batch_sampler, "batch_sampler"):
        batch_sampler = batch_sampler.batch_sampler
    return batch_sampler


def _batch_count(batch_sampler: Any) -> int | None:
    try:
        return len(batch_sampler)
    except (TypeError, ValueError):  # The batch sampler, or the sampler inside it, has no length.
        return None


def _has_wrong_samples(planned: Epoch, sampled: Batches, world_size: int) -> bool:
    """Whether the ranks' epoch differs from the sampler's by more than padding or `drop_last`."""
    distributed, reference = Counter(chain(*planned.batches)), Counter(chain(*sampled))
    batch_size = max(map(len, planned.batches), default=1)
    # Padding and `drop_last` change the size of an epoch by at most one batch.
    extra = distributed.total() - reference.total()
    if planned.is_complete and not -batch_size < extra <= batch_size:
        return True
    repeats = distributed.total() - len(distributed)
    # If the sampler draws with replacement, then repeated samples are no mistake. But it is one if
    # the ranks repeat nothing, as when a DistributedSampler has replaced a weighted sampler.
    if expected_repeats := reference.total() - len(reference):
        return repeats < world_size and expected_repeats >= _BEYOND_CHANCE + 2 * world_size
    # Padding repeats a few samples, but only in the last batch.
    unpadded = Counter(chain(*(planned.batches[:-1] if planned.is_complete else planned.batches)))
    return len(unpadded) < unpadded.total() or repeats >= batch_size + world_size


def _is_shifted(distributed: Batches, reference: Batches) -> bool:
    """Whether both runs go through the same batches in the same order, but start in other places.

    That happens if a resumed job skips too many samples, or too few. In an unfinished epoch, other
    samples usually only mean another shuffle, but another shuffle would not repeat whole batches.
    """
    runs = [[frozenset(batch) for batch in batches] for batches in (distributed, reference)]
    if not all(runs) or runs[0][0] == runs[1][0]:
        return False
    for ahead, behind in (runs, runs[::-1]):
        if ahead[0] in behind:
            pairs = list(zip(ahead, behind[behind.index(ahead[0]) :], strict=False))
            if len(pairs) >= _FEWEST_SHARED_BATCHES and all(a == b for a, b in pairs):
                return True
    return False


def _mismatch(planned: Epoch, sampled: Batches, steps_before: int, stack: Stack) -> EpochMismatch:
    distributed, reference = Counter(chain(*planned.batches)), Counter(chain(*sampled))
    repeated = sorted(i for i, count in distributed.items() if count > max(reference[i], 1))
    missed = sorted(reference - distributed) if planned.is_complete else []
    totals = distributed.total(), reference.total()
    has_repeats = len(reference) < reference.total()
    return EpochMismatch(steps_before, stack, *totals, repeated, missed, has_repeats)
