"""Which calls a timeline shows, and in what order. Repeats are folded away.

What a timeline says of the ranks: which did the same, which stand out, and how far they got.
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

_REPEATS_SHOWN = 2
SET_UP = "DDP set-up"


@dataclass
class Meeting:
    """Calls that paired up."""

    time: float  # when the last rank arrived
    calls: dict[int, int]
    label: str
    place: str
    is_sound: bool
    sender: int | None = None

    def has(self, calls: Collection[tuple[int, int]]) -> bool:
        return any(pair in calls for pair in self.calls.items())


@dataclass
class Fold:
    count: int  # the most calls that it hides in one lane
    ranks: list[int]  # those that made any


def rank_endings(trace: Trace) -> list[RankState]:
    return [rank_state(trace, rank) for rank in range(len(trace.ranks))]


def columns(
    trace: Trace, most: int, wanted: Collection[tuple[int, int]] = ()
) -> list[Meeting | Fold]:
    """At most about `most` meetings: the first rounds of each line, and the last calls.

    `wanted` calls, each a rank and a number, are among them. DDP's set-up counts as one.
    """
    merged: list[Meeting] = []
    every = _candidates(trace, most, wanted)
    for number, meeting in enumerate(every):
        rank, index = min(meeting.calls.items())
        is_routine = meeting.is_sound and trace.call(rank, index).origin == "ddp-forward"
        if is_routine and number < len(every) - 2 and not meeting.has(wanted):
            continue
        if not (merged and meeting.is_sound and index in covered(trace, merged[-1], rank)):
            merged.append(meeting)
    return _with_folds(trace, _pruned(merged, most, wanted))


def meetings(trace: Trace, most: int) -> list[Meeting]:
    """As in `columns`, but with each call of DDP's set-up by itself."""
    return _pruned(_candidates(trace, most, ()), most, ())


def covered(trace: Trace, meeting: Meeting, rank: int) -> range:
    """The calls of a rank that a column stands for."""
    if rank not in meeting.calls:
        return range(0)
    start = meeting.calls[rank]
    end, first = start + 1, trace.call(rank, start)
    while meeting.label == SET_UP and end < len(trace.ranks[rank].ids):
        call = trace.call(rank, end)
        if (call.origin, call.stack) != (first.origin, first.stack):
            break
        end += 1
    return range(start, end)


def _candidates(trace: Trace, most: int, wanted: Collection[tuple[int, int]]) -> list[Meeting]:
    calls = [(r, index) for r in range(len(trace.ranks)) for index in _notable(trace, r, most)]
    calls += [(r, index) for r, index in wanted if 0 <= index < len(trace.ranks[r].ids)]
    places = dict.fromkeys(filter(None, (trace.locate(*call) for call in calls)))
    return sorted(filter(None, (_meeting(trace, *p) for p in places)), key=lambda m: m.time)


