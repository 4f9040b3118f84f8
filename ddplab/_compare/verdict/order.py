"""Decides whether it was fair to give the reference run the ranks' order of samples.

If both runs shuffle, their orders differ only by chance, and either order will do. But take this
job, whose data is sorted by class:

    sampler = DistributedSampler(data, shuffle=False) if world_size > 1 else None
    loader = DataLoader(data, 4, sampler=sampler, shuffle=sampler is None)

One process shuffles, and the ranks train on one class after the other. Once the reference run has
the ranks' order, every gradient agrees, and our own adjustment has hidden the bug. So we look at
the indices that each run's sampler drew by itself, and count how many different shuffles it made.
"""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from ddplab._compare.records import Epoch
from ddplab._compare.verdict.runs import RunPair
from ddplab._trace import words
from ddplab._trace.events import Stack
from ddplab._trace.findings import KIND, Finding, Site

_ENOUGH_SAMPLES = 16  # Fewer samples than this could be in order by chance.
# Some samplers shuffle only whole batches. With fewer batches, two epochs could be equal by chance.
_ENOUGH_BATCHES = 6


class _Shuffles(NamedTuple):
    """How many different orders a loader gave in each run. The dataset's order does not count."""

    loader: Stack
    epochs: int
    distributed: int
    reference: int
    # There are enough batches, and the runs have the same dataset. If each rank has only a part of
    # the data, the job may have shuffled those parts itself.
    is_certain: bool
    was_reordered: bool


def less_shuffled(pair: RunPair) -> Finding | None:
    """A finding if the ranks shuffle their samples at most half as often as one process."""
    less = (one for one in _shuffles(pair) if one.reference >= max(2 * one.distributed, 1))
    if (found := next((one for one in less if one.is_certain), None)) is None:
        return None
    return Finding(
        KIND,
        f"{_contrast(pair, found)}.",
        "",
        [Site(list(range(pair.world_size)), None, list(found.loader), "made the DataLoader")],
        "Each step's gradient is right for its samples. But the order of the samples decides which "
        "of them share a batch, and so changes what the model learns.",
        stage="data",
    )


def why_unfair(pair: RunPair) -> str:
    """Say why chance does not explain the two runs' different orders, or return ""."""
    copied = "ddplab gave one process the ranks' order, so it could not measure the effect."
    for found in _shuffles(pair):
        if found.distributed != found.reference:
            return f"{_contrast(pair, found)}. {copied} Shuffle in both runs, or in neither."
        if found.was_reordered and not found.distributed:
            return (
                f"the DataLoader{words.at_line(found.loader)} does not shuffle, and the ranks' "
                f"batches hold other samples than the batches of one process. {copied} Shuffle the "
                "samples, or shard them with `[rank::world_size]`, which keeps their order."
            )
    return ""


def _shuffles(pair: RunPair) -> Iterator[_Shuffles]:
    reference = pair.reference.rank0
    for key, plan in pair.alignment.batch_plans.items():
        stack, own = reference.loaders.get(key, ((), []))
        both = [
            epochs
            for epochs in zip(plan.epochs, own, strict=False)
            if epochs[0].was_trained_on and all(map(_shows_its_order, epochs))
        ]
        if both:
            distributed, alone = zip(*both, strict=True)
            has_one_dataset = distributed[0].dataset_length == alone[0].dataset_length
            yield _Shuffles(
                loader=stack,
                epochs=len(both),
                distributed=_count_shuffles(distributed),
                reference=_count_shuffles(alone),
                is_certain=has_one_dataset and len(distributed[0].batches) >= _ENOUGH_BATCHES,
                was_reordered=key in reference.reordered_loaders,
            )


def _shows_its_order(epoch: Epoch) -> bool:
    """Whether `_is_in_order` has enough pairs of indices. A stream has no indices at all."""
    return len(set(chain(*epoch.batches[1:-1]))) >= _ENOUGH_SAMPLES


def _count_shuffles(epochs: tuple[Epoch, ...]) -> int:
    length = min(len(epoch.batches) for epoch in epochs)  # The last epoch may have been cut short.
    return len({repr(epoch.batches[:length]) for epoch in epochs if not _is_in_order(epoch)})


def _is_in_order(epoch: Epoch) -> bool:
    """Whether each place in the batch gets a later sample in every step.

    The last batch does not count, since its padding repeats the first samples.
    """
    pairs = (zip(*batches, strict=False) for batches in pairwise(epoch.batches[:-1]))
    return all(earlier <= later for earlier, later in chain(*pairs))


def _contrast(pair: RunPair, found: _Shuffles) -> str:
    def does(count: int) -> str:
        if not count:
            return "does not shuffle the samples"
        if count == found.epochs:
            return "shuffles the samples" + (" anew in every epoch" if count > 1 else "")
        orders = "the same order in all" if count == 1 else f"only {count} different orders in"
        return f"gives {orders} {found.epochs} epochs"

    return (
        f"the DataLoader{words.at_line(found.loader)} {does(found.distributed)} {pair.on_ranks}, "
        f"but {does(found.reference)} on one process"
    )
