"""The findings about training. Each says what was measured, and marks a guess as a question."""

import math
from collections.abc import Iterable

from ddplab._compare.records import Gaps, Step
from ddplab._compare.verdict.runs import Pair
from ddplab._trace import words
from ddplab._trace.events import Stack
from ddplab._trace.findings import KIND, Finding, Point, Site, Stage

_SAME_START = "Both runs had the same weights and the same samples."
_FRACTIONS = {2: "half", 3: "a third", 4: "a quarter"}


def gradient(pair: Pair, step: Step, gaps: Gaps, point: Point) -> Finding:
    said = f"at step {step.number:,}, the gradient {pair.on_ranks}"
    place, why = words.at_line(step.backward), _SAME_START
    fix = (
        "check what the loss is divided by: a count of tokens or valid samples must be that of all "
        "ranks. A loss that relates samples to each other needs a gather that carries gradients."
    )
    # Clipping may have changed the ratio since backward().
    ratios = filter(None, [gaps.ratio, gaps.ratio and gaps.backward_ratio])
    ratio = next((ratio for ratio in ratios if _whole(ratio, pair)), None)
    if ratio and ratio < 1:
        part = _FRACTIONS.get(round(1 / ratio), f"1/{round(1 / ratio)}")
        message = f"{said} is exactly {part} of that on one process{place}: a summed loss?"
        why += " DDP and FSDP average the ranks' gradients."
        if pair.alone.first.scale != 1:
            why += (
                " If you divide the sum by a constant batch size, the job is right: that constant "
                "did not grow with the batch that ddplab gave one process."
            )
        fix = (
            "take the mean over the rank's samples. If you want a sum, or divide by a count over "
            "all ranks, multiply the loss by the world size."
        )
    elif ratio:
        message = f"{said} is exactly {round(ratio)} times that on one process{place}."
        fix = "look for a sum over the ranks that should be a mean, or a factor of the world size."
    elif gaps.missing:
        message = f"{said} is zero for {_names(gaps.missing)}, unlike on one process{place}."
        fix = (
            "find where the graph is cut. `dist.all_gather` and `dist.all_reduce` carry no "
            "gradients, but `ddplab.patterns.all_gather_with_grad` does."
        )
    else:
        message = f"{said} {_differs(gaps, point)}{place}."
    return _finding(pair, "gradient", step.number, message, why, fix, step.backward)


def batchnorm(pair: Pair, step: Step, gaps: Gaps, point: Point, stack: Stack) -> Finding:
    return _finding(
        pair,
        "gradient",
        step.number,
        f"at step {step.number:,}, BatchNorm took its statistics from each rank's own samples"
        f"{words.at_line(stack)}, and the gradient {pair.on_ranks} {_differs(gaps, point)}.",
        "One process takes them from the whole batch. That is a real difference, which matters "
        "most when a rank's batch is small. It also hides any other.",
        "on GPUs, convert the model with `SyncBatchNorm.convert_sync_batchnorm`. To look past "
        "this difference, compare again with `--freeze-batchnorm`, or `freeze_batchnorm=True`.",
        stack,
    )


def clipping(pair: Pair, step: Step, point: Point) -> Finding:
    return _finding(
        pair,
        "update",
        step.number,
        f"at step {step.number:,}, backward() left gradients of equal norms, but by "
        f"optimizer.step(){words.at_line(step.stack)} they differ by {share(point.gap)}: clipping?",
        f"{_SAME_START} The norm is then {point.theirs:.4g} {pair.on_ranks}, "
        f"and {point.ours:.4g} on one.",
        "clip by the norm of the whole gradient, over all its shards, and do not scale the "
        "gradients by the world size after DDP has averaged them.",
        step.stack,
    )


