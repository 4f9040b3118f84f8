"""The rule for replicas of a model whose weights have become different on different ranks.

With DDP, every rank must have the same weights after each optimizer step. The ranks record
checksums of their parameters in some steps, and we report the first step at which those differ.

Parameters outside DDP need more care, because ranks may train different weights on purpose. We
report that nothing averages their gradients only if all of these hold:

- The ranks started from equal weights. The shards of a tensor-parallel layer usually do not.
- The optimizers' settings are equal, unlike in a search over learning rates.
- The ranks train on different shards of the data.
- The program does not reset them, or make new ones, as it goes.
- No call could have exchanged gradients, weights or activations.
"""

import bisect
import itertools
import math
from collections.abc import Iterable

from ddplab._diagnose import observations
from ddplab._diagnose.divergence import search
from ddplab._diagnose.evidence import Evidence, SiteTable, TimedFindings
from ddplab._diagnose.steps import (
    AlignedSteps,
    Iteration,
    aligned_steps,
    iteration_of,
    iterations,
    sampler_loops,
    steps_between,
)
from ddplab._trace import words
from ddplab._trace.events import Call, Model, Rechecked, Step, Unwrapped
from ddplab._trace.findings import Finding, Onset
from ddplab._trace.trace import Stream, Trace


def replicas_diverged(evidence: Evidence) -> TimedFindings:
    trace = evidence.trace
    for aligned in aligned_steps(trace):
        if (index := _first_lasting_difference(trace, aligned)) is not None:
            steps = aligned[index]
            # A step that some of these ranks skipped says nothing about those ranks' weights.
            before = next((s for s in reversed(aligned[:index]) if s.keys() >= steps.keys()), {})
            last_equal = before if before and _are_equal(before) else {}
            yield min(step.time for step in steps.values()), _finding(trace, steps, last_equal)
    yield from _find_without_ddp(trace, "replicas-diverged")


def _are_equal(steps: dict[int, Step]) -> bool:
    first = steps[min(steps)]
    return all(step.parameters == first.parameters for step in steps.values())


def _first_lasting_difference(trace: Trace, aligned: AlignedSteps) -> int | None:
    """The index of the checked step from which the weights differ, unless that is by design."""
    are_equal = list(map(_are_equal, aligned))
    if all(are_equal):
        return None
    if not (repaired := _made_equal_again(trace, aligned)):
        # SAM, for one, moves each rank's weights its own way, and undoes that with the next step.
        return next((n for n in range(len(aligned)) if not any(are_equal[n : n + 2])), None)

    # The program lets the weights drift apart, and exchanges them, as local SGD does. That excuses
    # the end of the run only for as long as the weights have stayed apart before.
    rank = min(repaired[0])
    exchanges = _exchanges_of_weights(trace, rank, [s[rank] for s in repaired if rank in s])
    stretches: list[list[int]] = [[]]  # the checked steps between one exchange and the next
    exchanges_so_far = 0
    for index, steps in enumerate(aligned):
        count = bisect.bisect_left(exchanges, steps[rank].calls) if rank in steps else 0
        if count > exchanges_so_far:
            exchanges_so_far = count
            stretches.append([])
        if not are_equal[index]:
            stretches[-1].append(index)
        if are_equal[index] or steps in repaired:
            stretches.append([])
    *earlier, last = stretches
    return last[0] if len(last) > max(map(len, earlier)) else None


def _made_equal_again(trace: Trace, aligned: AlignedSteps) -> AlignedSteps:
    """The steps in which the weights diverged, and after which the program made them equal."""
    rechecked = {
        (rank, fact.group, fact.model, fact.number): fact.weights
        for rank, state in enumerate(trace.ranks)
        for fact in state.all(Rechecked)
    }
    found = []
    for steps in itertools.filterfalse(_are_equal, aligned):
        weights = {rechecked.get((r, s.group, s.model, s.number)) for r, s in steps.items()}
        if len(weights) == 1 and None not in weights:
            found.append(steps)
    return found


