"""What NCCL's watchdog and torch's dump signal say of each rank.

Puts the ranks' watchdog lines side by side. A call's number counts only within its group.
"""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ddplab._diagnose.rules import known_error
from ddplab._logs import reading
from ddplab._logs.clue import Clue, Weight
from ddplab._logs.reading import MOST_RANKS, RANK_PREFIX, Position, Window, wrappable
from ddplab._trace.events import Frame, Stack
from ddplab._trace.findings import Finding, Site
from ddplab._trace.words import group_by, operation, place, plural, ranks, ranks_do

DEFAULT_GROUP = "0"

# "[Rank 1]" is a place in the group. Newer versions put the global rank first, as "[rank5]:".
_GLOBAL_RANK = re.compile(RANK_PREFIX + r"\s?\[[EWIF][^\]]{0,100}\]\s{0,3}$")
_TAG = re.compile(
    r"\[(?:PG\s(?P<group>[^\[\]]{0,150}?)\s)?Rank\s(?P<member>\d{1,6})\]"
    r"(?: Process group watchdog thread terminated with exception: \[Rank \d{1,6}\])?"
)
_NEXT_TAG = re.compile(r"\[(?:PG\s|Rank\s\d|rank\d)")
_LONGEST_MESSAGE = 700
# These two are for text without its white space, since a terminal wraps lines in mid-word.
_WORK = re.compile(r"timeout:WorkNCCL\((.*)|WorkNCCL\((.*)timedoutinblockingwait")
_SIGNAL = re.compile(r"Receiveda\w{0,60}?from(?:(?P<own>thislocalrank)|rank(?P<from>\d{1,6})|an)")
_FAILED = wrappable(r"(?:at work sequence id|watchdog at work|Timeout at NCCL work): (\d{1,18})")
_COUNTS = wrappable(
    r"[Ll]ast enqueued (?:NCCL\s)?work: (-?\d{1,18}),.{0,60}?\s?last completed (?:NCCL\s)?work: "
    r"(-?\d{1,18})"
)
_STACK_OR_TAG = re.compile(f"{_TAG.pattern}|(?P<stack>Stack trace of the failed collective:)")
_FRAME = re.compile(r"#(\d{1,4}) (\S{1,200}) from ([^\n#]{1,400}?):(\d{1,7})(?!\w)")


@dataclass
class Standing:
    """What one rank's watchdog said. Old versions leave much of it out."""

    member: int | None  # its place in the group in which it timed out
    is_global: bool  # Its rank is known, and not only its place.
    failed_at: Position | None = None  # None if it only heard of another rank's timeout
    group: str = ""
    op: str = ""
    number: int | None = None
    size: int | None = None
    group_size: int = 0  # as far as the sizes of a gather or scatter show it
    counts: tuple[int, int] | None = None  # calls queued and completed in that group
    default_counts: tuple[int, int] | None = None  # in the default group, whichever one timed out
    frames: Stack = ()  # of the call, innermost first


