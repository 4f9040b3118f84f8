"""Recognises numbers that have to differ between N ranks and one process, by their values.

If the ranks print 4 where one process prints 8, and a DataLoader had 4 batches on the ranks and 8
on one process, then the number is that loader's length. Each rule here compares a number with
something that the hooks measured, and the same rule must fit in both runs. These rules save the
driver from making a probe, and they explain numbers that no probe would change.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from ddplab._compare.records import RankRecord
from ddplab._compare.verdict.numbers import Number
from ddplab._compare.verdict.runs import FinishedRun, RunPair

_MAX_LOSSES = 100_000  # We recognise a mean of at most this many training losses.


def why_it_differs(pair: RunPair, number: Number, other: Number | None) -> str:
    """A reason that needs no probe, or "". `other` is the same number in the reference run."""
    output, record = number.output, pair.distributed.records[number.rank]
    is_set_up = not output.forwards and bool(record.forwards or not output.reductions)
    if is_set_up and number.text and _goes_with_world_size(pair, number, other):
        return "they describe the set-up, and go with the number of ranks"
    if other is None or number.digits < 3 or not output.backwards:
        return ""
    on_the_rank = _loss_formulas(number, record, record.losses)
    if on_the_rank and on_the_rank & _loss_formulas(other, pair.reference.rank0):
        return "they are one rank's own training loss"
    # `loss * BATCH_SIZE` is a correct sum on the ranks, but not after we have enlarged the batch.
    scale, losses = pair.reference.rank0.batch_scale, [r.losses for r in pair.distributed.records]
    is_scaled = scale != 1 and other.shows(number.scalar / scale)
    is_even = len(set(map(len, losses))) == 1
    if is_scaled and is_even and _loss_formulas(number, record, np.mean(losses, axis=0)):
        return "they are the mean training loss over all ranks"
    return ""


def _goes_with_world_size(pair: RunPair, number: Number, other: Number | None) -> bool:
    """Whether a number looks like a rank, the world size, or the length of a shard."""
    if other is None:
        return number.is_whole or bool(pair.distributed.rank0.forwards)
    size, (small, large) = pair.world_size, sorted([number.value, other.value])
    are_whole = number.is_whole and other.is_whole
    return are_whole and (large <= size or abs(large - small * size) <= size)


def describes_the_layout(pair: RunPair, number: Number, other: Number) -> bool:
    """Whether the two numbers are the same fact about how each run was laid out."""
    if not number.is_whole and _are_learning_rates(pair, number, other):
        return True
    distributed, reference = _layout(pair.distributed, number.rank), _layout(pair.reference, 0)
    return any(
        number.scalar in values and other.scalar in reference.get(name, ())
        for name, values in distributed.items()
    )


def _are_learning_rates(pair: RunPair, number: Number, other: Number) -> bool:
    """Whether each number is a learning rate of its run, or an average of those rates."""
    rates = np.array(list(pair.distributed.records[number.rank].rates))
    reference_rates = np.array(list(pair.reference.rank0.rates))
    if number.shows(rates).any() and other.shows(reference_rates).any():
        return True
    # An average lies among the rates. If the job scales its rates, the average is scaled too.
    factor = pair.reference.rank0.rate_factor
    if not (rates.size and rates.min() <= number.scalar <= rates.max()):
        return False
    if pair.alignment.takes_schedule:
        return bool(reference_rates.min() <= other.scalar <= reference_rates.max())
    return factor != 1 and bool(other.shows(number.scalar / factor))


def _layout(run: FinishedRun, rank: int) -> dict[object, set[float]]:
    """The values that a job might report for each fact about its layout."""
    record, size = run.records[rank], len(run.records)

    def per_rank_or_in_all(values: Iterable[float]) -> set[float]:
        # The job does not know that we enlarged its batch, so it may report the original size.
        return {value * factor for value in values for factor in (1, size, 1 / record.batch_scale)}

    facts: dict[object, set[float]] = {"ranks": {size}, "rank": {rank}}
    for key, sizes in record.loader_sizes.items():
        facts |= {(key, name): per_rank_or_in_all(values) for name, values in sizes.items()}
        facts[key, "last batch"] = {length - 1 for length in sizes["length"]}
    if record.steps:
        samples, batches = len(record.steps[0].inputs.samples), _batches_in_a_step(record)
        facts["samples in a step"] = per_rank_or_in_all([samples])
        facts["samples in a batch"] = per_rank_or_in_all([samples / batches])
        facts["batches in a step"] = {batches}
    return facts


def _batches_in_a_step(record: RankRecord) -> int:
    return max(round(len(record.losses) / max(record.last_step_number, 1)), 1)


def _loss_formulas(
    number: Number, record: RankRecord, losses: Sequence[float] | np.ndarray | None = None
) -> set[int]:
    """Find the formulas that give this number when they are applied to a rank's training losses.

    The formulas are the next loss, and the sum and the mean of the last k losses for every k. Each
    is also tried multiplied by the number of accumulated batches. Returns the positions of the
    matching formulas in that list.
    """
    every, end = np.asarray(record.losses if losses is None else losses), number.output.backwards
    sums = np.cumsum(every[max(end - _MAX_LOSSES, 0) : end][::-1])
    ways = np.concatenate([[every[end] if end < len(every) else np.nan], sums])
    ways = np.stack([ways, ways / np.arange(len(ways)).clip(1)], axis=1).ravel()
    ways = np.stack([ways, ways * _batches_in_a_step(record)], axis=1).ravel()
    return set(np.flatnonzero(number.shows(ways)).tolist())