def _exchanges_of_weights(trace: Trace, rank: int, repaired: list[Step]) -> list[int]:
    """The index of each call with which a rank exchanged its weights, in unchecked steps too.

    That call is one which directly followed every step in `repaired`. Other calls may do so too,
    such as one that averages the loss after each step. So we take the rarest.
    """
    state, following = trace.ranks[rank], []
    for step in repaired:
        next_activity = bisect.bisect_right(state.did_after, step.calls)
        end = next(iter(state.did_after[next_activity : next_activity + 1]), len(state.ids))
        following.append(set(state.ids[step.calls : end]))
    own = [i for i in set.intersection(*following) if _is_outside_ddp_and_fsdp(trace.calls[i])]
    rarest = min(own, key=state.ids.count, default=None)
    return [index for index, call in enumerate(state.ids) if call == rarest]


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
    follows_a_check = equal_at >= number - 1 or first.number == 1
    # Under `join()`, the ranks are meant to take different numbers of steps.
    has_joined = any(call.origin == "join" for call in trace.calls)
    skipped = None if has_joined else _skipped_steps(trace, steps, last_equal)
    why, fix = skipped or _reason(trace, steps, within, names, follows_a_check)
    loads = words.group_by(steps, lambda r: steps[r].before.loaded_at)
    for stack, ranks in loads.items():
        if stack and _differs(steps, "weights"):
            sites.place(ranks, stack, "loaded weights in")
    facts = [*_differences_before(steps), *_one_sided_lines(trace, steps)]
    onset = Onset(rank, first.calls, number)
    return Finding(
        "replicas-diverged", message, fix, sites.rows(), why, onset=onset, evidence=facts
    )


_BEFORE_A_STEP = {
    "weights": "the weights",
    "loss_scale": "the GradScaler's scale",
    "gradients": "the gradients",
    "optimizer_state": "the optimizer's state",
}


def _differs(steps: dict[int, Step], field: str) -> bool:
    return len({getattr(step.before, field) for step in steps.values()}) > 1


def _differences_before(steps: dict[int, Step]) -> list[str]:
    """Say which of the step's ingredients differed between the ranks, and which did not."""
    found: dict[bool, list[str]] = {True: [], False: []}
    for field, name in _BEFORE_A_STEP.items():
        if any(getattr(step.before, field) is not None for step in steps.values()):
            found[_differs(steps, field)].append(name)
    found[_have_other_settings(steps)].append("the optimizer's settings, such as the learning rate")
    return [
        f"When that step began, the ranks {verb} {words.listing(names)}."
        for verb, names in (("differed in", found[True]), ("agreed in", found[False]))
        if names
    ]


def _have_other_settings(steps: dict[int, Step]) -> bool:
    return len({step.settings for step in steps.values()}) > 1


def _one_sided_lines(trace: Trace, steps: dict[int, Step]) -> list[str]:
    rank, step = min(steps.items(), key=lambda pair: pair[0])
    stream = Stream("collectives", step.group)
    position = bisect.bisect_left(trace.sequence(stream, rank), step.calls)
    points = search.branches_that_differed(trace, stream, position)
    return observations.one_sided_lines(trace, observations.by_relevance(trace, points, ()))


def _skipped_steps(
    trace: Trace, steps: dict[int, Step], last_equal: dict[int, Step]
) -> tuple[str, str] | None:
    """The `why` and `fix` if some rank has missed a step since the weights were last equal."""
    taken = {r: steps_between(trace, r, last_equal.get(r), step) for r, step in steps.items()}
    missed = {(a, b): (taken[a] - taken[b]).total() for a, b in itertools.permutations(taken, 2)}
    took, skipped = max(missed, key=missed.__getitem__)
    if not missed[took, skipped] or not _differs(steps, "weights"):
        return None
    return (
        f"Since the weights were last equal, rank {skipped} has skipped "
        f"{words.plural(missed[took, skipped], 'optimizer step')} that rank {took} took.",
        "take or skip each step on all ranks together. If a rank's own loss decides that, "
        "all_reduce the loss first.",
    )


