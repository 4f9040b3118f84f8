"""The same reductions or gathers, in a different order on different ranks."""

import math

from ddplab._diagnose.control_flow import Fork, call_site, has
from ddplab._diagnose.evidence import Dated, Evidence
from ddplab._diagnose.mismatch import family, unlike_meetings
from ddplab._diagnose.sites import Sites
from ddplab._trace import words
from ddplab._trace.events import Call, Names
from ddplab._trace.findings import Finding
from ddplab._trace.trace import Stream, Trace

NAME, LESSON, IS_SILENT = "different-order", "11", True

_WHY = "Calls pair up by their order, whatever they are for, so unrelated values were mixed."
_LONGEST_ROUND = 256

Seen = dict[int, tuple[int, dict[str, str]]]  # by position: the call's number, and its strings


def find(evidence: Evidence) -> Dated:
    # Calls that are out of step also meet in the wrong order, but another finding reports those.
    if evidence.out_of_step_since == math.inf and not evidence.trace.misses_calls:
        yield from _swapped_names(evidence.trace)
        yield from _swapped_lines(evidence.trace)


def _swapped_names(trace: Trace) -> Dated:
    """One line, in a loop over names. Each rank is compared with the first of its group."""
    by_line: dict[tuple[Stream, object], dict[int, Seen]] = {}
    for rank, state in enumerate(trace.ranks):
        for names in state.all(Names):
            call, where = trace.call(rank, names.call), trace.locate(rank, names.call)
            if where:
                seen = by_line.setdefault((where[0], call_site(call)), {}).setdefault(rank, {})
                # A function such as all_gather_object makes several calls for one name.
                if not (call.continues and seen and seen[next(reversed(seen))][1] == names.values):
                    seen[where[1]] = names.call, names.values
    for ranks in by_line.values():
        (first, ours), *others = ranks.items()
        for rank, theirs in others:
            if swap := _first_swap(ours, theirs):
                position, variable = swap
                calls = {first: ours[position][0], rank: theirs[position][0]}
                call = trace.call(first, calls[first])
                a, b = (seen[position][1][variable] for seen in (ours, theirs))
                message = (
                    f"{call.name}{words.at_line(call.stack)} paired {a!r} on rank {first} with "
                    f"{b!r} on rank {rank}: `{variable.partition(':')[2]}` takes the same names "
                    "in a different order."
                )
                fix = "use one order on every rank, such as `sorted(names)`. Never loop over a set."
                sites = Sites(trace).calls(calls).rows()
                time = trace.ranks[first].began[calls[first]]
                yield time, Finding(NAME, message, fix, sites, _WHY)
                break


def _first_swap(ours: Seen, theirs: Seen) -> tuple[int, str] | None:
    met = [(p, ours[p][1], theirs[p][1]) for p in ours if p in theirs]
    for variable in dict.fromkeys(v for _, a, b in met if a != b for v in a):
        pairs = [
            (p, a[variable], b[variable]) for p, a, b in met if variable in a and variable in b
        ]
        if (position := _reordered([pair for pair in pairs if pair[1] != pair[2]])) is not None:
            return position, variable
    return None


def _reordered(unequal: list[tuple[int, str, str]]) -> int | None:
    """The first position, if the mismatches fall into rounds of the same distinct names.

    A round is complete when both ranks have used the same set of names. Strings that merely
    differ, such as the name of each rank's own sample, never complete one.
    """
    a: set[str] = set()
    b: set[str] = set()
    rounds, last = 0, 0
    for position, ours, theirs in unequal:
        if position - last > _LONGEST_ROUND:  # Recording paused in the middle of a round.
            if rounds:
                break
            a, b = set(), set()
        if ours in a or theirs in b:
            return None
        a, b, last = a | {ours}, b | {theirs}, position
        if a == b:
            a, b, rounds = set(), set(), rounds + 1
    # An incomplete last round may only have been cut off. But a single complete round before it
    # could be chance, so two are needed in that case.
    rounds_needed = 2 if a else 1
    return unequal[0][0] if rounds >= rounds_needed else None


def _swapped_lines(trace: Trace) -> Dated:
    """Several lines, which a list of callbacks, say, runs in another order on some ranks."""
    for stream in trace.streams:
        if stream.kind != "collectives":
            continue
        meets: dict[tuple[int, int], dict[object, tuple[object, int]]] = {}  # by pair of ranks
        for position, met in unlike_meetings(trace, stream):
            (first, ours), *others = ((rank, trace.calls[i]) for rank, i in met.items())
            for rank, theirs in others:
                if _are_unrelated(ours, theirs):
                    lines = meets.setdefault((first, rank), {})
                    lines.setdefault(call_site(ours), (call_site(theirs), position))
        for pair, lines in meets.items():
            if set(lines) == {line for line, _ in lines.values()}:
                meeting = trace.meeting(stream, min(position for _, position in lines.values()))
                calls = {rank: meeting[rank] for rank in pair}
                message = (
                    f"{words.ranks(pair)} make the same calls in a different order, so one "
                    f"{trace.call(pair[0], calls[pair[0]]).name} met another."
                )
                fix = "make these calls in one order on every rank."
                sites = Sites(trace).calls(calls).rows()
                time = trace.ranks[pair[0]].began[calls[pair[0]]]
                yield time, Finding(NAME, message, fix, sites, _WHY)
                break


def _are_unrelated(a: Call, b: Call) -> bool:
    if a.stack == b.stack or family(a) != family(b) or a.is_in_backward or a.is_ddps:
        return False
    if family(a) not in ("all_reduce", "all_gather", "reduce_scatter"):
        return False
    fork = Fork.between(a, b)
    return not (fork.is_in_one_function and has("branch", fork.mine) and has("branch", fork.theirs))
