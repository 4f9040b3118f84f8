"""The first step at which the runs part, and the stage: data, gradient, update or buffers."""

import math

from ddplab._compare.records import Account, Rerun
from ddplab._compare.verdict import messages, samples
from ddplab._compare.verdict.runs import Inconclusive, Pair
from ddplab._trace import words
from ddplab._trace.findings import Finding, Point

_IN_A_ROW = 3
_MOST_POINTS = 1000
# Near a minimum, a gradient is a small sum of large terms and keeps their rounding errors. So a
# difference is taken relative to at least this share of the largest gradient norm so far.
_OF_THE_LARGEST = 0.05


def first_difference(pair: Pair) -> Finding | None:
    if twins := pair.alone.first.twin_shards:
        return messages.twin_shards(pair, *twins)
    steps, every = pair.alone.first.steps, _points(pair, pair.alone.first)
    index = _first_parting(pair, pair.alone.first, every)
    pair.steps_compared = len({point.step for point in every[:index] if not point.is_skipped})
    if index is not None:
        return _explained(pair, index, every[index])
    if coverage := pair.alone.first.coverage:
        before = steps[: coverage.steps]
        return samples.of_an_epoch(pair, coverage, before[-1].number + 1 if before else 1)
    if pair.ranks.first.count != pair.alone.first.count:
        return require_like_steps(pair) or samples.of_the_counts(pair)
    pair.notes += _left_out(pair, every)
    return None


def require_like_steps(pair: Pair) -> Finding | None:
    """Where no gradients were compared, a result can be judged only after the same training."""
    common = min(len(pair.ranks.first.steps), len(pair.alone.first.steps))
    for index in range(pair.followed, common):
        step = pair.alone.first.steps[index]
        if step.inputs.size and not samples.are_same(pair, index):
            return samples.finding(pair, index)
        if any(one.draws for one in [step.inputs, *pair.inputs_of(index)]):
            raise Inconclusive(messages.random_numbers(step))
    return None


def points(pair: Pair) -> list[Point]:
    every = _points(pair, pair.alone.first)
    size = len(every) // _MOST_POINTS + 1
    stretches = (every[start : start + size] for start in range(0, len(every), size))
    return [max(stretch, key=lambda p: (not p.is_skipped, p.gap)) for stretch in stretches]


def buffers_that_differ(pair: Pair, steps: int) -> tuple[int, list[str]] | None:
    """The first of the first `steps` steps after which buffers differed, and their names."""
    found = ((s.number, s.gaps.buffers) for s in pair.alone.first.steps[:steps] if s.gaps)
    return next((first for first in found if first[1]), None)


def _points(pair: Pair, alone: Account) -> list[Point]:
    found, largest = [], 0.0
    usual = max((len(step.inputs.rows) for step in alone.steps), default=0)
    for index, step in enumerate(alone.steps):
        if step.gaps is None:
            break
        norms = step.gaps.theirs, step.gaps.ours
        theirs, ours = (norm if math.isfinite(norm) else 0.0 for norm in norms)
        largest = max(largest, min(theirs, ours))
        gap = min(step.gaps.gradient / max(ours, _OF_THE_LARGEST * largest, 1e-30), 1e6)
        is_skipped = gap > pair.tolerance.lasting and samples.is_padded_or_short(pair, index, usual)
        found.append(Point(step.number, theirs, ours, gap, is_skipped))
    return found


def _first_parting(pair: Pair, alone: Account, every: list[Point]) -> int | None:
    tolerance = pair.tolerance
    compared = [index for index, point in enumerate(every) if not point.is_skipped]
    # With several optimizers, only one's gradients may be wrong.
    worst: dict[int, float] = {}
    for index in compared:
        worst[every[index].step] = max(worst.get(every[index].step, 0), every[index].gap)
    numbers = list(worst)
    lasts = {
        number
        for place, number in enumerate(numbers[: max(len(numbers) - _IN_A_ROW + 1, 1)])
        if all(worst[n] > tolerance.lasting for n in numbers[place : place + _IN_A_ROW])
    }
    for index, point in enumerate(every):
        gaps = alone.steps[index].gaps
        if (gaps and (gaps.updates or gaps.changed_before)) or _odd_rank(pair, index):
            return index
        if point.gap > tolerance.lasting and not point.is_skipped:
            is_other_data = alone.steps[index].inputs.size and not samples.are_same(pair, index)
            if point.gap > tolerance.single or point.step in lasts or is_other_data:
                return index
    return None


