"""The rule for replicas of a model whose weights have become different on different ranks.

With DDP, every rank must have the same weights after each optimizer step. The ranks record
checksums of their parameters in some steps, and we report the first step at which those differ.

Parameters outside DDP need more care, because ranks may train different weights on purpose. We
report that nothing averages their gradients only if all of these hold:

- The ranks started from equal weights. The shards of a tensor-parallel layer usually do not.
- The optimizers' settings are equal, unlike in a search over learning rates.
- The ranks train on different shards of the data.
- No call could have exchanged gradients, weights or activations.
"""

import itertools
import math

from ddplab._diagnose.evidence import Evidence, SiteTable, TimedFindings
from ddplab._diagnose.steps import Iteration, aligned_steps, iteration_of, iterations, sampler_loops
from ddplab._trace import words
from ddplab._trace.events import Call, Model, Step, Unwrapped
from ddplab._trace.findings import Finding, Onset
from ddplab._trace.trace import Trace


def replicas_diverged(evidence: Evidence) -> TimedFindings:
    trace = evidence.trace
    for aligned in aligned_steps(trace):
        equal: dict[int, Step] = {}
        for steps in aligned:
            first = steps[min(steps)]
            if all(step.parameters == first.parameters for step in steps.values()):
                equal = steps
                continue
            yield min(step.time for step in steps.values()), _finding(trace, steps, equal)
            break
    yield from _find_without_ddp(trace, "replicas-diverged")


def _finding(trace: Trace, steps: dict[int, Step], last_equal: dict[int, Step]) -> Finding:
    rank = min(steps)
    first, every = steps[rank], {r: iterations(trace.ranks[r]) for r in steps}
    odd = [r for r, step in steps.items() if step.parameters != first.parameters]
    theirs = steps[odd[0]].parameters
    names = [name for name, value in first.parameters.items() if theirs.get(name) != value]
    which = words.first_few([f"`{name}`" for name in names], 1) or "the parameters"

    number = iteration_of(first, every[rank]).number
    message = f"the ranks' weights differ after optimizer step {number}"
    message += f"{words.at_line(first.stack)}, in {which}."
    equal_at = iteration_of(last_equal[rank], every[rank]).number if rank in last_equal else 0
    if 0 < equal_at < number - 1:
        message += (
            f" They were still equal at step {equal_at}, the previous step that ddplab checked."
        )
    sites = SiteTable(trace)
    for r, step in steps.items():
        sites.place([r], step.stack, "has different weights" if r in odd else "stepped")
    within = {r: iteration_of(step, every[r]) for r, step in steps.items()}
    why, fix = _reason(trace, steps, within, names)
    return Finding(
        "replicas-diverged", message, fix, sites.rows(), why, onset=Onset(rank, first.calls, number)
    )


def _reason(
    trace: Trace, steps: dict[int, Step], within: dict[int, Iteration], names: list[str]
) -> tuple[str, str]:
    """Return the finding's `why` and `fix`, from what the trace shows of the step that diverged."""
    if added_later := [name for name in names if any(name in s.strangers for s in steps.values())]:
        return (
            f"`{added_later[0]}` was put into the model after it was wrapped, so DDP does not "
            "average its gradient.",
            "add or replace parameters before you wrap the model in DDP. After that, change "
            "their values only in place, with `load_state_dict` or `copy_`.",
        )
    for rank, step in steps.items():
        calls = (trace.call(rank, i) for i in range(within[rank].calls_before, step.calls))
        if not any(call.is_in_backward and call.group == step.group for call in calls):
            return _why_not_averaged(step, knows_its_forwards=within[rank].is_first)
    if len({step.settings for step in steps.values()}) > 1:
        return (
            "The optimizers' settings, such as the learning rate, differ between ranks.",
            "step the scheduler on every rank. If the scheduler takes a metric, all_reduce the "
            "metric first, so that every rank passes the same value.",
        )
    return (
        "ddplab could not see why: backward() did communicate, and the optimizers' settings "
        "agree. Look for weights or optimizer state that were loaded on one rank, or for "
        "gradients that were changed after backward().",
        "make every change to the model and the optimizer on every rank, and finish building the "
        "model before you wrap it in DDP.",
    )


def _why_not_averaged(step: Step, knows_its_forwards: bool) -> tuple[str, str]:
    if knows_its_forwards and not step.forwards:
        return (
            "No forward pass went through the DDP wrapper, so the gradients were not averaged.",
            "train with `model(...)`, not `model.module(...)` or a method of the inner module.",
        )
    if knows_its_forwards and not step.synced:
        return (
            "Every forward pass of that step ran under no_sync(), so the gradients were not "
            "averaged.",
            "run the last forward and backward pass of each step outside `no_sync()`. If you "
            "mean to skip the averaging, as in local SGD, hide this finding with `--ignore "
            "replicas-diverged`.",
        )
    return (
        "No gradient was averaged in that step, because backward() made no all_reduce. That "
        "happens if the loss does not use some parameter. It also happens if you convert or move "
        "a model after wrapping it, which removes DDP's hooks.",
        "check that the loss depends on all parameters. If you need to convert or move the "
        "model, do that to a copy, or wrap the model in DDP again afterwards.",
    )


