"""Finds the first optimizer step at which the two runs diverge, and works out why.

The reference run has already measured how each of its steps differed from the tape. This module
decides which differences are too large to be rounding. It then looks for the earliest cause, in the
order in which a step happens: the starting weights, the samples, the gradient, and the update.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ddplab._compare.records import Alignment, RankRecord
from ddplab._compare.verdict import messages, randomness, samples
from ddplab._compare.verdict.runs import FinishedRun, Inconclusive, RunPair
from ddplab._trace import words
from ddplab._trace.findings import Finding, Point

_STEPS_IN_A_ROW = 3  # A small gap between the gradients must last this long to be a finding.
_MAX_CHART_POINTS = 1000
# Near a minimum, a gradient is a small sum of large terms, and keeps their rounding errors. So a
# gap is divided by the gradient's norm, but by no less than this share of the largest norm so far.
_SHARE_OF_LARGEST_NORM = 0.05


class DifferingBuffers(NamedTuple):
    step_number: int
    names: list[str]


@dataclass(frozen=True)
class NeedsBuffers:
    """A gradient differs, and buffers differed before it. A rerun must show if they are the cause.

    Pass that rerun to `blame_buffers_or_gradient`.
    """

    index: int
    buffers: DifferingBuffers


def first_difference(pair: RunPair) -> Finding | samples.NeedsRepeat | NeedsBuffers | None:
    """The first difference in training, or a request for the rerun that will explain it."""
    reference = pair.reference.rank0
    if reference.identical_shards:
        return messages.identical_shards(pair, *reference.identical_shards)
    points = _points(pair, reference)
    index = _first_divergence(pair, points)
    skipped = (number for number, point in enumerate(points) if point.is_skipped)
    pair.has_trained_differently = not all(randomness.is_lined_up(pair, n) for n in skipped)
    pair.steps_compared = len({point.step for point in points[:index] if not point.is_skipped})
    if index is not None:
        return _explain_step(pair, index, points[index])
    if mismatch := reference.epoch_mismatch:
        before = reference.steps[: mismatch.steps_before]
        return samples.explain_epoch(pair, mismatch, before[-1].number + 1 if before else 1)
    if not pair.takes_as_many_steps:
        return check_samples_beyond_tape(pair) or samples.explain_step_counts(pair)
    pair.notes += _notes_on_uncompared_steps(pair, points)
    return None


def blame_buffers_or_gradient(pair: RunPair, request: NeedsBuffers, rerun: FinishedRun) -> Finding:
    """`rerun` was given rank 0's buffers. If its gradient is right, the buffers were the cause."""
    index = request.index
    step, rerun_points = pair.reference.rank0.steps[index], _points(pair, rerun.rank0)
    if index < len(rerun_points) and rerun_points[index].gap <= pair.thresholds.lasting_gap:
        return messages.buffers(pair, *request.buffers, f"the gradient of step {step.number:,}")
    assert step.difference
    point = _points(pair, pair.reference.rank0)[index]
    return messages.gradient(pair, step, step.difference, point)


def check_samples_beyond_tape(pair: RunPair) -> Finding | samples.NeedsRepeat | None:
    """Check that the steps which are not on the tape had the same samples in both runs.

    Their gradients were not compared. If their samples or random numbers differed, then later
    results will differ too, and it would be wrong to blame the code that computes those results.
    """
    steps = pair.reference.rank0.steps
    for index in range(pair.replayed_steps, min(len(pair.distributed.rank0.steps), len(steps))):
        step = steps[index]
        if step.inputs.element_count and not samples.are_same(pair, index):
            return samples.explain_step(pair, index)
        if step.randomness.after_forward and not randomness.was_replayed(step):
            raise Inconclusive(messages.random_numbers(step))
    return None


def first_differing_buffers(pair: RunPair, steps: int) -> DifferingBuffers | None:
    """Look through the first `steps` steps for one after which the runs had different buffers."""
    for step in pair.reference.rank0.steps[:steps]:
        if step.difference and step.difference.buffers:
            return DifferingBuffers(step.number, step.difference.buffers)
    return None