def _reason(
    trace: Trace,
    steps: dict[int, Step],
    within: dict[int, Iteration],
    names: list[str],
    follows_a_check: bool,
) -> tuple[str, str]:
    """Return the finding's `why` and `fix`, from what the trace shows of the step that diverged.

    `follows_a_check` means that the weights were equal after the step before, or when the model
    was wrapped.
    """
    if added_later := [name for name in names if any(name in s.strangers for s in steps.values())]:
        return (
            f"`{added_later[0]}` was put into the model after it was wrapped, so DDP does not "
            "average its gradient.",
            "add or replace parameters before you wrap the model in DDP. After that, change "
            "their values only in place, with `load_state_dict` or `copy_`.",
        )
    thawed = [name for name in names if all(name in s.thawed for s in steps.values())]
    if thawed and _differs(steps, "gradients"):
        return (
            f"`{thawed[0]}` was frozen when the model was wrapped. DDP averages only the gradients "
            "of parameters that required one at that time.",
            "wrap the model in DDP again after you unfreeze parameters. Or leave them unfrozen, "
            "and hold them with a learning rate of 0.",
        )
    first = steps[min(steps)]
    # On live ranks, the trace covers one cell. The model may have been trained before that.
    if first.number > first.steps == 1 and _differs(steps, "weights"):
        return "The weights already differed before this cell's first step.", ""
    if _differs(steps, "weights") and follows_a_check:
        return (
            "The weights already differed when that step began, so something other than the "
            "optimizer changed them. DDP copies rank 0's weights only once, in its constructor.",
            "make that change to the weights on every rank, with the same values. Or make it "
            "before you wrap the model in DDP.",
        )
    for rank, step in steps.items():
        if step.steps == 1 and step.forwards and not trace.ranks[rank].all(Model):
            continue  # The forward pass ran in an earlier cell, and perhaps the backward pass too.
        calls = (trace.call(rank, i) for i in range(within[rank].calls_before, step.calls))
        if not any(call.is_in_backward and call.group == step.group for call in calls):
            return _why_not_averaged(step, knows_its_forwards=within[rank].is_first)
    if not all(step.before.is_synced for step in steps.values()):
        return (
            "The last forward pass of that step ran under no_sync(). So each rank added its own "
            "gradient to the average, and that part was never averaged.",
            "run the last forward and backward pass of each step outside `no_sync()`.",
        )
    if _have_other_settings(steps):
        return (
            "The optimizers' settings, such as the learning rate, differ between ranks.",
            "give every rank the same settings, and step any scheduler on every rank. If the "
            "scheduler takes a metric, all_reduce the metric first.",
        )
    if _differs(steps, "weights"):
        return (
            "They already differed when that step began, and the step before was not checked.",
            "",
        )
    if _differs(steps, "loss_scale"):
        return (
            "Each rank divides the averaged gradients by its GradScaler's scale, and those differ.",
            "create the scaler in the same way on every rank, and load its state on every rank.",
        )
    if _differs(steps, "gradients"):
        return (
            "backward() did communicate, but the ranks had different gradients by the time of "
            "optimizer.step(). DDP averages them only during backward().",
            "",
        )
    if _differs(steps, "optimizer_state"):
        return (
            "An optimizer's state, such as its momentum, takes part in each update. DDP never "
            "copies that state between the ranks.",
            "give every rank the same optimizer state. After a resume, load it on every rank.",
        )
    return "", ""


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
    why = "No gradient was averaged in that step, because backward() made no all_reduce."
    if name := step.before.unused:
        return (
            f"{why} `{name}` got no gradient, and DDP waits for all gradients before it averages.",
            "make the loss depend on all parameters, or pass `find_unused_parameters=True` to DDP.",
        )
    if step.before.gradients is None:  # The recording is older than that check.
        return why, ""
    return f"{why} Every parameter did get a gradient, but DDP's hooks did not act on it.", ""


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
        # An adversarial perturbation, or a copy of the model for an inner loop, is each rank's own.
        if any(fact.was_reset for check in checks for fact in check.values()):
            continue
        if _is_one_of_a_series(checks, optimizers.values()):
            continue
        if any(len({fact.settings for fact in check.values()}) > 1 for check in checks):
            continue
        if _is_data_sharded(trace, checks) and not _may_exchange(trace, checks):
            yield apart[0][0].time, _finding_without_ddp(trace, kind, checks[0][0], apart[0])


def _is_one_of_a_series(checks: _Checks, every: Iterable[dict[int, dict[int, Unwrapped]]]) -> bool:
    """Whether the same line steps another optimizer, wholly before or after this one."""
    first, last = checks[0][0], checks[-1][0]
    for by_number in every:
        facts = [check[0] for check in by_number.values() if 0 in check]
        is_apart = facts and (facts[0].steps >= last.steps or facts[-1].steps <= first.steps)
        if is_apart and facts[0].stack == first.stack:
            return True
    return False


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
    # Libraries also send bytes for their own purposes, such as a random generator's state.
    may_be_pickle = call.dtype == "uint8" and (call.origin == "user" or "object" in call.via)
    if call.is_in_backward or (may_be_pickle and call.numel >= 2 * sum(sizes)):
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
    if trace.ranks[0].all(Model) and "forward" not in trace.ranks[0].busy:
        fix = "train through the DDP wrapper. This job made one, but never called it."
    elif trace.ranks[0].all(Model):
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