# Parameters that are in no DDP model


# One optimizer's checksums, by rank: first from before any step, and then from after some steps.
_Checks = list[dict[int, Unwrapped]]
# A tensor with more elements than this, sent during a step, may be an activation and not a metric.
_LARGEST_METRIC = 8
# Each rank must have seen this many distinct samples before we conclude that the data is sharded.
_FEWEST_ROWS = 16


def _find_without_ddp(trace: Trace, kind: str) -> TimedFindings:
    if trace.misses_calls:
        return
    optimizers: dict[int, dict[int, dict[int, Unwrapped]]] = {}
    for rank, state in enumerate(trace.ranks):
        for fact in state.all(Unwrapped):
            optimizers.setdefault(fact.optimizer, {}).setdefault(fact.number, {})[rank] = fact
    for by_number in optimizers.values():
        checks = [by_number[n] for n in sorted(by_number) if len(by_number[n]) == len(trace.ranks)]
        if len(checks) < 3 or checks[0][0].number or _differ(checks[0]):
            continue
        apart = list(itertools.dropwhile(lambda check: not _differ(check), checks))
        # The weights never differed, or became equal again, as they do with periodic averaging.
        if not apart or not all(map(_differ, apart)):
            continue
        if any(len({fact.settings for fact in check.values()}) > 1 for check in checks):
            continue
        if _is_data_sharded(trace, checks) and not _may_exchange(trace, checks):
            yield apart[0][0].time, _finding_without_ddp(trace, kind, checks[0][0], apart[0])


def _differ(check: dict[int, Unwrapped]) -> bool:
    return len({(fact.shapes, fact.parameters) for fact in check.values()}) > 1


def _is_data_sharded(trace: Trace, checks: _Checks) -> bool:
    loops = (loop for rank in checks[0] for loop in sampler_loops(trace, rank))
    if len({loop.start.shard for loop in loops if loop.trained}) > 1:
        return True
    batches = ({step.batch for step in steps.values()} for m in aligned_steps(trace) for steps in m)
    if any(len(seen - {None}) > 1 for seen in batches):
        return True
    # As a last resort, check that no two ranks saw the same sample. Different samples alone are not
    # enough: the training sets of a cross-validation differ too, but they overlap.
    rows = [{row for check in checks for row in check[rank].rows} for rank in checks[0]]
    return min(map(len, rows)) >= _FEWEST_ROWS and len(set().union(*rows)) == sum(map(len, rows))


def _may_exchange(trace: Trace, checks: _Checks) -> bool:
    """Whether the program made a call that could have carried weights, gradients or activations."""
    for rank, start in checks[0].items():
        sizes = [math.prod(shape) for shape in start.shapes]
        own = {
            index: call
            for index in range(start.calls, len(trace.ranks[rank].ids))
            if _is_outside_ddp_and_fsdp(call := trace.call(rank, index))
        }
        if any(_fits_weights(call, sizes) for call in own.values()):
            return True
        in_a_step = range(checks[1][rank].calls, checks[2][rank].calls)
        if any(own[i].numel > _LARGEST_METRIC or own[i].is_p2p for i in in_a_step if i in own):
            return True
    return False


def _is_outside_ddp_and_fsdp(call: Call) -> bool:
    return call.origin in ("user", "library", "pipeline") and not call.creates_group


def _fits_weights(call: Call, sizes: list[int]) -> bool:
    """Whether the call could carry one parameter, or all of them in a flat buffer or a pickle."""
    if call.is_in_backward or (call.dtype == "uint8" and call.numel >= 2 * sum(sizes)):
        return True
    return "float" in call.dtype and call.numel > 1 and call.numel in (*sizes, sum(sizes))


def _finding_without_ddp(
    trace: Trace, kind: str, start: Unwrapped, check: dict[int, Unwrapped]
) -> Finding:
    first, every = check[0], iterations(trace.ranks[0])
    step = every[first.steps - 1].number if 0 < first.steps <= len(every) else first.number
    shapes = [str(list(shape)) for shape in start.shapes]
    sites = SiteTable(trace)
    for rank, fact in check.items():
        is_odd = fact.parameters != first.parameters
        sites.place([rank], fact.stack, "has different weights" if is_odd else "stepped")
    if trace.ranks[0].all(Model):
        fix = "put these parameters into the module that you wrap, or wrap their own module in DDP."
    else:
        fix = "wrap the model in `DistributedDataParallel`, and train through the wrapper."
    return Finding(
        kind,
        f"the ranks' weights differ after optimizer step {step}{words.at_line(first.stack)}: the "
        f"optimizer trains {words.plural(len(start.shapes), 'parameter')} outside DDP, of shape "
        f"{words.first_few(shapes, 3)}.",
        f"{fix} If each rank is meant to train its own weights, hide this finding with `--ignore "
        "replicas-diverged`.",
        sites.rows(),
        "The ranks started from equal weights and settings, and trained on different data. "
        "ddplab saw no call that could have averaged these gradients or weights.",
        onset=Onset(0, first.calls, step),
    )
