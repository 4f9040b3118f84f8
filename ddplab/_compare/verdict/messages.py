"""The text of the findings about training. `training.py` decides which finding applies.

Each message states what was measured. A finding gets a fix only if the measurements establish it.
"""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from ddplab._compare.records import RankRecord, StepDifference, StepRecord
from ddplab._compare.verdict.runs import RunPair
from ddplab._trace import words
from ddplab._trace.events import Stack
from ddplab._trace.findings import KIND, Finding, Point, Site, Stage

_SAME_START = "Both runs had the same weights and the same samples."
_FRACTIONS = {2: "half", 3: "a third", 4: "a quarter"}


def gradient(pair: RunPair, step: StepRecord, difference: StepDifference, point: Point) -> Finding:
    """The gradients differ, although the step had the same weights and the same samples."""
    start = f"at step {step.number:,}, the gradient {pair.on_ranks}"
    place, why, fix = words.at_line(step.backward_stack), _SAME_START, ""
    # Look for a factor such as 2 or 1/2. Clipping can hide that factor, so also try the ratio that
    # the gradients had when backward() ended.
    ratios = filter(None, [difference.ratio, difference.ratio and difference.backward_ratio])
    ratio = next((ratio for ratio in ratios if _is_whole_factor(ratio, pair)), None)
    evidence = [] if difference.ratio else _ratios_by_parameter(pair, difference)
    if ratio:
        message = f"{start} is {_multiple(ratio)} the gradient on one process{place}."
        if ratio < 1:
            why += " DDP and FSDP average the ranks' gradients, and do not add them up."
        if ratio < 1 and pair.reference.rank0.batch_scale != 1:
            why += (
                " If you divide a summed loss by a constant batch size, your job is correct. "
                "ddplab gave the one-process run a larger batch, and your constant did not grow "
                "with it."
            )
        if round(1 / ratio) == pair.world_size:
            fix = (
                "make each rank's loss the mean over that rank's own samples. If the loss is meant "
                "to be a sum, or is already divided by the world size or by a count over all "
                "ranks, multiply it by the world size."
            )
        elif round(ratio) == pair.world_size:
            fix = "divide the loss, or the summed gradients, by the world size."
    elif difference.missing_gradients:
        names = _names(difference.missing_gradients)
        message = f"{start} is zero for {names}, but it is not zero on one process{place}."
        why += " So on the ranks, the autograd graph is cut between those parameters and the loss."
    else:
        message = f"{start} {_describe_gap(difference, point)}{place}."
        why += (
            " Only the weights that the optimizer trains were checked, so a frozen copy of a model "
            "may still differ."
        )
    evidence += _losses(pair, step)
    finding = _finding(pair, "gradient", step.number, message, why, fix, step.backward_stack)
    return replace(finding, evidence=evidence)


def _ratios_by_parameter(pair: RunPair, difference: StepDifference) -> list[str]:
    """Group the parameters by factor, as in "exactly half for `weight`, equal for `scale`"."""
    groups: dict[str, list[str]] = {}
    for name, ratio in difference.ratios.items():
        is_equal = abs(ratio - 1) <= 10 * pair.thresholds.lasting_gap
        if is_equal or _is_whole_factor(ratio, pair):
            groups.setdefault("equal to" if is_equal else _multiple(ratio), []).append(name)
    return [
        f"For {_names(names)}, the gradient is {multiple} the gradient on one process."
        for multiple, names in sorted(groups.items(), key=lambda group: -len(group[1]))[:4]
    ]


def _losses(pair: RunPair, step: StepRecord) -> list[str]:
    """What the ranks passed to backward() in this step, and how many samples they had."""
    index = next(n for n, one in enumerate(pair.reference.rank0.steps) if one is step)
    records = pair.distributed.records
    by_rank = [record.steps[index] for record in records if index < len(record.steps)]
    found = []
    if all(math.isfinite(one.loss) for one in (step, *by_rank)) and len(by_rank) == len(records):
        losses = words.first_few([f"{one.loss:.5g}" for one in by_rank], 8)
        mean = sum(one.loss for one in by_rank) / len(by_rank)
        found.append(
            f"The ranks' losses in this step are {losses}, and their mean is {mean:.5g}. The loss "
            f"on one process is {step.loss:.5g}."
        )
    if len(sizes := [len(one.inputs.samples) for one in by_rank]) > 1 and len(set(sizes)) > 1:
        found.append(
            f"The ranks had {words.first_few(list(map(str, sizes)), 8)} samples in this step."
        )
    return found


