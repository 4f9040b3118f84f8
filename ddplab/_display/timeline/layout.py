"""Decides what a timeline shows. drawing.py draws that, and report/text.py prints it.

A timeline has a lane (a row) for each rank. It has a column for each set of matched calls, such as
the ranks' third all_reduce:

                all_reduce  498 more   all_reduce
    rank 0  ────────●───────── ⋯ ──────────●──────▒▒▒ waiting in all_reduce
    rank 1  ────────●───────── ⋯ ──────────●──────▒▒▒ waiting in barrier

A run can make millions of calls, and have hundreds of ranks. So `columns` keeps only a few calls
and puts a `Fold` in place of the rest, and `lanes` lets ranks that did the same share a lane.

A call is identified by its rank, and by its index among all the calls of that rank.
"""

import contextlib
import itertools
import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ddplab._diagnose.mismatch import difference, same_operation
from ddplab._diagnose.rank_state import RankState, open_waits, rank_state
from ddplab._diagnose.steps import step_at
from ddplab._display.report.contents import plain, short_names
from ddplab._trace import words
from ddplab._trace.events import Injected
from ddplab._trace.report import Report
from ddplab._trace.trace import Stream, Trace

_REPEATS_SHOWN = 2  # A call in a loop is shown the first two times, and then folded away.
_SET_UP = "DDP set-up"
MOST_UNMERGED = 4  # With up to this many ranks, every rank has a lane to itself.
SHORT_WAIT = 0.02  # seconds. A shorter wait is not drawn.
LONG_WAIT = 0.25  # seconds. A shorter wait may be scheduling noise, so we do not point it out.


@dataclass
class MatchedCalls:
    """A column: the calls of several ranks that the backend pairs with each other."""

    time: float  # when the last rank arrived
    calls: dict[int, int]  # for each rank, the index of its call
    label: str
    place: str  # "line 7"
    is_valid: bool  # All ranks that should call did so, with the same operation and arguments.
    sender: int | None = None  # set only for a send and its recv

    def has(self, calls: Collection[tuple[int, int]]) -> bool:
        return any(pair in calls for pair in self.calls.items())


@dataclass
class Fold:
    """A column that stands for calls which are left out."""

    count: int  # the largest number of calls that it hides on any one rank
    ranks: list[int]  # the ranks whose calls it hides


def rank_endings(trace: Trace) -> list[RankState]:
    """What each rank was doing when the run ended."""
    return [rank_state(trace, rank) for rank in range(len(trace.ranks))]


def columns(
    trace: Trace, most: int, wanted: Collection[tuple[int, int]] = ()
) -> list[MatchedCalls | Fold]:
    """About `most` columns: the first calls from each line of source, and the last calls.

    The `wanted` calls, each given as (rank, index), are shown too. All the calls that DDP's
    constructor makes share one column.
    """
    merged: list[MatchedCalls] = []
    every = _candidates(trace, most, wanted)
    for number, matched in enumerate(every):
        rank, index = min(matched.calls.items())
        is_routine = matched.is_valid and trace.call(rank, index).origin == "ddp-forward"
        if is_routine and number < len(every) - 2 and not matched.has(wanted):
            continue
        if not (merged and matched.is_valid and index in calls_covered(trace, merged[-1], rank)):
            merged.append(matched)
    return _with_folds(trace, _pruned(merged, most, wanted))


def matched_calls(trace: Trace, most: int) -> list[MatchedCalls]:
    """Like `columns`, but without folds, and without merging or skipping DDP's own calls."""
    return _pruned(_candidates(trace, most, ()), most, ())


def calls_covered(trace: Trace, matched: MatchedCalls, rank: int) -> range:
    """The indices of this rank's calls in a column. Only DDP's set-up covers more than one."""
    if rank not in matched.calls:
        return range(0)
    start = matched.calls[rank]
    end, first = start + 1, trace.call(rank, start)
    while matched.label == _SET_UP and end < len(trace.ranks[rank].ids):
        call = trace.call(rank, end)
        if (call.origin, call.stack) != (first.origin, first.stack):
            break
        end += 1
    return range(start, end)