def _odd_rank(pair: Pair, index: int) -> int:
    """A rank whose weights after that step differ from rank 0's, or 0 if there is none."""
    steps = [account.steps for account in pair.ranks.accounts]
    if len(set(map(len, steps))) > 1 or (first := steps[0][index].weights) is None:
        return 0  # Under Join, ranks take different numbers of steps, which do not line up.
    others = ((rank, mine[index].weights or first) for rank, mine in enumerate(steps))
    return next((rank for rank, own in others if abs(own - first) > 1e-5 * first), 0)


def _explained(pair: Pair, index: int, point: Point) -> Finding:
    step = pair.alone.first.steps[index]
    gaps, every = step.gaps, [*pair.inputs_of(index), step.inputs]
    assert gaps
    if gaps.changed_before:
        if index == 0 and not (pair.alone.first.has_loaded or pair.ranks.first.has_loaded):
            raise Inconclusive(
                f"the runs start from different weights, as in `{gaps.changed_before[0]}`. "
                "Initialise the model before you make its optimizer, or from a fixed seed."
            )
        return messages.changed_weights(pair, step, gaps)
    if point.gap <= pair.tolerance.lasting or point.is_skipped:
        if not gaps.updates:
            return messages.other_replica(pair, step, _odd_rank(pair, index))
        return messages.update(pair, step, gaps)
    if not samples.are_same(pair, index):
        return samples.finding(pair, index)
    alone = pair.alone.first
    ratios = [ratio * alone.scale for ratio in (gaps.ratio, gaps.backward_ratio) if ratio]
    is_by_our_scale = any(abs(ratio - 1) < pair.tolerance.lasting for ratio in ratios)
    if is_by_our_scale and alone.scale != 1 and alone.own_batch in alone.divisors:
        raise Inconclusive(
            f"the loss{words.at_line(step.backward)} is divided by {alone.own_batch}, which did "
            "not grow with the batch that ddplab gave one process. Divide by `len(batch)` instead."
        )
    if gaps.is_edited and gaps.backward_gap < pair.tolerance.lasting / 20:
        return messages.clipping(pair, step, point)
    if gaps.ratio is None:
        if places := [one.batchnorm for one in every if one.batchnorm is not None]:
            return messages.batchnorm(pair, step, gaps, point, places[0])
        if any(one.draws for one in every):
            raise Inconclusive(messages.random_numbers(step))
    if buffers := buffers_that_differ(pair, index):
        again = _points(pair, pair.rerun(Rerun(takes_buffers=True, until=index)).first)
        if index < len(again) and again[index].gap <= pair.tolerance.lasting:
            return messages.buffers(pair, *buffers, f"the gradient of step {step.number:,}")
    return messages.gradient(pair, step, gaps, point)


def _left_out(pair: Pair, every: list[Point]) -> list[str]:
    notes = []
    if pair.unfollowed:
        which = f" after step {every[-1].step:,}" if every else ""
        notes.append(f"no gradients were compared{which}: {pair.unfollowed}.")
    elif len(every) < pair.ranks.first.count:
        which = f"after step {every[-1].step:,}" if every else "at all"
        notes.append(f"no gradients were compared {which}: more would not fit the space allowed.")
    if every and not any(point.theirs or point.ours for point in every):
        notes.append("every gradient was zero, in both runs.")
    if skipped := {point.step for point in every if point.is_skipped}:
        notes.append(
            f"{words.plural(len(skipped), 'step')} did not divide evenly among the ranks, and "
            f"could not be compared. The first is step {min(skipped):,}."
        )
    if odd := [p for p in every if p.gap > pair.tolerance.lasting and not p.is_skipped]:
        notes.append(
            f"in {words.plural(len(odd), 'step')}, from step {odd[0].step:,} on, the gradients "
            f"differ by up to {messages.share(max(p.gap for p in odd))}. That is no finding, since "
            "it does not last: rounding can tip a ReLU or a maximum the other way."
        )
    return notes