class Watchdogs:
    def __init__(self) -> None:
        self._named: dict[int, Standing] = {}  # by global rank
        self._unnamed: dict[int, Standing] = {}  # by place in the group
        self._blamed: dict[int, Position] = {}  # the ranks from which a dump signal came
        self._latest: Standing | None = None

    @property
    def standings(self) -> dict[int, Standing]:
        # The watchdog repeats its message without the global rank when it ends the process.
        # Leave those repeats out, so that no rank is counted twice.
        members = {standing.member for standing in self._named.values()}
        found = {m: s for m, s in self._unnamed.items() if m not in members} | self._named
        for rank, position in self._blamed.items():
            standing = found.setdefault(rank, Standing(None, is_global=True))
            standing.failed_at = standing.failed_at or position
        return dict(sorted(found.items()))

    def read(self, window: Window) -> None:
        if "NCCL" not in window.text:
            return
        for found in window.find(_STACK_OR_TAG):
            if found["stack"]:
                self._read_stack(window, found)
            else:
                self._read_message(window, found)

    def _read_message(self, window: Window, tag: re.Match[str]) -> None:
        said = _NEXT_TAG.split(window.text[tag.end() : tag.end() + _LONGEST_MESSAGE], 1)[0]
        squeezed = "".join(said.split())
        work, signal = _WORK.search(squeezed), _SIGNAL.match(squeezed)
        failed = _FAILED.search(said)
        prefix = _GLOBAL_RANK.search(window.text, max(tag.start() - 130, 0), tag.start())
        member = int(tag["member"])
        rank = int(prefix["rank"]) if prefix else member
        if not (work or signal or failed) or rank >= MOST_RANKS:
            return
        known = self._named if prefix else self._unnamed
        standing = known.setdefault(rank, Standing(None, is_global=bool(prefix or signal)))
        position = window.position(tag.start())
        given = _COUNTS.search(said)
        counts = (int(given[1]), int(given[2])) if given else None

        if signal:
            standing.default_counts = standing.default_counts or counts
            if signal["own"]:
                standing.failed_at = standing.failed_at or position
            elif signal["from"] and int(signal["from"]) < MOST_RANKS:
                self._blamed.setdefault(int(signal["from"]), position)
            return
        call = _fields(work[1] or work[2] or "") if work else {}
        number = int(failed[1]) if failed else _number(call, "SeqNum")
        if standing.member is not None and (member, number) != (standing.member, standing.number):
            self._latest = None
            return  # Its first timeout is the nearest to the cause.
        self._latest = standing
        standing.failed_at = standing.failed_at or position
        standing.member, standing.number = member, number
        standing.group = standing.group or _group(tag["group"] or "")
        standing.counts = standing.counts or counts
        if "OpType" in call and not standing.op:
            standing.op, standing.size = operation(call["OpType"]), _number(call, "NumelIn")
            standing.group_size = _group_size(standing.op, standing.size, _number(call, "NumelOut"))

    def _read_stack(self, window: Window, header: re.Match[str]) -> None:
        speaker = window.speaker(header.start())
        standing = self._latest
        if speaker.rank is not None:
            standing = self._named.setdefault(speaker.rank, Standing(None, is_global=True))
        if standing is None or standing.frames:
            return
        standing.failed_at = standing.failed_at or window.position(header.start())
        frames: list[Frame] = []
        for found in _FRAME.finditer(window.text, header.end(), header.end() + 12_000):
            if int(found[1]) != len(frames):  # Another rank's stack has begun.
                break
            frames.append(Frame(found[3], int(found[4]), found[2]))
        if frames and frames[0].function == "barrier" and standing.op == "all_reduce":
            standing.op = "barrier"
        standing.frames = reading.telling(frames)


def _fields(work: str) -> dict[str, str]:
    """A value that the text's end has cut short is left out."""
    return dict(re.findall(r"(SeqNum|OpType|Numel\w+)=(\w{1,40})(?=[,)])", work.split("ranfor")[0]))


def _number(fields: dict[str, str], name: str) -> int | None:
    return int(fields[name]) if fields.get(name, "").isdecimal() else None


def _group(tag: str) -> str:
    """Of "ID 1 PG GUID 7(mesh_dp)", "7(mesh_dp)": the ID is local to a rank, the GUID shared."""
    return "".join(tag.rpartition("GUID")[2].split()).removesuffix("(default_pg)")


def _group_size(op: str, given: int | None, returned: int | None) -> int:
    if op not in ("all_gather", "reduce_scatter") or not given or not returned:
        return 0
    size, rest = divmod(max(given, returned), min(given, returned))
    return 0 if rest else size


Standings = dict[int, Standing]
_MESSAGES = ("send", "recv", "coalesced")  # Each rank counts these for itself.
_ANY_SIZE = ("all_to_all", "gather", "scatter")
_KEPT = "slow work such as saving or evaluating, a stuck loader, or a loop that ended early"

