"""Works out training steps and epochs from the events that the ranks recorded.

A rank records only simple facts, such as "backward() ran" or "optimizer 1 stepped". A GAN with two
optimizers may call `step()` twice after one backward pass, and that is still one iteration of
training. The functions here group those facts, so that a report can say "at step 7".
"""

import bisect
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ddplab._trace.events import Pass, PassEnd, Step
from ddplab._trace.trace import ACTIVITIES, Rank, Stream, Trace

_STEP = ACTIVITIES.index("step")


class Iteration(NamedTuple):
    """One training step: the forward and backward passes, and then one or more optimizer steps."""

    number: int  # counts from 1
    calls_before: int  # how many calls the rank had made when the previous iteration ended
    is_first: bool  # This optimizer is the first one to step in the iteration.


def iterations(state: Rank) -> list[Iteration]:
    """For each `optimizer.step()` of a rank, return the iteration that it belongs to.

    A step starts a new iteration if data loading, a forward pass or a backward pass came before it,
    or if the same optimizer has already stepped in the current iteration.
    """
    found: list[Iteration] = []
    stepped: set[int] = set()  # the optimizers that have stepped in the current iteration
    number = calls_before = calls_at_last_step = 0
    for did, calls in zip(state.did, state.did_after, strict=True):
        if did < _STEP:
            stepped.clear()
            continue
        if did in stepped:
            stepped.clear()
        if not stepped:
            number, calls_before = number + 1, calls_at_last_step
        found.append(Iteration(number, calls_before, is_first=not stepped))
        stepped.add(did)
        calls_at_last_step = calls
    return found


def iteration_of(step: Step, every: list[Iteration]) -> Iteration:
    if 0 < step.steps <= len(every):
        return every[step.steps - 1]
    # Files of format 1 have no `Step.steps`, so fall back on the step's own number.
    return Iteration(step.number, step.calls if step.place else 0, True)


def step_at(trace: Trace, rank: int, calls: int) -> tuple[int, bool]:
    """Return how many training steps came before a call, and whether the next step had begun.

    `calls` is the index of the call. A step counts as begun only from its backward pass on, because
    a forward pass could also belong to an evaluation.
    """
    state = trace.ranks[rank]
    done = state.did[: bisect.bisect_right(state.did_after, calls)]
    count = sum(did >= _STEP for did in done)
    finished = iterations(state)[count - 1].number if count else 0
    is_in_backward = calls < len(state.ids) and trace.call(rank, calls).is_in_backward
    return finished, is_in_backward or (bool(done) and done[-1] == ACTIVITIES.index("backward"))


# One model's checksummed steps, in order. Each entry maps a rank to its record of that step.
AlignedSteps = list[dict[int, Step]]


def aligned_steps(trace: Trace) -> list[AlignedSteps]:
    """For each DDP model, pair up the optimizer steps that the ranks took together.

    Steps are paired by the last collective before them, and not by their number. Under DDP's
    `join()`, a rank with fewer batches takes fewer steps, so the numbers drift apart.
    """
    if trace.misses_calls:
        return []
    models: dict[object, dict[tuple[int, int], dict[int, Step]]] = {}
    for rank, state in enumerate(trace.ranks):
        for step in state.all(Step):
            sequence = trace.sequence(Stream("collectives", step.group), rank)
            when = bisect.bisect_left(sequence, step.calls), step.place
            models.setdefault((step.group, step.model), {}).setdefault(when, {})[rank] = step
    return [[m[when] for when in sorted(m) if len(m[when]) > 1] for m in models.values()]


def steps_between(trace: Trace, rank: int, after: Step | None, last: Step) -> Counter[int]:
    """When `last`'s optimizer stepped, after the step `after` and up to `last` itself.

    The clock is the number of gradient all_reduces since `after`, which is the same on all ranks.
    """
    state = trace.ranks[rank]
    every = [pair for pair in zip(state.did, state.did_after, strict=True) if pair[0] >= _STEP]
    taken = every[after.steps if after else 0 : last.steps]
    calls = ((i, trace.call(rank, i)) for i in range(after.calls if after else 0, last.calls))
    averaged = [i for i, call in calls if call.is_in_backward and call.group == last.group]
    return Counter(bisect.bisect_left(averaged, at) for did, at in taken if did == taken[-1][0])


class SamplerLoop(NamedTuple):
    """One complete pass over a DistributedSampler, which is usually one epoch."""

    start: Pass
    end: PassEnd
    # How many calls the rank had made when its next pass over a sampler began, or in total if this
    # pass was the last.
    calls_before_next_pass: int
    trained: bool  # A backward pass or an optimizer step ran in the loop.


def sampler_loops(trace: Trace, rank: int) -> Iterator[SamplerLoop]:
    state = trace.ranks[rank]
    passes = state.all(Pass)
    for end in state.all(PassEnd):
        start, following = passes[end.number], passes[end.number + 1 : end.number + 2]
        calls_before_next_pass = max(following[0].calls if following else len(state.ids), end.calls)
        # DataLoader workers exhaust the sampler before the last batches are used. The loop's last
        # calls can therefore come after the sampler's end.
        last = calls_before_next_pass if start.is_prefetched and not end.without_grad else end.calls
        has_gradients = any(trace.call(rank, i).is_in_backward for i in range(start.calls, last))
        has_trained = has_gradients or end.steps > start.steps or end.backwards > 0
        yield SamplerLoop(start, end, calls_before_next_pass, has_trained)