def _multiple(ratio: float) -> str:
    """The words between "is" and "the gradient", for a whole factor."""
    if ratio > 1:
        return f"exactly {round(ratio)} times"
    return f"exactly {_FRACTIONS.get(round(1 / ratio), f'1/{round(1 / ratio)}')} of"


def batchnorm(
    pair: RunPair, step: StepRecord, difference: StepDifference, point: Point, stack: Stack
) -> Finding:
    gap = _describe_gap(difference, point)
    return _finding(
        pair,
        "gradient",
        step.number,
        f"at step {step.number:,}, BatchNorm took its statistics from each rank's own samples"
        f"{words.at_line(stack)}, and the gradient {pair.on_ranks} {gap}.",
        "One process computes these statistics from the whole batch. This is a real difference, "
        "and it matters most when each rank's batch is small. It also hides any other difference.",
        "on GPUs, convert the model with `SyncBatchNorm.convert_sync_batchnorm`. To check for "
        "other differences, compare again with `--freeze-batchnorm`, or `freeze_batchnorm=True`.",
        stack,
    )


def clipping(pair: RunPair, step: StepRecord, point: Point) -> Finding:
    return _finding(
        pair,
        "update",
        step.number,
        f"at step {step.number:,}, the gradients had equal norms after backward(), but they "
        f"differ by {percent(point.gap)} at optimizer.step(){words.at_line(step.stack)}.",
        f"{_SAME_START} So the code in between, such as clipping or scaling, treats the gradients "
        f"differently in the two runs. At optimizer.step(), their norm is {point.theirs:.4g} "
        f"{pair.on_ranks}, and {point.ours:.4g} on one process.",
        "",
        step.stack,
    )


def update(pair: RunPair, step: StepRecord, difference: StepDifference) -> Finding:
    """The gradients were equal, but optimizer.step() produced different weights from them."""
    start = f"at step {step.number:,}, equal gradients gave different weights"
    start, fix = start + words.at_line(step.stack), ""
    if difference.settings:
        name, (distributed, reference) = next(iter(difference.settings.items()))
        message = f"{start}: `{name}` is {distributed:.6g} {pair.on_ranks}, "
        message += f"and {reference:.6g} on one process."
        why = "The global batch is the same in both runs."
        fix = (
            f"compute `{name}` only from values that are the same on any number of ranks, such as "
            "the number of optimizer steps or the size of the global batch."
        )
    else:
        name, gap = max(difference.update_gaps.items(), key=lambda item: item[1])
        message = f"{start}: the update of `{name}` differs by {percent(gap)}."
        why = (
            "Both optimizers have the same learning rate, momentum and weight decay. So they "
            "differ in their state, such as Adam's running averages, or in some other setting."
        )
    return _finding(pair, "update", step.number, message, why, fix, step.stack)


def changed_weights(pair: RunPair, step: StepRecord, difference: StepDifference) -> Finding:
    """The weights already differed before the step, so something else must have changed them."""
    return _finding(
        pair,
        "update",
        step.number,
        f"before step {step.number:,}, {_names(difference.changed_before)} had different values "
        f"{pair.on_ranks} than on one process, and no optimizer step caused that difference.",
        "Something other than the optimizer changed these weights differently in the two runs.",
        "",
        step.stack,
    )


def identical_shards(pair: RunPair, shape: tuple[int, ...], stack: Stack) -> Finding:
    return _finding(
        pair,
        "update",
        1,
        f"when the optimizer is created{words.at_line(stack)}, two ranks' shards of a parameter "
        f"of shape {list(shape)} hold the same values. On one process, those parts of the "
        "parameter differ.",
        "Ranks that share a seed draw the same random numbers. If each rank initialises only its "
        "own shard, the shards come out identical.",
        "initialise the whole parameter and then shard it, or give each rank a different seed "
        "for the initialisation.",
        stack,
    )