def first_large_gap(pair: RunPair) -> int | None:
    """The index of the first step whose gradients differ, unless an uneven batch explains that."""
    steps, points = pair.reference.rank0.steps, _points(pair, pair.reference.rank0)
    full_batch = max((len(step.inputs.samples) for step in steps), default=0)
    large = (index for index, p in enumerate(points) if p.gap > pair.thresholds.lasting_gap)
    return next((i for i in large if not samples.is_uneven_last_batch(pair, i, full_batch)), None)


def why_gradients_are_not_shared(pair: RunPair) -> str:
    """If the ranks combine their weights in place of their gradients, say so. Otherwise return "".

    In local SGD, each rank steps with its own gradient, and the ranks then average their weights.
    Rank 0's gradient differs from that of one process, but the averaged weights may well agree.
    """
    index, steps = first_large_gap(pair), pair.distributed.rank0.steps
    if index is None or index >= len(steps):
        return ""
    # In a GAN, the very next step is another optimizer's.
    own = [n for n, step in enumerate(steps) if step.optimizer_id == steps[index].optimizer_id]
    following = next((n for n in own if n > index), len(steps))
    if any(len(one.steps) <= following for one in pair.distributed.records):
        return ""
    after = {one.steps[index].weight_squares for one in pair.distributed.records}
    next_time = {one.steps[following].weight_squares_before for one in pair.distributed.records}
    if len(after) == 1 or len(next_time) > 1 or None in next_time:
        return ""
    step = steps[index]
    return (
        f"the ranks had different weights after step {step.number:,}{words.at_line(step.stack)}, "
        "and the job then made them equal again. ddplab can compare only a job whose ranks "
        "combine their gradients before each step."
    )


def other_alignments(pair: RunPair) -> list[Alignment]:
    """Other ways to line the reference run up, if the first way may be why a gradient differs."""
    index, alignment, found = first_large_gap(pair), pair.alignment, []
    if index is None or pair.reference.rank0.epoch_mismatch:
        return []
    step = pair.reference.rank0.steps[index]
    if alignment.batch_plans and not samples.are_same(pair, index):
        # We must not take batches whose difference is the bug, such as overlapping shards.
        is_augmented = step.randomness.has_random_batch and not samples.are_known(pair, index)
        if is_augmented or samples.differ_only_in_order(pair, index):
            found.append(alignment := replace(alignment, takes_all_batches=True))
    if alignment.draw_sites:
        if not step.randomness.is_unmatched:
            found.append(replace(alignment, is_interleaved=True))
        # A job that seeds each sample's noise by the sample's index needs no replay at all.
        if not randomness.is_lined_up(pair, index):
            found.append(replace(alignment, draw_sites=frozenset()))
    return found


def how_well_lined_up(pair: RunPair) -> tuple[float, bool]:
    """A key for choosing among reference runs. The longer the gradients agree, the better."""
    index = first_large_gap(pair)
    return (math.inf, True) if index is None else (index, randomness.is_lined_up(pair, index))


def why_cut_short(pair: RunPair) -> str:
    """If ddplab ran out of room before it had compared all steps, say so. Otherwise return ""."""
    distributed, reference = pair.distributed.rank0, pair.reference.rank0
    if distributed.why_not_replayed or reference.why_not_replayed:
        return ""
    lacks_steps = pair.replayed_steps < min(distributed.step_calls, reference.step_calls)
    lacks_samples = any(record.has_run_out_of_space for record in pair.distributed.records)
    if not (lacks_steps or (lacks_samples and pair.has_trained_differently)):
        return ""
    total = words.plural(distributed.last_step_number, "step")
    advice = "Allow more space with `--disk`"
    if len(distributed.steps) < distributed.step_calls and (
        len(distributed.steps) <= pair.replayed_steps
    ):
        return (
            f"the first {pair.steps_compared:,} of {total} agree, but ddplab cannot keep track of "
            f"any more. Use `--steps {pair.steps_compared}` to end the job there."
        )
    if pair.steps_compared:
        advice += f", or end the job in time with `--steps {pair.steps_compared}`"
    return (
        f"ddplab could compare only {pair.steps_compared:,} of {total}, because saving more would "
        f"exceed the limit on disk space. {advice}."
    )


