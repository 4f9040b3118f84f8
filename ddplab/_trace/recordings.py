"""Reads what `ddplab record` wrote: a file for each rank of each attempt at a job."""

import math
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ddplab._trace.errors import InputError
from ddplab._trace.events import Define, Event, Header
from ddplab._trace.files import FORMAT, EventReader
from ddplab._trace.integrity import check_trace
from ddplab._trace.origins import with_origin
from ddplab._trace.trace import Trace

SUFFIX = ".jsonl"
Attempt = dict[int, tuple[Header, Path]]  # by rank


def header_of(path: Path) -> Header | None:
    with path.open("rb") as file:
        try:
            return msgspec.json.decode(file.readline(1000), type=Header)
        except msgspec.DecodeError:
            return None


def attempts(files: Iterable[tuple[Header, Path]]) -> list[Attempt]:
    """Earliest first, by the clock of one rank."""
    found: dict[str, Attempt] = {}
    for header, path in files:
        if header.format > FORMAT:
            raise InputError(f"{path} has format {header.format}: upgrade ddplab to read it.")
        found.setdefault(header.attempt, {})[header.rank] = header, path
    return sorted(found.values(), key=lambda attempt: attempt[min(attempt)][0].time)


def read(attempt: Attempt) -> Trace:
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
        check_trace(trace)
    except ValueError as error:
        folder = attempt[min(attempt)][1].parent
        raise InputError(f"The recording in {folder} is damaged: {error}.") from None

    # The nodes' clocks differ. All ranks return from their first call, which makes the group, at
    # about the same moment, so align the clocks on it. An offset under 1 s may be a real delay.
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
