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
from itertools import chain, islice, pairwise
from typing import NamedTuple

from ddplab._compare.records import Epoch
from ddplab._compare.verdict.runs import RunPair
from ddplab._trace import words
from ddplab._trace.events import Stack
from ddplab._trace.findings import KIND, Finding, Site

_ENOUGH = 16  # Fewer indices than this could be in order, or be the same in two epochs, by chance.


class _Shuffles(NamedTuple):
    """How many different orders a loader gave in each run. The dataset's order does not count."""

    loader: Stack
    epochs: int
    distributed: int
    reference: int
    has_one_dataset: bool  # If each rank has a part of the data, the job may have shuffled those.
    was_reordered: bool


def less_shuffled(pair: RunPair) -> Finding | None:
    """A finding if the ranks shuffle their samples less often than one process does."""
    less = (one for one in _shuffles(pair) if one.distributed < one.reference)
    if (found := next((one for one in less if one.has_one_dataset), None)) is None:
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
            yield _Shuffles(
                loader=stack,
                epochs=len(both),
                distributed=_count_shuffles(distributed, pair.world_size),
                reference=_count_shuffles(alone, pair.world_size),
                has_one_dataset=distributed[0].dataset_length == alone[0].dataset_length,
                was_reordered=key in reference.reordered_loaders,
            )


def _shows_its_order(epoch: Epoch) -> bool:
    """A stream has no indices, and the order within an epoch's only batch makes no difference."""
    return len(set(chain(*epoch.batches[1:]))) >= _ENOUGH


def _count_shuffles(epochs: tuple[Epoch, ...], world_size: int) -> int:
    shuffled = (epoch for epoch in epochs if not _is_in_order(epoch, world_size))
    return len({tuple(islice(chain(*epoch.batches), _ENOUGH)) for epoch in shuffled})


def _is_in_order(epoch: Epoch, world_size: int) -> bool:
    """Whether each place in the batch gets a later sample in every step, apart from the padding."""
    pairs = [pair for batches in pairwise(epoch.batches) for pair in zip(*batches, strict=False)]
    return sum(later < earlier for earlier, later in pairs) <= min(
        world_size - 1, len(pairs) / _ENOUGH
    )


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
