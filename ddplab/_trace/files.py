"""Reads and writes the files that hold a trace. There are three kinds:

- A rank's event file in a live run, which `EventReader` follows while it grows.
- A recording from `ddplab record`, which has an event file for each rank and each restart.
- A saved run from `Run.save()`, which is one JSON file with the trace and the findings.

Recordings and saved runs get copied between machines, and can arrive damaged. Their indices are
checked on loading, so that the user is told which file is damaged and does not get an IndexError.
"""

import math
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from ddplab._trace import events as ev
from ddplab._trace import writing
from ddplab._trace.errors import InputError
from ddplab._trace.events import (
    Call,
    Define,
    Event,
    Fact,
    Group,
    Header,
    Names,
    hashed,
    with_origin,
)
from ddplab._trace.findings import Comparison, Finding, Status
from ddplab._trace.report import Report, Shown
from ddplab._trace.trace import Cutoff, Rank, Trace

FORMAT = 2
STOPPED = "ddplab has stopped recording:"  # what a rank prints if it cannot write its file
_CHUNK = 1 << 18
_events = msgspec.json.Decoder(Event)


class EventReader:
    """Reads new events from a file that a rank is still writing.

    An incomplete last line is kept until the rest of that line arrives.
    """

    def __init__(self, path: Path) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._rest = b""
        self.is_behind = False  # The last read filled a whole chunk, so there may be more to read.

    def read(self) -> list[Event]:
        data = self._file.read(_CHUNK)
        self.is_behind = len(data) == _CHUNK
        lines, _, self._rest = (self._rest + data).rpartition(b"\n")
        return _events.decode_lines(lines)

    def close(self) -> None:
        self._file.close()


# Recordings


RECORDING_SUFFIX = ".jsonl"
# The event files of one start of a job, by rank. Each restart by torchrun is a new attempt.
Attempt = dict[int, tuple[Header, Path]]


def header_of(path: Path) -> Header | None:
    with path.open("rb") as file:
        try:
            return msgspec.json.decode(file.readline(1000), type=Header)
        except msgspec.DecodeError:
            return None


def attempts(files: Iterable[tuple[Header, Path]]) -> list[Attempt]:
    """Group the files by attempt, and sort the attempts by when their lowest rank began."""
    found: dict[str, Attempt] = {}
    for header, path in files:
        if header.format > FORMAT:
            raise InputError(f"{path} has format {header.format}: upgrade ddplab to read it.")
        found.setdefault(header.attempt, {})[header.rank] = header, path
    return sorted(found.values(), key=lambda attempt: attempt[min(attempt)][0].time)


def read_recording(attempt: Attempt) -> Trace:
    trace = Trace(max(header.world_size for header, _ in attempt.values()))
    trace.is_recording = True
    for rank, (header, path) in sorted(attempt.items()):
        reader = EventReader(path)
        try:
            trace.add(rank, _upgraded(reader.read(), header.format))
            while reader.is_behind:
                trace.add(rank, _upgraded(reader.read(), header.format))
        except (msgspec.DecodeError, LookupError) as error:
            raise InputError(
                f"{path} is damaged ({error}). Move it away to read the rest."
            ) from None
        finally:
            reader.close()

    try:
        _check_trace(trace)
    except ValueError as error:
        folder = attempt[min(attempt)][1].parent
        raise InputError(f"The recording in {folder} is damaged: {error}.") from None

    # The clocks of different nodes can disagree. All ranks return from their first call, which
    # creates the process group, at about the same moment, so align the clocks on that moment. An
    # offset under 1 s is left alone, because it may be a real delay.
    firsts = [(s, s.began[0] + s.ended[0]) for s in trace.ranks if s.ids]
    firsts = [(state, time) for state, time in firsts if not math.isnan(time)]
    for state, time in firsts:
        if abs(offset := firsts[0][1] - time) > 1:
            state.shift(offset)
    trace.stopped_at = max(state.last_time for state in trace.ranks)
    return trace


def _upgraded(events: list[Event], version: int) -> list[Event]:
    if version > 1:
        return events
    return [Define(e.id, with_origin(e.call)) if type(e) is Define else e for e in events]


# Saved runs