def _pruned(every: list[Meeting], most: int, wanted: Collection[tuple[int, int]]) -> list[Meeting]:
    """The first and last meetings. Between them, only wanted ones and the first faulty one."""
    if len(every) <= most:
        return every
    middle = every[most // 2 : -most // 2]
    faulty = next((meeting for meeting in middle if not meeting.is_sound), None)
    kept = [meeting for meeting in middle if meeting is faulty or meeting.has(wanted)]
    return every[: most // 2] + kept + every[-most // 2 :]


def _notable(trace: Trace, rank: int, most: int) -> set[int]:
    ids = trace.ranks[rank].ids
    if len(ids) <= most:
        return set(range(len(ids)))
    if rank >= 64:  # Further ranks mostly repeat the first ones, so only their last call counts.
        return {len(ids) - 1}
    by_line: dict[object, list[int]] = {}
    for call_id in sorted(set(ids))[:200]:  # Ids are given out in order of appearance.
        call = trace.calls[call_id]
        found = by_line.setdefault((call.stack, call.name), [])
        found.append(ids.index(call_id))
        if not call.is_in_backward:  # One call in backward() will do, since steps are numbered.
            with contextlib.suppress(ValueError):
                found.append(ids.index(call_id, found[-1] + 1))
    first = {index for found in by_line.values() for index in sorted(found)[:_REPEATS_SHOWN]}
    return first | {len(ids) - 2, len(ids) - 1}


def _meeting(trace: Trace, stream: Stream, position: int) -> Meeting | None:
    indices = trace.meeting(stream, position)
    states = {rank: trace.ranks[rank] for rank in indices}
    members = trace.members(stream)
    calls = {members.index(rank): trace.call(rank, index) for rank, index in indices.items()}
    every = list(calls.values())
    do_agree = same_operation(every) and not difference(calls)
    is_sound = len(calls) == len(set(members)) and do_agree
    # A call that is still open is drawn as its rank's ending.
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
    is_set_up = is_sound and all(call.origin == "ddp-constructor" for call in every)
    return Meeting(
        time=max(states[rank].began[index] for rank, index in indices.items()),
        calls=indices,
        label=SET_UP if is_set_up else label,
        place=f"line {', '.join(map(str, lines[:2]))}" if lines else "",
        is_sound=is_sound,
        sender=stream.source if stream.kind == "messages" else None,
    )


def _with_folds(trace: Trace, meetings: list[Meeting]) -> list[Meeting | Fold]:
    """Put a fold into each gap between meetings in which some rank began other calls."""
    shown = [{i for w in open_waits(state, final=True) for i in w.calls} for state in trace.ranks]
    for meeting in meetings:
        for rank in meeting.calls:
            shown[rank].update(covered(trace, meeting, rank))

    result: list[Meeting | Fold] = []
    times = [-math.inf, *(meeting.time for meeting in meetings), math.inf]
    for number, (start, end) in enumerate(itertools.pairwise(times)):
        hidden = {}
        for rank, state in enumerate(trace.ranks):
            gap = range(bisect_right(state.began, start), bisect_right(state.began, end))
            count = len(gap) - sum(index in gap for index in shown[rank])
            if count > 2 or any(i not in shown[rank] and trace.locate(rank, i) for i in gap):
                hidden[rank] = count
        if hidden:
            result.append(Fold(max(hidden.values()), list(hidden)))
        result += meetings[number : number + 1]
    return result


MOST_UNMERGED = 4
SHORT_WAIT = 0.02  # seconds. Shorter ones are not drawn.
LONG_WAIT = 0.25  # Shorter ones may only be the scheduler's doing, and set no rank apart.


class Lane(NamedTuple):
    ranks: list[int]
    ending: RankState
    what: str  # "waiting in barrier"
    where: str  # "line 7, after step 200"
    stands_out: bool


def lanes(report: Report, meetings: Sequence[Meeting]) -> list[Lane]:
    trace, odd = report.trace, standing_out(report)
    endings = rank_endings(trace)

    def history(rank: int) -> object:
        state, ending = trace.ranks[rank], endings[rank]
        if len(endings) <= MOST_UNMERGED:
            return rank
        calls = tuple(
            (state.ids[m.calls[rank]], wait(trace, m, rank) > LONG_WAIT) if rank in m.calls else ()
            for m in meetings
        )
        return rank in odd, ending.what, ending.stack, len(state.ids), len(state.did), calls

    return [
        Lane(ranks, endings[ranks[0]], *_end(trace, ranks[0], endings[ranks[0]]), ranks[0] in odd)
        for ranks in words.group_by(range(len(endings)), history).values()
    ]


def standing_out(report: Report) -> set[int]:
    """The ranks that the first finding blames, or the few that differ from the many."""
    if not report.findings or not report.findings[0].sites:
        return set()
    finding, everyone = report.findings[0], set(range(len(report.trace.ranks)))
    if finding.cycle:
        odd = set(finding.cycle)
    elif finding.kind == "rank-failed":
        odd = set(finding.sites[0].ranks)
    elif finding.kind == "stalled":
        endings = enumerate(rank_endings(report.trace))
        odd = {rank for rank, ending in endings if ending.kind in ("running", "absent")}
    elif finding.parted:
        odd = min(set(finding.parted.ranks), everyone - set(finding.parted.ranks), key=len)
    else:
        rows = [set(site.ranks) for site in finding.sites]
        alike = words.group_by(
            everyone, lambda r: next((n for n, s in enumerate(rows) if r in s), -1)
        )
        many = max(alike.values(), key=len)
        odd = everyone - set(many) if 2 * len(many) > len(everyone) else set()
    return set() if odd == everyone else odd


def wait(trace: Trace, meeting: Meeting, rank: int) -> float:
    """For how many seconds a rank was blocked before the last one came."""
    state, index = trace.ranks[rank], meeting.calls[rank]
    since, until = (state.began[index] + t[index] for t in (state.waited, state.ended))
    return 0.0 if math.isnan(since + until) else max(min(until, meeting.time) - since, 0.0)


def longest_wait(trace: Trace) -> list[tuple[int, int]]:
    """The rank and call that were blocked longest, if that was long. A fold must not hide it."""
    starts = [n for n, call in enumerate(trace.calls) if call.op == "init_process_group"]
    longest, found = LONG_WAIT, []
    for rank, state in enumerate(trace.ranks):
        seconds = np.nan_to_num(np.subtract(state.ended, state.waited))
        seconds[np.isin(state.ids, starts)] = 0
        if seconds.max(initial=0) > longest:
            longest, found = seconds.max(), [(rank, int(seconds.argmax()))]
    return found


def progress_text(trace: Trace, rank: int, index: int) -> str:
    """How far a rank was at a call: "step 5", "after step 5", or without training "5th time"."""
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


def _end(trace: Trace, rank: int, ending: RankState) -> tuple[str, str]:
    state = trace.ranks[rank]
    is_killed = any(fault.seconds is None for fault in state.all(Injected))
    where = [
        f"line {ending.stack[0].line}" if ending.stack else "",
        progress_text(trace, rank, len(state.ids) if ending.call is None else ending.call),
        "injected" if is_killed else "",
    ]
    if ending.kind == "finished" and where[1].startswith("step"):
        where[1] = ""  # A last backward pass need not be the start of a step.
    return short_names(plain(ending.what)), ", ".join(filter(None, where))


def title(report: Report, every: Sequence[Lane], meetings: Sequence[Meeting]) -> str:
    """The point that the picture makes. The verdict stands in the report."""
    trace = report.trace
    if report.status != "ok":
        return _how_it_ended(every)
    finished = "The rank finished" if len(trace.ranks) == 1 else "All ranks finished"
    if report.findings:
        onset = report.findings[0].onset
        if onset and onset.step:
            return f"{finished}, and the trouble was first seen in step {onset.step:,}"
        return (
            f"{finished}, and the trouble {'was first seen at the mark' if onset else 'is silent'}"
        )
    waits = [(wait(trace, m, rank), n) for n, m in enumerate(meetings) for rank in m.calls]
    longest, number = max(waits, default=(0.0, 0))
    if longest <= LONG_WAIT:
        return finished
    meeting = meetings[number]
    last = max(meeting.calls, key=lambda rank: trace.ranks[rank].began[meeting.calls[rank]])
    return f"{finished}, after waiting in {plain(meeting.label)} until rank {last} came"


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
    if what.startswith("the file ends"):
        return f"the recording of {who} ends"
    if what == "no file":
        return f"{who} left no file"
    return f"{who} {what if len(ranks) == 1 else what.replace('was killed', 'were killed')}"
