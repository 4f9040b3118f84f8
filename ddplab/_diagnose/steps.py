"""What the ranks' plain facts add up to: steps that belong together, and loops over a sampler."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from ddplab._trace.events import Pass, PassEnd, Step
from ddplab._trace.trace import Stream, Trace

Aligned = list[dict[int, Step]]  # for each step that several ranks wrote down, theirs


def aligned_steps(trace: Trace) -> list[Aligned]:
    """Steps are lined up by the collective before them. Under Join, their numbers differ."""
    models: dict[object, dict[tuple[int, int], dict[int, Step]]] = {}
    for rank, state in enumerate(trace.ranks):
        for step in state.all(Step):
            sequence = trace.sequence(Stream("collectives", step.group), rank)
            when = bisect.bisect_left(sequence, step.calls), step.place
            models.setdefault((step.group, step.model), {}).setdefault(when, {})[rank] = step
    return [[m[when] for when in sorted(m) if len(m[when]) > 1] for m in models.values()]


class Loop(NamedTuple):
    """A pass that went through to its end."""

    start: Pass
    end: PassEnd
    next_start: int  # the rank's calls by the next pass
    trained: bool


def sampler_loops(trace: Trace, rank: int) -> Iterator[Loop]:
    state = trace.ranks[rank]
    passes = state.all(Pass)
    for end in state.all(PassEnd):
        start, following = passes[end.number], passes[end.number + 1 : end.number + 2]
        next_start = max(following[0].calls if following else len(state.ids), end.calls)
        last = next_start if start.is_prefetched and not end.without_grad else end.calls
        has_gradients = any(trace.call(rank, i).is_in_backward for i in range(start.calls, last))
        yield Loop(start, end, next_start, has_gradients or end.steps > start.steps)