_FIRST_CALL = (
    "This is the group's first call, so if all ranks made it, test the GPUs' links: give each "
    "rank its own GPU, and try NCCL_DEBUG=INFO and NCCL_P2P_DISABLE=1."
)


class _Verdict(NamedTuple):
    said: list[str]
    fix: str = ""  # empty if the ranks that spoke agree


def clues(standings: Standings, world_size: int) -> list[Clue]:
    if not standings:
        return []
    failed = {rank: standing for rank, standing in standings.items() if standing.failed_at}
    heard = {rank: standing for rank, standing in standings.items() if not standing.failed_at}
    silent = [rank for rank in range(world_size) if rank not in standings]
    groups = _groups({rank: s for rank, s in failed.items() if s.member is not None})

    if not groups:
        said, fix = _from_signals(standings, list(failed))
    elif len(groups) == 1:
        said, fix = _within_a_group(groups[0])
    else:
        said, fix = _across_groups(groups)
    if groups and (unseen := [rank for rank, s in failed.items() if s.member is None]):
        said.append(f"{ranks(unseen)} timed out too")
    if groups and heard:
        more, advice = _those_that_heard(heard, groups)
        said, fix = said + more, fix or advice
    ranks_agree = not fix
    if silent:
        said.append(f"{ranks_do(silent, 'have')} no watchdog line")
        fix = f"{fix} Read" if fix else "read"
        fix += f" the last output of {ranks(silent)}, and look for an error or for {_KEPT}."
    fix = fix or _when_all_agree(failed)
    if ranks_agree and all(s.number == 1 for s in failed.values()):
        fix += f" {_FIRST_CALL}"
    if not any(standing.frames for standing in failed.values()):
        fix += " For the line, set TORCH_FR_BUFFER_SIZE=2000 or run the job under `ddplab record`."

    why = _why(standings, bool(silent))
    message = "; ".join(said) + "."
    sites = _sites(standings, silent)
    finding = Finding(known_error.NAME, message, f"{fix} See lesson 10.", sites, why)
    position = min((s.failed_at for s in failed.values() if s.failed_at), default=Position(0, 0))
    return [Clue(Weight.TIMEOUT, position, finding, "timeout", frozenset(standings))]


def _groups(failed: Standings) -> list[Standings]:
    """A rank whose group is not named goes with those that wait in a call of its number."""
    named = {s.number: s.group for s in failed.values() if s.group}
    groups: list[Standings] = []
    for members in group_by(
        failed, lambda r: failed[r].group or named.get(failed[r].number)
    ).values():
        if len({failed[rank].member for rank in members}) == len(members):
            groups.append({rank: failed[rank] for rank in members})
        else:  # Two of them have the same rank within their group, so there are several groups.
            alike = group_by(members, lambda r: (failed[r].number, failed[r].op, failed[r].size))
            groups += [{rank: failed[rank] for rank in same} for same in alike.values()]
    return groups


def _call(standing: Standing) -> str:
    number = "" if standing.number is None else f", call {standing.number}"
    return f"{standing.op or 'a collective'}{number}{_at(standing)}"


def _at(standing: Standing) -> str:
    return f" ({place(standing.frames[0], with_file=True)})" if standing.frames else ""


def _most_detailed(standings: list[Standing]) -> Standing:
    """The first of those that say the most. A stack counts for more than the operation's name."""
    candidates = [standing for standing in standings if standing.frames] or standings
    return next((standing for standing in candidates if standing.op), candidates[0])


