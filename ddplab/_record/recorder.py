"""Turns what the hooks see into events, and appends them to the rank's file."""

import os
import sys
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from ddplab._record.names import NameReader
from ddplab._record.operators import REDUCE_OPS
from ddplab._record.places import Place, Places
from ddplab._record.sources import Sources, printable
from ddplab._trace import events as ev
from ddplab._trace.files import STOPPED

Result = TypeVar("Result")
_encode = msgspec.json.Encoder().encode
_CONTROL_FLOW = (StopIteration, StopAsyncIteration, GeneratorExit)
_MOST_DEFINITIONS = 10_000  # remembered at once, for programs whose shapes never repeat


class Arguments(NamedTuple):
    """A call's arguments as they come, cheap to hash. `Call` is made from them once."""

    op: str
    group: str
    dtype: Any = None
    shape: tuple[int, ...] = ()
    peer: int | None = None
    reduce: int | None = None
    tag: int = 0
    sends: tuple[int, ...] = ()
    expects: tuple[int, ...] = ()
    bounded: bool = False
    has_gaps: bool = False


class Recorder:
    def __init__(self, sources: Sources, *, is_standalone: bool = False) -> None:
        self.is_on = False
        self.sources = sources
        self.calls = 0
        self._places = Places(sources)
        self._names = NameReader(ev.hashed if is_standalone else printable)
        self._is_standalone = is_standalone
        self._threads: dict[int, bool] = {}  # those that may make a call: is it a daemon?
        self._python_threads: set[int] = set()
        self._lock = threading.RLock()

    def open(self, path: Path, *first: ev.Event) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        self._file = os.open(path, flags, 0o666)
        self._lock = threading.RLock()
        self._ids: dict[Hashable, int] = {}
        self._definitions = self.calls = 0
        self._main = threading.main_thread().ident or 0
        self._threads.clear()
        self.is_on = True
        for event in first:
            self.write(event)
        for thread in threading.enumerate():
            if thread.ident and thread.ident != self._main:
                self.thread_started(thread.ident, thread.daemon)

    def write(self, event: ev.Event) -> None:
        # One unbuffered write: what has been written survives SIGKILL.
        if self.is_on:
            try:
                os.write(self._file, _encode(event) + b"\n")
            except OSError as error:
                self.is_on = False
                print(STOPPED, error, file=sys.stderr)
                # A full disk must not end a real job. Our own launcher would wait for ever, though.
                if not self._is_standalone:
                    os._exit(1)

    def start_here(self) -> None:
        """The caller is about to run the user's program. Its own stack is of no interest."""
        self._places.outermost = sys._getframe(1)

    def here(self) -> Place:
        return self._places.find(sys._getframe(1))[0]

    def note_names(self, call: int, place: Place, frame: FrameType | None) -> None:
        if values := self._names.read(place, frame):
            self.write(ev.Names(call, values))

    def place(self, frame: FrameType | None, in_backward: bool) -> tuple[Place, bool]:
        """Where a call comes from, and whether it continues a pass through the user's line."""
        place, frames = self._places.find(frame)
        if in_backward and not place.stack:
            # On a GPU, autograd works in a thread of its own while the user's thread waits.
            place, frames = self._places.find(sys._current_frames().get(self._main))
        if place.entry < 0:
            return place, False
        # One pass may make several calls. The library frame that the line called lives for
        # exactly one pass, so we mark it. Holding on to it would keep its tensors alive.
        entry = frames[place.entry]
        continues, entry.f_trace_lines = not entry.f_trace_lines, False
        return place, continues

    def thread(self, in_backward: bool = False) -> int:
        ident = threading.get_ident()
        if ident == self._main:
            return ev.MAIN_THREAD
        if ident not in self._python_threads:
            return ev.MAIN_THREAD if in_backward else ident
        if ident not in self._threads:
            self.thread_matters(ident, is_daemon=True)
        return ident

    def thread_started(self, ident: int, is_daemon: bool) -> None:
        self._python_threads.add(ident)
        if not is_daemon:  # Libraries leave many daemons about. One counts once it makes a call.
            self.thread_matters(ident, is_daemon=False)

    def thread_matters(self, ident: int, is_daemon: bool) -> None:
        with self._lock:
            self._threads[ident] = is_daemon
            self._write_threads()

    def thread_ended(self, ident: int) -> None:
        self._python_threads.discard(ident)
        with self._lock:
            if self._threads.pop(ident, None) is not None:
                self._write_threads()

    def _write_threads(self) -> None:
        helpers = tuple(ident for ident, is_daemon in self._threads.items() if not is_daemon)
        self.write(ev.Threads(helpers, tuple(self._threads.keys() - helpers)))

    def begin(
        self, given: Arguments, place: Place, name: str, continues: bool, thread: int, blocks: bool
    ) -> int:
        """Write down a call that is about to start, and return its number."""
        exception = sys.exception()
        handling = None if exception is None else self._handling(exception)
        key = (given, place.number, name, continues, handling, blocks)
        with self._lock:
            call_id = self._ids.get(key)
            if call_id is None:
                if len(self._ids) >= _MOST_DEFINITIONS:
                    self._ids.clear()
                call_id = self._ids[key] = self._definitions
                self._definitions += 1
                call = _call(given, place, name, continues, handling)
                # A batch of sends and receives may get a single handle, which is none of theirs.
                needs_wait = not blocks and place.is_direct and not name.startswith(("batch", "_"))
                self.write(ev.Define(call_id, replace(call, needs_wait=needs_wait)))
            self.write(ev.Begin(call_id, time.time(), thread, blocks))
            self.calls += 1
            return self.calls - 1

    def until_done(self, thread: int, wait: Callable[..., Result], *args: Any) -> Result:
        """Run the wait that the last `Begin` or `Wait` announced, and write how it ended."""
        try:
            result = wait(*args)
        except BaseException:
            self.write(ev.Done(time.time(), thread, failed=True))
            raise
        self.write(ev.Done(time.time(), thread))
        return result

    def _handling(self, exception: BaseException) -> ev.Error | None:
        is_clean_exit = isinstance(exception, SystemExit) and not exception.code
        if is_clean_exit or isinstance(exception, _CONTROL_FLOW):
            return None
        error = self.sources.error(exception)
        return error if error.stack else None  # else it is a library's own business


def _call(
    given: Arguments, place: Place, name: str, continues: bool, handling: ev.Error | None
) -> ev.Call:
    return ev.Call(
        op=given.op,
        group=given.group,
        name=name.format(op=given.op),
        stack=place.stack,
        blocks=place.blocks,
        dtype=str(given.dtype or "").removeprefix("torch."),
        shape=tuple(given.shape),
        peer=given.peer,
        reduce="" if given.reduce is None else REDUCE_OPS.get(given.reduce, str(given.reduce)),
        tag=given.tag,
        sends=given.sends,
        expects=given.expects,
        handling=handling,
        continues=continues,
        bounded=given.bounded,
        has_gaps=given.has_gaps,
    )
