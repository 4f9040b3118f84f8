"""Reads the dumps of PyTorch's Flight Recorder, as JSON or pickle, into a trace."""

import io
import json
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from ddplab._trace import events as ev
from ddplab._trace.trace import Trace
from ddplab._trace.user_files import is_user_file
from ddplab._trace.words import operation

_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
_ONE_SHAPE = ("all_reduce", "broadcast", "reduce", "all_gather")


class _Frame(msgspec.Struct):
    filename: str
    line: int
    name: str


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]  # name, description
    profiling_name: str
    collective_seq_id: int
    time_created_ns: int
    state: str = ""
    retired: bool = False
    is_p2p: bool = False
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    frames: list[_Frame] = []

    @property
    def is_complete(self) -> bool:
        # Gloo never moves `state` on from "scheduled".
        return self.retired if self.profiling_name.startswith("gloo") else self.state == "completed"


class Dump(msgspec.Struct):
    pg_config: dict[str, dict[str, Any]]
    entries: list[_Entry] = []


class _DataOnly(pickle.Unpickler):
    """A pickle can call only what it can look up, and this one looks up nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and ddplab runs no code")


def parse(data: bytes, name: str) -> Dump:
    try:
        plain = _DataOnly(io.BytesIO(data)).load() if data[:1] == b"\x80" else json.loads(data)
        return msgspec.convert(plain, Dump)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(f"{name} is not a whole Flight Recorder dump: {error}.") from None


def rank_of(path: Path) -> int | None:
    """A dump does not say whose it is. PyTorch ends the file's name with the rank."""
    found = re.findall(r"rank\D?(\d+)", path.name) or re.findall(r"\d+", path.name)
    return int(found[-1]) if found else None


def read(dumps: dict[int, Dump]) -> Trace:
    # A sequence number counts a group's collectives. Those of a batch share one.
    calls: dict[str, dict[int, dict[int, _Entry]]] = {}
    for rank, dump in dumps.items():
        for entry in (entry for entry in dump.entries if not entry.is_p2p):
            by_rank = calls.setdefault(entry.process_group[0], {})
            by_rank.setdefault(rank, {})[entry.collective_seq_id] = entry
    if not calls:
        raise ValueError("These dumps hold no collective. Was TORCH_FR_BUFFER_SIZE above 0?")
    tables = {
        (name, str(c.get("ranks"))) for d in dumps.values() for name, c in d.pg_config.items()
    }
    listed = {name: list(map(int, re.findall(r"\d+", ranks))) for name, ranks in tables}
    trace = Trace(1 + max(*dumps, 0, *(rank for ranks in listed.values() for rank in ranks)))
    trace.is_recording = True

    kept: dict[int, list[_Entry]] = {rank: [] for rank in dumps}
    for name, by_rank in calls.items():
        # Gloo's dumps have no table of groups. The default group is everyone, though.
        is_default = any(e.process_group[1] == "default_pg" for e in by_rank[min(by_rank)].values())
        members = listed.get(name) or (range(len(trace.ranks)) if is_default else sorted(by_rank))
        trace.groups[name] = ev.Group(name, tuple(members))
        start = max(map(min, by_rank.values()))  # The recorder is a ring: keep what all still hold.
        for rank, entries in by_rank.items():
            kept[rank] += [entry for number, entry in entries.items() if number >= start]
    for rank, mine in kept.items():
        trace.add(rank, list(_events(sorted(mine, key=lambda entry: entry.time_created_ns))))
    earliest = min(state.began[0] for state in trace.ranks if state.ids)
    for rank in dumps:
        trace.ranks[rank].started = earliest
    trace.stopped_at = max(state.last_time for state in trace.ranks)
    return trace


def _events(entries: list[_Entry]) -> Iterator[ev.Event]:
    for number, entry in enumerate(entries):
        op, time = operation(entry.profiling_name.partition(":")[2]), entry.time_created_ns / 1e9
        frames = (frame for frame in entry.frames if is_user_file(frame.filename))
        stack = tuple(ev.Frame(frame.filename, frame.line, frame.name) for frame in frames)
        call = ev.Call(op, entry.process_group[0], op, stack, ((),) * len(stack))
        if op in _ONE_SHAPE and len(entry.input_sizes) == len(entry.input_dtypes) == 1:
            dtype = _DTYPES.get(entry.input_dtypes[0], entry.input_dtypes[0].lower())
            call = msgspec.structs.replace(call, dtype=dtype, shape=tuple(entry.input_sizes[0]))
        yield ev.Define(number, call)
        yield ev.Begin(number, time, ev.MAIN_THREAD, entry.is_complete)
        if entry.is_complete:
            yield ev.Done(time, ev.MAIN_THREAD)
    if pending := [number for number, entry in enumerate(entries) if not entry.is_complete]:
        yield ev.Wait(tuple(pending[:1]), entries[pending[0]].time_created_ns / 1e9, ev.MAIN_THREAD)