def chart_points(pair: RunPair) -> list[Point]:
    """The points for the report's chart. A long run keeps the worst of each range of steps."""
    points = _points(pair, pair.reference.rank0)
    size = len(points) // _MAX_CHART_POINTS + 1
    ranges = (points[start : start + size] for start in range(0, len(points), size))
    return [max(some, key=lambda p: (not p.is_skipped, p.gap)) for some in ranges]


def _points(pair: RunPair, reference: RankRecord) -> list[Point]:
    """For each replayed step, the norms of the two gradients and the relative gap between them."""
    points, largest_norm = [], 0.0
    full_batch = max((len(step.inputs.samples) for step in reference.steps), default=0)
    for index, step in enumerate(reference.steps):
        if step.difference is None:
            break
        norms = step.difference.distributed_norm, step.difference.reference_norm
        distributed_norm, reference_norm = (norm if math.isfinite(norm) else 0.0 for norm in norms)
        largest_norm = max(largest_norm, min(distributed_norm, reference_norm))
        scale = max(reference_norm, _SHARE_OF_LARGEST_NORM * largest_norm, 1e-30)
        gap = min(step.difference.gradient_gap / scale, 1e6)
        is_large = gap > pair.thresholds.lasting_gap
        is_skipped = is_large and (
            samples.is_uneven_last_batch(pair, index, full_batch)
            or randomness.has_no_equivalent(pair, index)
        )
        points.append(Point(step.number, distributed_norm, reference_norm, gap, is_skipped))
    return points


def _first_divergence(pair: RunPair, points: list[Point]) -> int | None:
    """The index of the first step that differs by more than rounding can explain."""
    thresholds, lasting = pair.thresholds, _starts_of_lasting_gaps(pair, points)
    for index, point in enumerate(points):
        step = pair.reference.rank0.steps[index]
        if step.difference and (step.difference.update_gaps or step.difference.changed_before):
            return index
        if _rank_with_other_weights(pair, index):
            return index
        if point.gap > thresholds.lasting_gap and not point.is_skipped:
            has_other_samples = step.inputs.element_count and not samples.are_same(pair, index)
            if point.gap > thresholds.single_gap or point.step in lasting or has_other_samples:
                return index
    return None


def _starts_of_lasting_gaps(pair: RunPair, points: list[Point]) -> set[int]:
    """The numbers of the steps from which the gradients differ for several steps in a row."""
    # Several optimizers can share a step number. Take the largest gap among them, because the
    # gradients may be wrong for only one optimizer.
    worst: dict[int, float] = {}
    for point in points:
        if not point.is_skipped:
            worst[point.step] = max(worst.get(point.step, 0), point.gap)
    numbers, threshold = list(worst), pair.thresholds.lasting_gap
    return {
        number
        for start, number in enumerate(numbers[: max(len(numbers) - _STEPS_IN_A_ROW + 1, 1)])
        if all(worst[n] > threshold for n in numbers[start : start + _STEPS_IN_A_ROW])
    }


def _rank_with_other_weights(pair: RunPair, index: int, *, before: bool = False) -> int:
    """A rank whose weights differ from rank 0's after this step, or before it. 0 means none."""
    by_rank = [record.steps for record in pair.distributed.records]
    # Under torch's Join, ranks take different numbers of steps, so their steps cannot be matched.
    if len(set(map(len, by_rank))) > 1 or index >= len(by_rank[0]):
        return 0
    steps = [of_a_rank[index] for of_a_rank in by_rank]
    squares = [step.weight_squares_before if before else step.weight_squares for step in steps]
    if (expected := squares[0]) is None:
        return 0
    for rank, own in enumerate(squares):
        if abs((own or expected) - expected) > 1e-5 * expected:
            return rank
    return 0


