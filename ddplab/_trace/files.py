"""Reading a rank's event file as it grows, and saving and loading a whole run."""

import json
import sys
from array import array
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from ddplab._trace import writing
from ddplab._trace.comparison import Comparison
from ddplab._trace.errors import InputError
from ddplab._trace.events import Call, Event, Fact, Group, Names, hashed
from ddplab._trace.findings import Finding, Status
from ddplab._trace.integrity import check_findings, check_shown, check_trace
from ddplab._trace.origins import with_origin
from ddplab._trace.report import Report, Shown
from ddplab._trace.trace import Cutoff, Rank, Trace

FORMAT = 2
STOPPED = "ddplab has stopped recording:"  # what a rank prints if it cannot write its file
_CHUNK = 1 << 18
_events = msgspec.json.Decoder(Event)


class EventReader:
    """Follows a file that a rank appends to. Half a line is kept until the rest comes."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._rest = b""
        self.is_behind = False

    def read(self) -> list[Event]:
        data = self._file.read(_CHUNK)
        self.is_behind = len(data) == _CHUNK
        lines, _, self._rest = (self._rest + data).rpartition(b"\n")
        return _events.decode_lines(lines)

    def close(self) -> None:
        self._file.close()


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
        ranks=[replace(rank, facts=list(map(_private, rank.facts))) for rank in trace.ranks],
        cutoff=trace.cutoff,
        limit=trace.limit,
        stopped_at=trace.stopped_at,
        is_recording=trace.is_recording,
        checked=report.checked,
        notes=report.notes,
        shown=list(map(_inert, report.shown)),
        comparison=report.comparison,
    )
    writing.write(path, msgspec.json.encode(saved, enc_hook=_encode_array), "saved run")


def _private(fact: Fact) -> Fact:
    if isinstance(fact, Names):
        return Names(fact.call, {variable: hashed(text) for variable, text in fact.values.items()})
    return fact


def _inert(shown: Shown) -> Shown:
    """Keep only text and PNG. HTML and JavaScript would run for whoever opens the file."""
    kept = {
        kind: str(shown.data[kind]) for kind in ("text/plain", "image/png") if kind in shown.data
    }
    return replace(shown, data=kept or {"text/plain": "<a display>"})


def load(path: Path) -> Report:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        version = msgspec.json.decode(text, type=_Header).format
    except (msgspec.DecodeError, ValueError) as error:
        raise _damaged(path, error) from None
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this ddplab reads up to {FORMAT}: upgrade it."
        )
    try:  # A field that an older format lacks takes its default.
        saved = msgspec.json.decode(text, type=_Saved, dec_hook=_decode_array)
        if len(saved.outputs) != saved.world_size or len(saved.ranks) != saved.world_size:
            raise ValueError("some ranks are missing")
        trace = _trace_of(saved)
        check_findings(saved.findings, saved.world_size)
        check_shown(saved.shown, saved.world_size)
    except (msgspec.DecodeError, ValueError) as error:
        raise _damaged(path, error) from None
    shown = list(map(_inert, saved.shown))
    return Report(
        saved.status,
        saved.findings,
        saved.outputs,
        trace,
        saved.checked,
        saved.notes,
        shown,
        saved.comparison,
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
    check_trace(trace)
    trace.rebuild()
    return trace


def _little_endian(values: "array[Any]") -> "array[Any]":
    if sys.byteorder == "big":
        values = values[:]
        values.byteswap()
    return values


def _encode_array(values: "array[Any]") -> tuple[str, bytes]:
    return values.typecode, _little_endian(values).tobytes()


def _decode_array(_: type, encoded: object) -> "array[Any]":
    typecode, data = msgspec.convert(encoded, tuple[str, bytes])
    return _little_endian(array(typecode, data))