def _within_a_group(group: Standings) -> _Verdict:
    ops = {s.number: s.op for s in group.values() if s.op}
    sizes = {(s.number, s.op): s.size for s in group.values() if s.size is not None}

    def call(rank: int) -> tuple[int | None, str, int | None]:
        """The number, op and size. If its line was cut off, other ranks' lines fill the gaps."""
        own = group[rank]
        op = (own.op or ops.get(own.number, "")).replace("barrier", "all_reduce")
        size = sizes.get((own.number, own.op or op)) if own.size is None else own.size
        return own.number, op, None if op in _ANY_SIZE + _MESSAGES else size

    by_call = group_by(group, call)
    usual = number, op, size = Counter(map(call, group)).most_common(1)[0][0]
    members = by_call.pop(usual)
    most = _most_detailed([group[rank] for rank in members])
    said, fix = [f"{ranks(members)} timed out in {_call(most)}"], ""
    lines = group_by((r for r in members if group[r].frames), lambda r: group[r].frames[0])
    if len(lines) > 1:
        said = [f"{ranks(members)} timed out in call {number}, but made it on different lines"]
        fix = "find the branch at which the ranks part on their way to those lines."
    if (op, size) == ("all_reduce", 1) and not most.frames:
        said[0] += ", which has one element and may be a barrier"

    for (theirs, other, their_size), members in list(by_call.items())[:3]:
        own = group[members[0]]
        if {op, other} & set(_MESSAGES) or theirs is None or number is None:
            is_comparable = theirs is None and number is None and not {op, other} & set(_MESSAGES)
        else:
            is_comparable = theirs == number
        if is_comparable and other != op:
            said.append(f"{ranks_do(members, 'are')} in another call, {own.op}{_at(own)}")
            fix = "look for a collective under an `if`, or in a loop of uneven length."
        elif is_comparable:
            said.append(f"{ranks_do(members, 'have')} another size, {their_size} elements")
            fix = "look for a short last batch, or for two different calls that met."
        elif {op, other} & set(_MESSAGES):
            said.append(f"{ranks(members)} in {_call(own)}")
            fix = fix or "check that each send has its receive, in the same order on both ranks."
        elif own.group and most.group and theirs is not None and number is not None:
            where = "behind" if theirs < number else "ahead"
            said.append(f"{ranks_do(members, 'are')} {where}, in {_call(own)}")
            fix = (
                f"start from call {min(theirs, number)}, which only some ranks got past. Different "
                "calls or sizes may have met there."
            )
        else:
            said.append(f"{ranks(members)} in {_call(own)}, perhaps of another group")
            fix = (
                fix
                or "if the job has one group, start from the lowest call: see whether it matches."
            )
    return _Verdict(said, fix)


def _across_groups(groups: list[Standings]) -> _Verdict:
    verdicts = list(map(_within_a_group, groups))
    said = ["ranks time out in different groups, whose numbers cannot be compared"]
    said += [part for verdict in verdicts[:4] for part in verdict.said]
    fix = (
        "a rank that waits in one group is missing from the others. Look for one that waits "
        "nowhere, and check that all ranks use their groups in one order."
    )
    return _Verdict(said, next((verdict.fix for verdict in verdicts if verdict.fix), fix))


def _from_signals(standings: Standings, failed: list[int]) -> _Verdict:
    said = [f"{ranks(failed)} timed out, in a call that this text does not show"]
    if seen := [rank for rank in failed if standings[rank].frames]:
        said = [f"{ranks(seen)} timed out in {_call(standings[seen[0]])}"]
    elif not failed:
        said = [f"{ranks(standings)} heard of a timeout on a rank whose own line is not here"]
    queued = {rank: s.default_counts[0] for rank, s in standings.items() if s.default_counts}
    if behind := [rank for rank, count in queued.items() if count < max(queued.values())]:
        said.append(f"{ranks_do(behind, 'have')} made fewer calls in the default group than others")
        return _Verdict(said, f"see what kept {ranks(behind)}: {_KEPT}.")
    return _Verdict(said, "find the `Watchdog caught` lines further up, in the logs of all nodes.")