def _candidates(trace: Trace, most: int, wanted: Collection[tuple[int, int]]) -> list[MatchedCalls]:
    calls = [
        (r, index) for r in range(len(trace.ranks)) for index in _notable_calls(trace, r, most)
    ]
    calls += [(r, index) for r, index in wanted if 0 <= index < len(trace.ranks[r].ids)]
    places = dict.fromkeys(filter(None, (trace.locate(*call) for call in calls)))
    return sorted(filter(None, (_matched_at(trace, *p) for p in places)), key=lambda m: m.time)


def _pruned(
    every: list[MatchedCalls], most: int, wanted: Collection[tuple[int, int]]
) -> list[MatchedCalls]:
    """Keep the first and last columns. In between, keep wanted calls and the first mismatch."""
    if len(every) <= most:
        return every
    middle = every[most // 2 : -most // 2]
    faulty = next((matched for matched in middle if not matched.is_valid), None)
    kept = [matched for matched in middle if matched is faulty or matched.has(wanted)]
    return every[: most // 2] + kept + every[-most // 2 :]


def _notable_calls(trace: Trace, rank: int, most: int) -> set[int]:
    """The indices of a rank's first calls from each line of source, and of its last two."""
    ids = trace.ranks[rank].ids
    if len(ids) <= most:
        return set(range(len(ids)))
    if rank >= 64:  # In a large job most ranks do the same, so look only at their last call.
        return {len(ids) - 1}
    by_line: dict[object, list[int]] = {}
    # Distinct calls get their ids in order of first appearance.
    for call_id in sorted(set(ids))[:200]:
        call = trace.calls[call_id]
        found = by_line.setdefault((call.stack, call.name), [])
        found.append(ids.index(call_id))
        # Look for a second occurrence too, except in backward(), where the step's number shows that
        # the call repeats.
        if not call.is_in_backward:
            with contextlib.suppress(ValueError):
                found.append(ids.index(call_id, found[-1] + 1))
    first = {index for found in by_line.values() for index in sorted(found)[:_REPEATS_SHOWN]}
    return first | {len(ids) - 2, len(ids) - 1}


def _matched_at(trace: Trace, stream: Stream, position: int) -> MatchedCalls | None:
    indices = trace.matched_calls(stream, position)
    states = {rank: trace.ranks[rank] for rank in indices}
    members = trace.members(stream)
    calls = {members.index(rank): trace.call(rank, index) for rank, index in indices.items()}
    every = list(calls.values())
    do_agree = same_operation(every) and not difference(calls)
    is_valid = len(calls) == len(set(members)) and do_agree
    # A call in which a rank still waits is drawn at the end of its lane, and not as a column.
    ended = {
        rank: index
        for rank, index in indices.items()
        if not any(index in waiting.calls for waiting in open_waits(states[rank], final=True))
    }
    if ended != indices:
        if do_agree or not ended:
            return None
        indices, every = ended, [trace.call(*pair) for pair in ended.items()]
    lines = sorted({call.stack[0].line for call in every if call.stack})
    names = dict.fromkeys(call.name.partition(" in ")[0] for call in every)
    label = "send" if stream.kind == "messages" else " / ".join(list(names)[:2])
    is_set_up = is_valid and all(call.origin == "ddp-constructor" for call in every)
    return MatchedCalls(
        time=max(states[rank].began[index] for rank, index in indices.items()),
        calls=indices,
        label=_SET_UP if is_set_up else label,
        place=f"line {', '.join(map(str, lines[:2]))}" if lines else "",
        is_valid=is_valid,
        sender=stream.source if stream.kind == "messages" else None,
    )


def _with_folds(trace: Trace, matches: list[MatchedCalls]) -> list[MatchedCalls | Fold]:
    """Put a fold between two columns wherever some rank made calls that are not shown."""
    shown = [{i for w in open_waits(state, final=True) for i in w.calls} for state in trace.ranks]
    for matched in matches:
        for rank in matched.calls:
            shown[rank].update(calls_covered(trace, matched, rank))

    result: list[MatchedCalls | Fold] = []
    times = [-math.inf, *(matched.time for matched in matches), math.inf]
    for number, (start, end) in enumerate(itertools.pairwise(times)):
        hidden = {}
        for rank, state in enumerate(trace.ranks):
            gap = range(bisect_right(state.began, start), bisect_right(state.began, end))
            count = len(gap) - sum(index in gap for index in shown[rank])
            if count > 2 or any(i not in shown[rank] and trace.locate(rank, i) for i in gap):
                hidden[rank] = count
        if hidden:
            result.append(Fold(max(hidden.values()), list(hidden)))
        result += matches[number : number + 1]
    return result


class Lane(NamedTuple):
    """A row of the timeline, for one rank or for several ranks that did the same."""

    ranks: list[int]
    ending: RankState
    what: str  # "waiting in barrier"
    where: str  # "line 7, after step 200"
    stands_out: bool  # These ranks are highlighted as the likely cause of the problem.


def lanes(report: Report, matches: Sequence[MatchedCalls]) -> list[Lane]:
    """The timeline's rows.

    Ranks share a row if they did the same, in these columns and at the end.
    """
    trace, unusual = report.trace, _ranks_that_stand_out(report)
    endings = rank_endings(trace)

    def history(rank: int) -> object:
        state, ending = trace.ranks[rank], endings[rank]
        if len(endings) <= MOST_UNMERGED:
            return rank
        calls = tuple(
            (state.ids[m.calls[rank]], seconds_waited(trace, m, rank) > LONG_WAIT)
            if rank in m.calls
            else ()
            for m in matches
        )
        return rank in unusual, ending.what, ending.stack, len(state.ids), len(state.did), calls

    return [
        Lane(
            ranks,
            endings[ranks[0]],
            *_ending_labels(trace, ranks[0], endings[ranks[0]]),
            ranks[0] in unusual,
        )
        for ranks in words.group_by(range(len(endings)), history).values()
    ]


def _ranks_that_stand_out(report: Report) -> set[int]:
    """The ranks that the first finding blames, or the minority that differs from the rest."""
    if not report.findings or not report.findings[0].sites:
        return set()
    finding, everyone = report.findings[0], set(range(len(report.trace.ranks)))
    if finding.cycle:
        unusual = set(finding.cycle)
    elif finding.kind == "rank-failed":
        unusual = set(finding.sites[0].ranks)
    elif finding.kind == "stalled":
        endings = enumerate(rank_endings(report.trace))
        unusual = {rank for rank, ending in endings if ending.kind in ("running", "absent")}
    elif finding.parted:
        unusual = min(set(finding.parted.ranks), everyone - set(finding.parted.ranks), key=len)
    else:
        rows = [set(site.ranks) for site in finding.sites]
        alike = words.group_by(
            everyone, lambda r: next((n for n, s in enumerate(rows) if r in s), -1)
        )
        many = max(alike.values(), key=len)
        unusual = everyone - set(many) if 2 * len(many) > len(everyone) else set()
    return set() if unusual == everyone else unusual


def seconds_waited(trace: Trace, matched: MatchedCalls, rank: int) -> float:
    """How long a rank was blocked in its call before the last rank made the matching call."""
    state, index = trace.ranks[rank], matched.calls[rank]
    since, until = (state.began[index] + t[index] for t in (state.waited, state.ended))
    return 0.0 if math.isnan(since + until) else max(min(until, matched.time) - since, 0.0)


def longest_wait(trace: Trace) -> list[tuple[int, int]]:
    """The (rank, index) of the call that was blocked longest, in a list for `wanted`.

    The list is empty if no wait was long. Waits in init_process_group do not count.
    """
    starts = [n for n, call in enumerate(trace.calls) if call.op == "init_process_group"]
    longest, found = LONG_WAIT, []
    for rank, state in enumerate(trace.ranks):
        seconds = np.nan_to_num(np.subtract(state.ended, state.waited))
        seconds[np.isin(state.ids, starts)] = 0
        if seconds.max(initial=0) > longest:
            longest, found = seconds.max(), [(rank, int(seconds.argmax()))]
    return found


def progress_text(trace: Trace, rank: int, index: int) -> str:
    """How far a rank had come at a call: "step 5" or "after step 5".

    In a program that does not train, a repeated call is counted instead: "5th time".
    """
    steps, is_in_next = step_at(trace, rank, index)
    if is_in_next and (steps or step_at(trace, rank, len(trace.ranks[rank].ids))[0]):
        return f"step {steps + 1:,}"
    if steps:
        return f"after step {steps:,}"
    ids = trace.ranks[rank].ids
    if index >= len(ids) or (call := trace.call(rank, index)).origin != "user":
        return ""
    same = {n for n, c in enumerate(trace.calls) if (c.stack, c.name) == (call.stack, call.name)}
    count = sum(i in same for i in ids[: index + 1])
    is_repeated = count > 1 or any(i in same for i in ids[index + 1 :])
    return f"{_ordinal(count)} time" if is_repeated and call.stack else ""


def _ordinal(number: int) -> str:
    ending = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10)
    return f"{number:,}{ending or 'th'}"


def _ending_labels(trace: Trace, rank: int, ending: RankState) -> tuple[str, str]:
    """The `what` and `where` that are written at the end of a rank's lane."""
    state = trace.ranks[rank]
    is_killed = any(fault.seconds is None for fault in state.all(Injected))
    where = [
        f"line {ending.stack[0].line}" if ending.stack else "",
        progress_text(trace, rank, len(state.ids) if ending.call is None else ending.call),
        "injected" if is_killed else "",
    ]
    if ending.kind == "finished" and where[1].startswith("step"):
        where[1] = ""  # The rank finished, so its last backward pass did not begin a new step.
    return short_names(plain(ending.what)), ", ".join(filter(None, where))


def title(report: Report, every: Sequence[Lane], matches: Sequence[MatchedCalls]) -> str:
    """One sentence that says what the timeline shows. The diagnosis is left to the report."""
    trace = report.trace
    if report.status != "ok":
        return _how_it_ended(every)
    finished = "The rank finished" if len(trace.ranks) == 1 else "All ranks finished"
    if report.findings:
        onset = report.findings[0].onset
        if onset and onset.step:
            return f"{finished}, and the problem was first seen in step {onset.step:,}"
        return (
            f"{finished}, and the problem "
            f"{'was first seen at the mark' if onset else 'raised no error'}"
        )
    waits = [(seconds_waited(trace, m, rank), n) for n, m in enumerate(matches) for rank in m.calls]
    longest, number = max(waits, default=(0.0, 0))
    if longest <= LONG_WAIT:
        return finished
    matched = matches[number]
    last = max(matched.calls, key=lambda rank: trace.ranks[rank].began[matched.calls[rank]])
    return f"{finished}, after waiting in {plain(matched.label)} until rank {last} came"


def _how_it_ended(every: Sequence[Lane]) -> str:
    alike: dict[str, list[int]] = {}
    by_name = len({lane.what for lane in every}) > 1
    for lane in sorted(every, key=lambda lane: not lane.stands_out):
        name = lane.what if by_name else plain(str(lane.ending))
        alike.setdefault(name, []).extend(lane.ranks)
    if len(alike) > 3:
        return f"The ranks end in {len(alike)} different ways"
    said = ", and ".join(_clause(ranks, what) for what, ranks in alike.items())
    return said[0].upper() + said[1:]


def _clause(ranks: list[int], what: str) -> str:
    who = words.ranks(ranks)
    if what.startswith(("waiting", "still")):
        return f"{words.ranks_do(ranks, 'are')} {what}"
    if what.startswith("its recording ends"):
        return f"the recording of {who} ends"
    if what == "no file":
        return f"{who} left no file"
    return f"{who} {what if len(ranks) == 1 else what.replace('was killed', 'were killed')}"