def _explain_step(
    pair: RunPair, index: int, point: Point
) -> Finding | samples.NeedsRepeat | NeedsBuffers:
    reference, threshold = pair.reference.rank0, pair.thresholds.lasting_gap
    step = reference.steps[index]
    difference, all_inputs = step.difference, [*pair.distributed.inputs_at(index), step.inputs]
    assert difference

    # Did the step start from different weights?
    if difference.changed_before:
        has_loaded = reference.has_loaded_weights or pair.distributed.rank0.has_loaded_weights
        if index == 0 and not has_loaded:
            raise Inconclusive(
                "the runs start from different weights, for example in "
                f"`{difference.changed_before[0]}`. Initialise the model before you create its "
                "optimizer, or use a fixed seed."
            )
        return messages.changed_weights(pair, step, difference)

    # If the gradient is not at fault, then the weights went wrong in the update.
    if point.gap <= threshold or point.is_skipped:
        if not difference.update_gaps:
            return messages.other_replica(pair, step, _rank_with_other_weights(pair, index))
        return messages.update(pair, step, difference)

    # The gradient differs. Try each known cause, and blame the loss only if none of them fits.
    if rank := _rank_with_other_weights(pair, index, before=True):
        return messages.other_start(pair, step, rank)
    if not samples.are_same(pair, index):
        is_noisy = step.randomness.before_forward and not samples.are_known(pair, index)
        if is_noisy and not reference.epoch_mismatch:
            raise Inconclusive(messages.random_numbers(step))
        return samples.explain_step(pair, index)
    # `loss.sum() / 32` is a correct mean for a batch of 32, but not after we enlarge the batch.
    scale, batch_size = reference.batch_scale, reference.original_batch_size
    ratios = filter(None, [difference.ratio, difference.backward_ratio])
    is_off_by_batch_scale = any(abs(ratio * scale - 1) < threshold for ratio in ratios)
    if is_off_by_batch_scale and scale != 1 and batch_size in reference.loss_divisors:
        raise Inconclusive(
            f"the loss{words.at_line(step.backward_stack)} is divided by {batch_size}. ddplab "
            "gave the one-process run a larger batch, and that constant did not grow with it. "
            "Divide by `len(batch)` instead."
        )
    if difference.was_edited and difference.relative_backward_gap < threshold / 20:
        return messages.clipping(pair, step, point)
    if difference.ratio is None:  # BatchNorm and noise would not merely scale the gradient.
        if stacks := [one.batchnorm_stack for one in all_inputs if one.batchnorm_stack is not None]:
            return messages.batchnorm(pair, step, difference, point, stacks[0])
        if randomness.may_explain_the_gradient(pair, index):
            raise Inconclusive(messages.random_numbers(step))
    if buffers := first_differing_buffers(pair, index):
        return NeedsBuffers(index, buffers)
    finding = messages.gradient(pair, step, difference, point)
    if rank := _rank_with_other_weights(pair, index):
        finding.evidence.append(f"After this step, rank {rank} has other weights than rank 0.")
    return finding


def _notes_on_uncompared_steps(pair: RunPair, points: list[Point]) -> list[str]:
    """When training agrees, tell the user which steps that verdict does not cover."""
    notes = []
    if reason := pair.distributed.rank0.why_not_replayed or pair.reference.rank0.why_not_replayed:
        which = f" after step {points[-1].step:,}" if points else ""
        notes.append(f"no gradients were compared{which}: {reason}.")
    if points and not any(point.theirs or point.ours for point in points):
        notes.append("every gradient was zero, in both runs.")
    skipped = [index for index, point in enumerate(points) if point.is_skipped]
    random = [index for index in skipped if randomness.has_no_equivalent(pair, index)]
    if uneven := {points[index].step for index in set(skipped) - set(random)}:
        notes.append(
            f"{words.plural(len(uneven), 'step')} did not divide evenly among the ranks, and "
            f"could not be compared. The first is step {min(uneven):,}."
        )
    if random:
        notes.append(randomness.note(pair, random))
    if brief := [p for p in points if p.gap > pair.thresholds.lasting_gap and not p.is_skipped]:
        largest = messages.percent(max(point.gap for point in brief))
        notes.append(
            f"in {words.plural(len(brief), 'step')}, from step {brief[0].step:,} on, the "
            f"gradients differ by up to {largest}. This is not reported as a bug, because the "
            "difference does not last. Rounding can tip a ReLU or a maximum the other way."
        )
    return notes