def _those_that_heard(heard: Standings, groups: list[Standings]) -> _Verdict:
    """A dump signal carries the default group's counts, whichever group timed out."""
    calls = [s for group in groups for s in group.values() if s.op not in _MESSAGES]
    numbers = [s.number for s in calls if s.number and _is_in_default_group(s, heard)]

    def state(rank: int) -> str:
        counts = heard[rank].default_counts
        if not (numbers and counts):
            return "unknown"
        return (
            "behind" if counts[0] < min(numbers) else "waiting" if counts[0] > counts[1] else "past"
        )

    by_state, said, fix = group_by(heard, state), [], ""
    if waiting := by_state.get("waiting"):
        said.append(f"{ranks_do(waiting, 'have')} a call pending too")
    if past := by_state.get("past"):
        said.append(f"{ranks(past)} got past call {min(numbers)}")
        fix = f"see which call {ranks(past)} made there: its kind or size may differ."
    if unknown := by_state.get("unknown"):
        their = "its" if len(unknown) == 1 else "their"
        said.append(f"{ranks_do(unknown, 'report')} no timeout of {their} own")
        fix = f"if the group that timed out includes {ranks(unknown)}, look there for {_KEPT}."
    if behind := by_state.get("behind"):
        said.append(f"{ranks_do(behind, 'are')} behind, and never made that call")
        fix = f"see what kept {ranks(behind)}: {_KEPT}."
    return _Verdict(said, fix)


def _is_in_default_group(standing: Standing, heard: Standings) -> bool:
    if standing.group:
        return standing.group == DEFAULT_GROUP
    # The line that names the group is missing, but the default group stops at this very call.
    counts = [s.default_counts for s in (standing, *heard.values()) if s.default_counts]
    return any(completed + 1 == standing.number for _, completed in counts)


def _when_all_agree(failed: Standings) -> str:
    last = "suspect a GPU or the network, or two unrelated calls that look alike."
    if any(standing.group_size == len(failed) for standing in failed.values()):
        return f"the whole group made a call of this kind, so {last}"
    return f"look for a rank that is not in this log: slow, gone or finished. Failing that, {last}"


def _why(standings: Standings, has_silent: bool) -> str:
    why = ["A rank that times out has waited for the others, and need not be the one at fault."]
    if not any(standing.frames for standing in standings.values()):
        why.append("This log has no stack of the call, so it cannot tell which line made it.")
    if has_silent:
        why.append(
            "A rank without a watchdog line may be slow, dead, finished, outside the group, or "
            "only ended or cut from the text before its own watchdog spoke."
        )
    if any(s.failed_at and not s.is_global for s in standings.values()):
        why.append("Its ranks are places in a group, and global ones only in the default group.")
    return " ".join([*why, "Higher ranks may exist that the log never names."])


def _sites(standings: Standings, silent: list[int]) -> list[Site]:
    rows = group_by(standings, lambda rank: (*_row(standings[rank]), standings[rank].frames))
    sites = [
        Site(members, op or None, list(frames), what, detail)
        for (op, what, detail, frames), members in rows.items()
    ]
    sites.sort(key=lambda site: len(site.ranks))  # the odd ones first
    return [Site(silent, None, [], "no watchdog line"), *sites] if silent else sites


def _row(standing: Standing) -> tuple[str, str, str]:
    parts = [
        f"group {standing.group}" if standing.group not in ("", DEFAULT_GROUP) else "",
        "" if standing.number is None else f"call {standing.number}",
        "" if standing.size is None else plural(standing.size, "element"),
    ]
    if standing.counts:
        parts.append("queued {} and completed {}".format(*standing.counts))
    elif standing.default_counts:
        parts.append("default group: queued {} and completed {}".format(*standing.default_counts))
    what = "timed out" if standing.failed_at else "heard of a timeout"
    what += f" in {standing.op}" if standing.op else ""
    return standing.op, what, ", ".join(filter(None, parts))