class _Header(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


class _Saved(_Header):
    status: Status
    world_size: int
    findings: list[Finding]
    outputs: list[str]
    calls: list[Call]
    groups: list[Group]
    ranks: list[Rank]
    cutoff: Cutoff | None
    limit: float | None
    stopped_at: float
    is_recording: bool = False
    checked: str = ""
    notes: list[str] = []
    shown: list[Shown] = []
    comparison: Comparison | None = None
    doubt: str = ""


def save(path: Path, report: Report) -> None:
    trace = report.trace
    saved = _Saved(
        format=FORMAT,
        status=report.status,
        world_size=len(trace.ranks),
        findings=report.findings,
        outputs=report.outputs,
        calls=trace.calls,
        groups=list(trace.groups.values()),
        ranks=[
            replace(rank, facts=list(map(_with_hashed_names, rank.facts))) for rank in trace.ranks
        ],
        cutoff=trace.cutoff,
        limit=trace.limit,
        stopped_at=trace.stopped_at,
        is_recording=trace.is_recording,
        checked=report.checked,
        notes=report.notes,
        shown=list(map(_without_scripts, report.shown)),
        comparison=report.comparison,
        doubt=report.doubt,
    )
    writing.write(path, msgspec.json.encode(saved, enc_hook=_encode_array), "saved run")


def _with_hashed_names(fact: Fact) -> Fact:
    if isinstance(fact, Names):
        return Names(fact.call, {variable: hashed(text) for variable, text in fact.values.items()})
    return fact


def _without_scripts(shown: Shown) -> Shown:
    """Keep only text and PNG. HTML and JavaScript would run for whoever opens the file."""
    kept = {
        kind: str(shown.data[kind]) for kind in ("text/plain", "image/png") if kind in shown.data
    }
    return replace(shown, data=kept or {"text/plain": "<a display>"})


def load(path: Path) -> Report:
    data = path.read_bytes()
    try:
        version = msgspec.json.decode(data, type=_Header).format
    except (msgspec.DecodeError, ValueError) as error:
        raise _damaged(path, error) from None
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this ddplab reads up to {FORMAT}: upgrade it."
        )
    try:  # A field that an older format lacks takes its default.
        saved = msgspec.json.decode(data, type=_Saved, dec_hook=_decode_array)
        if len(saved.outputs) != saved.world_size or len(saved.ranks) != saved.world_size:
            raise ValueError("some ranks are missing")
        trace = _trace_of(saved)
        _check_findings(saved.findings, saved.world_size)
        _check_shown(saved.shown, saved.world_size)
    except (msgspec.DecodeError, ValueError) as error:
        raise _damaged(path, error) from None
    shown = list(map(_without_scripts, saved.shown))
    return Report(
        saved.status,
        saved.findings,
        saved.outputs,
        trace,
        saved.checked,
        saved.notes,
        shown,
        saved.comparison,
        saved.doubt,
    )


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged, or not a file that Run.save() wrote: {error}")


def _trace_of(saved: _Saved) -> Trace:
    trace = Trace(saved.world_size)
    trace.calls = list(map(with_origin, saved.calls)) if saved.format == 1 else saved.calls
    trace.ranks = saved.ranks
    trace.groups = {group.name: group for group in saved.groups}
    trace.cutoff, trace.limit, trace.stopped_at = saved.cutoff, saved.limit, saved.stopped_at
    trace.is_recording = saved.is_recording
    _check_trace(trace)
    trace.rebuild()
    return trace


def _encode_array(values: "array[Any]") -> tuple[str, bytes]:
    return values.typecode, values.tobytes()


def _decode_array(_: type, encoded: object) -> "array[Any]":
    typecode, data = msgspec.convert(encoded, tuple[str, bytes])
    return array(typecode, data)


# Checks of a loaded file. Each raises ValueError if an index refers to something that is missing.


def _check_trace(trace: Trace) -> None:
    for group in trace.groups.values():
        _within(group.ranks, len(trace.ranks), "a group's rank")
        _require(bool(group.ranks), "a group is empty")
        _require(not group.parent or group.parent in trace.groups, "a group is missing")
    for call in trace.calls:
        _require(call.group in trace.groups, "a group is missing")
        _require(len(call.blocks) == len(call.stack), "a call's stack is cut")
    for rank, state in enumerate(trace.ranks):
        _check_rank(state, len(trace.calls))
        for call in (trace.calls[call_id] for call_id in set(state.ids)):
            members = trace.groups[call.group].ranks
            _require(call.creates_group or rank in members, "a call is made outside its group")


def _check_rank(state: Rank, distinct_calls: int) -> None:
    made = len(state.ids)
    columns = state.ids, state.began, state.waited, state.ended, state.did, state.did_after
    _require(
        "".join(column.typecode for column in columns) == "IdffII", "an array has another type"
    )
    _require({len(column) for column in columns[:4]} == {made}, "some times are missing")
    _require(len(state.did) == len(state.did_after), "some steps are missing")
    _require(math.isfinite(sum(state.began)), "a time is no number")
    _within(set(state.ids), distinct_calls, "a call's id")
    _within(state.gave_up, made, "a failed call")
    for waiting in filter(None, [*state.waits.values(), state.broken]):
        _require(bool(waiting.calls), "a wait has no call")
        _within(waiting.calls, made, "an awaited call")
    _within((fact.call for fact in state.all(ev.Names)), made, "a named call")
    _within((end.number for end in state.all(ev.PassEnd)), len(state.all(ev.Pass)), "a pass")
    counting = ev.Step | ev.Fed | ev.Unwrapped | ev.Pass | ev.PassEnd | ev.Injected
    counts = (fact.calls for fact in state.facts if isinstance(fact, counting))
    _within([*counts, max(state.did_after, default=0)], made + 1, "a count of calls")


def _check_findings(findings: list[Finding], world_size: int) -> None:
    for finding in findings:
        _within((rank for site in finding.sites for rank in site.ranks), world_size, "a rank")
        if excerpt := finding.excerpt:
            _within((rank for side in excerpt.sides for rank in side), world_size, "a rank")
            widths = {len(quoted.marks) for quoted in excerpt.lines}
            _require(widths == {len(excerpt.sides)}, "an excerpt is cut")


def _check_shown(shown: list[Shown], world_size: int) -> None:
    _require(all(one.ranks for one in shown), "a display has no rank")
    _within((rank for one in shown for rank in one.ranks), world_size, "a rank")


def _within(numbers: Iterable[int], end: int, what: str) -> None:
    _require(all(0 <= number < end for number in numbers), f"{what} is out of range")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