def update(pair: Pair, step: Step, gaps: Gaps) -> Finding:
    said = f"at step {step.number:,}, equal gradients gave other weights{words.at_line(step.stack)}"
    if gaps.settings:
        name, (theirs, ours) = next(iter(gaps.settings.items()))
        message = f"{said}: `{name}` is {theirs:.6g} {pair.on_ranks}, and {ours:.6g} on one."
        why = "The global batch is the same in both runs."
        fix = (
            "size and step a schedule by the optimizer's steps, counted after the data is sharded. "
            "Scale a rate by the world size only if the global batch grows with it."
        )
    else:
        name, gap = max(gaps.updates.items(), key=lambda item: item[1])
        message = f"{said}: the update of `{name}` differs by {share(gap)}."
        why = "The optimizers' rates, momenta and weight decay are equal."
        fix = "check the optimizer's state: after a resume, it must be loaded as on one process."
    return _finding(pair, "update", step.number, message, why, fix, step.stack)


def changed_weights(pair: Pair, step: Step, gaps: Gaps) -> Finding:
    return _finding(
        pair,
        "update",
        step.number,
        f"before step {step.number:,}, {_names(gaps.changed_before)} had other values "
        f"{pair.on_ranks} than on one, and no optimizer's step had made them so.",
        "Something outside the optimizer has set them differently.",
        "check what loads, averages or changes the weights. With `strict=False`, a load skips "
        "each name that lacks DDP's prefix `module.`.",
        step.stack,
    )


def twin_shards(pair: Pair, shape: tuple[int, ...], stack: Stack) -> Finding:
    return _finding(
        pair,
        "update",
        1,
        f"when the optimizer is made{words.at_line(stack)}, two ranks' shards of a parameter of "
        f"shape {list(shape)} hold the same values, which one process's do not.",
        "Ranks with one seed draw the same numbers, if each initialises only its own shard.",
        "initialise the whole parameter and then shard it, or seed each rank differently for that.",
        stack,
    )


def other_replica(pair: Pair, step: Step, rank: int) -> Finding:
    return _finding(
        pair,
        "update",
        step.number,
        f"after step {step.number:,}{words.at_line(step.stack)}, rank 0 has the weights of one "
        f"process, but rank {rank} has others.",
        "So the ranks do not train one model.",
        "start all ranks from the same weights and settings, and average their gradients, as "
        "`DistributedDataParallel` does.",
        step.stack,
    )


def buffers(pair: Pair, number: int, names: list[str], later: str) -> Finding:
    stack = next(step.inputs.stack for step in pair.alone.first.steps if step.number == number)
    return _finding(
        pair,
        "buffers",
        number,
        f"after step {number:,}, rank 0's {_names(names)} had other values than on one process"
        f"{words.at_line(stack)}, and {later} depends on that.",
        "When one process was given rank 0's buffers, the difference went away. DDP does not "
        "average buffers: by default it copies rank 0's to the others.",
        "update these buffers from all ranks' samples: all_reduce the batch's statistics first.",
        stack,
    )


def random_numbers(step: Step) -> str:
    return (
        f"in step {step.number:,}, the job draws random numbers other than dropout's, between "
        f"its forward pass{words.at_line(step.inputs.stack)} and its backward pass. One process "
        "draws others. To compare, switch that noise off."
    )


def share(value: float) -> str:
    return f"{100 * value:.2g} %" if value < 0.995 else f"{100 * value:,.0f} %"


def _differs(gaps: Gaps, point: Point) -> str:
    said = f"differs from one process's by {share(point.gap)}"
    if gaps.ratio:
        return f"is {gaps.ratio:.4g} times that on one process"
    return f"{said}, most in {_names(list(gaps.gradients)[: min(gaps.differing, 2)])}"


def _whole(ratio: float, pair: Pair) -> bool:
    factor = max(ratio, 1 / ratio)
    is_near = math.isclose(factor, round(factor), rel_tol=pair.tolerance.lasting)
    return ratio > 0 and round(factor) > 1 and is_near


def _names(names: Iterable[str]) -> str:
    return words.first_few([f"`{name}`" for name in names], 3)


def _finding(
    pair: Pair, stage: Stage, step: int, message: str, why: str, fix: str, stack: Stack
) -> Finding:
    site = Site(list(range(pair.size)), None, list(stack), "parted at")
    return Finding(KIND, message, fix, [site], why, stage=stage, step=step)