def other_replica(pair: RunPair, step: StepRecord, rank: int) -> Finding:
    """Rank 0 agrees with the reference run, but `rank` has different weights from rank 0."""
    return _finding(
        pair,
        "update",
        step.number,
        f"after step {step.number:,}{words.at_line(step.stack)}, rank 0 has the same weights as "
        f"one process, but rank {rank} has different weights.",
        "So the ranks are not training the same model.",
        "",
        step.stack,
    )


def other_start(pair: RunPair, step: StepRecord, rank: int) -> Finding:
    """The gradient differs, and `rank` computed its part with other weights than rank 0."""
    return _finding(
        pair,
        "gradient",
        step.number,
        f"step {step.number:,}{words.at_line(step.stack)} has a different gradient "
        f"{pair.on_ranks} than on one process, and rank {rank} began that step with other weights "
        "than rank 0.",
        "So the ranks are not training the same model.",
        "broadcast rank 0's weights before training, as DDP does." if step.number == 1 else "",
        step.stack,
    )


def buffers(pair: RunPair, step_number: int, names: list[str], affected: str) -> Finding:
    """`affected` names the gradient or the number that was wrong because of these buffers."""
    steps = pair.reference.rank0.steps
    stack = next(step.inputs.stack for step in steps if step.number == step_number)
    return _finding(
        pair,
        "buffers",
        step_number,
        f"after step {step_number:,}, rank 0's {_names(names)} had different values than on one "
        f"process{words.at_line(stack)}, and {affected} depends on those values.",
        "When ddplab gave rank 0's buffers to the one-process run, the difference went away. DDP "
        "does not average buffers. By default, it copies rank 0's buffers to the other ranks.",
        "update these buffers from all ranks' samples. First all_reduce the batch's statistics, or "
        "all_gather its values if the buffer stores them.",
        stack,
    )


def schedule(pair: RunPair, as_written: RankRecord) -> Finding:
    """The learning rate schedule ends with the job on one process, but not on the ranks."""
    last, other = pair.distributed.rank0.steps[-1], as_written.steps[-1]
    return _finding(
        pair,
        "update",
        last.number,
        f"{pair.on_ranks}, the job ends after step {last.number:,} with a learning rate of "
        f"{last.rate:.3g}, but its schedule is made for {other.number:,} steps"
        f"{words.at_line(last.stack)}.",
        f"On one process, and with its own batch size, the job takes those {other.number:,} steps, "
        f"and the rate falls to {other.rate:.3g}. The ranks follow the same schedule, but take "
        "fewer steps, because they share the data.",
        "compute the length of the schedule from the number of steps that each rank takes.",
        last.stack,
    )


def random_numbers(step: StepRecord) -> str:
    """The reason why a step with random numbers that we could not line up proves nothing."""
    return (
        f"in step {step.number:,}{words.at_line(step.inputs.stack)}, the job draws random numbers "
        "that ddplab could not give to the one-process run in the same way. To compare the "
        "training, switch that randomness off."
    )


def percent(value: float) -> str:
    return f"{100 * value:.2g} %" if value < 0.995 else f"{100 * value:,.0f} %"


def _describe_gap(difference: StepDifference, point: Point) -> str:
    start = f"differs from the gradient on one process by {percent(point.gap)}"
    if difference.ratio and abs(difference.ratio - 1) > point.gap / 2:
        return f"is {difference.ratio:.4g} times the gradient on one process"
    worst = difference.worst_parameters[: min(difference.differing_count, 2)]
    return f"{start}, most in {_names(worst)}"


def _is_whole_factor(ratio: float, pair: RunPair) -> bool:
    """Whether the ratio is one of 2, 3, 4, ... or 1/2, 1/3, 1/4, ..., apart from rounding."""
    factor = max(ratio, 1 / ratio)
    is_near = math.isclose(factor, round(factor), rel_tol=pair.thresholds.lasting_gap)
    return ratio > 0 and round(factor) > 1 and is_near


def _names(names: Iterable[str]) -> str:
    return words.first_few([f"`{name}`" for name in names], 3)


def _finding(
    pair: RunPair, stage: Stage, step: int, message: str, why: str, fix: str, stack: Stack
) -> Finding:
    site = Site(list(range(pair.world_size)), None, list(stack), "differed at")
    return Finding(KIND, message, fix, [site], why, stage=stage, step=step)
