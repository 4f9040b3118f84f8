"""Turns what the hooks see into events, and appends them to the rank's file.

The threads of a rank. It is not stuck while another of them could still make a call.
"""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from ddplab._record import private
from ddplab._record.call_sites import Place, Places
from ddplab._record.observers import Observers
from ddplab._record.operators import REDUCE_OPS, Arguments
from ddplab._record.patching import patch
from ddplab._record.sources import Sources
from ddplab._trace import events as ev
from ddplab._trace.events import name_of
from ddplab._trace.files import STOPPED


class Threads:
    def __init__(self, write: Callable[[ev.Event], None]) -> None:
        self.main = 0
        self.is_on = False
        self._write = write
        self._may_call: dict[int, bool] = {}  # for each such thread, whether it is a daemon
        self._pythons: set[int] = set()  # the threads that Python started, and not C++
        self._users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def install(self, sources: Sources) -> None:
        @patch("threading:Thread.start")
        def start(original: Any, thread: threading.Thread) -> None:
            # It is the user's if their line starts it, or if it runs a function of theirs.
            functions = thread.run, getattr(thread, "_target", None)
            codes = [sys._getframe(2).f_code, *(getattr(f, "__code__", None) for f in functions)]
            if any(isinstance(c, CodeType) and sources.is_users(c.co_filename) for c in codes):
                self._users.add(thread)
            original(thread)

        @patch(private.RUN_THREAD)
        def run(original: Any, thread: threading.Thread) -> None:
            if self.is_on:  # It is off in a forked child, where the lock may be held for ever.
                self._started(threading.get_ident(), thread)
            try:
                original(thread)
            finally:
                if self.is_on:
                    self._ended(threading.get_ident())

    def start(self) -> None:
        self.main, self.is_on = threading.main_thread().ident or 0, True
        self._lock = threading.RLock()
        self._may_call.clear()
        for thread in threading.enumerate():
            if thread.ident and thread.ident != self.main:
                self._started(thread.ident, thread)

    def current(self, in_backward: bool = False) -> int:
        """The thread that is making a call. On a GPU, autograd's stands in for the main one."""
        ident = threading.get_ident()
        if ident == self.main:
            return ev.MAIN_THREAD
        if ident not in self._pythons:
            return ev.MAIN_THREAD if in_backward else ident
        if ident not in self._may_call:
            self._count(ident, is_daemon=True)
        return ident

    def _started(self, ident: int, thread: threading.Thread) -> None:
        self._pythons.add(ident)
        # Libraries leave many daemons about. One of theirs counts only once it makes a call.
        if not thread.daemon or thread in self._users:
            self._count(ident, thread.daemon)

    def _count(self, ident: int, is_daemon: bool) -> None:
        with self._lock:
            self._may_call[ident] = is_daemon
            self._announce()

    def _ended(self, ident: int) -> None:
        self._pythons.discard(ident)
        with self._lock:
            if self._may_call.pop(ident, None) is not None:
                self._announce()

    def _announce(self) -> None:
        helpers = tuple(ident for ident, is_daemon in self._may_call.items() if not is_daemon)
        self._write(ev.Threads(helpers, tuple(self._may_call.keys() - helpers)))


Result = TypeVar("Result")
Source = tuple[ev.Origin, str]  # as Call.origin and Call.via
_encode = msgspec.json.Encoder().encode
CONTROL_FLOW = (StopIteration, StopAsyncIteration, GeneratorExit)
_MOST_DEFINITIONS = 10_000  # remembered at once, for programs whose shapes never repeat


class Recorder:
    def __init__(self, sources: Sources, *, is_standalone: bool = False) -> None:
        self.is_on = False
        self.sources = sources
        self.calls = 0
        self.blocked = 0.0  # seconds for which the main thread has waited in calls
        self._blocked_since: float | None = None
        self._places = Places(sources)
        self.is_standalone = is_standalone
        self.observers = Observers(self.lose)
        self.threads = Threads(self.write)
        self._losses: list[ev.Lost] = []

    def open(self, path: Path, rank: int, world_size: int, *first: ev.Event) -> None:
        self.identity = rank, world_size
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        self._file = os.open(path, flags, 0o666)
        self._lock = threading.RLock()
        self._ids: dict[Hashable, int] = {}
        self._definitions = self.calls = 0
        self.is_on = True
        for event in (*first, *self._losses):
            self.write(event)
        self.threads.start()

    def stop(self) -> None:
        self.is_on = self.threads.is_on = False

    def lose(self, what: str, error: Exception, *, missed_calls: bool = False) -> None:
        """A part of ddplab has failed. The job goes on, and its report says what was not seen."""
        loss = ev.Lost(what, str(self.sources.error(error)).partition("\n")[0][:200], missed_calls)
        if any(known.what == what for known in self._losses):
            return
        self._losses.append(loss)
        self.write(loss)
        if self.is_standalone:  # Nobody may look at the recording until it is too late.
            print(f"ddplab cannot see {what} ({loss.reason}).", file=sys.stderr)

    def write(self, event: ev.Event) -> None:
        # One unbuffered write: what has been written survives SIGKILL.
        if self.is_on:
            try:
                line = _encode(event) + b"\n"
                if (written := os.write(self._file, line)) < len(line):
                    os.write(self._file, line[written:])  # On a full disk, this one raises.
            except OSError as error:
                self.stop()
                print(STOPPED, error, file=sys.stderr)
                # A full disk must not end a real job. Our own launcher would wait for ever, though.
                if not self.is_standalone:
                    os._exit(1)

    def start_here(self) -> None:
        """The caller is about to run the user's program. Its own stack is of no interest."""
        self._places.outermost = sys._getframe(1)

    def here(self) -> Place:
        return self._places.find(sys._getframe(1))[0]

    def place(self, frame: FrameType | None, in_backward: bool) -> tuple[Place, bool]:
        """Where a call comes from, and whether it continues a pass through the user's line."""
        place, frames = self._places.find(frame)
        if in_backward and not place.stack:
            # On a GPU, autograd works in a thread of its own while the user's thread waits.
            place, frames = self._places.find(sys._current_frames().get(self.threads.main))
        if place.entry < 0:
            return place, False
        # One pass may make several calls. The library frame that the line called lives for
        # exactly one pass, so we mark it by clearing its `f_trace_lines`, which starts as True.
        # Holding on to the frame instead would keep its tensors alive.
        entry = frames[place.entry]
        continues = not entry.f_trace_lines
        entry.f_trace_lines = False
        return place, continues

    def begin(
        self,
        given: Arguments,
        place: Place,
        source: Source,
        continues: bool,
        thread: int,
        blocks: bool,
    ) -> int:
        """Write down a call that is about to start, and return its number."""
        exception = sys.exception()
        handling = None if exception is None else self._handling(exception)
        in_thread = thread != ev.MAIN_THREAD
        key = (given, place.number, source, continues, handling, blocks, in_thread)
        if not in_thread:
            self.observers.tell("on_pause")
        self.observers.tell("on_before_call", given.op, place.stack)
        with self._lock:
            call_id = self._ids.get(key)
            if call_id is None:
                if len(self._ids) >= _MOST_DEFINITIONS:
                    self._ids.clear()
                call_id = self._ids[key] = self._definitions
                self._definitions += 1
                call = _call(given, place, source, continues, handling)
                # A batch of sends and receives may get a single handle, which is none of theirs.
                needs_wait = (
                    not blocks and place.is_direct and not call.via.startswith(("batch", "_"))
                )
                self.write(
                    ev.Define(call_id, replace(call, needs_wait=needs_wait, in_thread=in_thread))
                )
            self.write(ev.Begin(call_id, now := time.time(), thread, blocks))
            if blocks and not in_thread:
                self._blocked_since = now
            self.calls += 1
            return self.calls - 1

    def wait(self, calls: tuple[int, ...], thread: int, bounded: bool = False) -> None:
        """Write down that a thread is about to wait for asynchronous calls."""
        if thread == ev.MAIN_THREAD:
            self.observers.tell("on_pause")
            self._blocked_since = time.time()
        self.write(ev.Wait(calls, time.time(), thread, bounded))

    def done(self, thread: int, failed: bool = False, source: int | None = None) -> None:
        self.write(ev.Done(now := time.time(), thread, failed, source))
        if thread == ev.MAIN_THREAD and self._blocked_since is not None:
            self.blocked += now - self._blocked_since
            self._blocked_since = None

    def until_done(self, thread: int, wait: Callable[..., Result], *args: Any) -> Result:
        """Run the wait that the last `Begin` or `Wait` announced, and write how it ended."""
        try:
            result = wait(*args)
        except BaseException:
            self.done(thread, failed=True)
            raise
        self.done(thread)
        return result

    def _handling(self, exception: BaseException) -> ev.Error | None:
        is_clean_exit = isinstance(exception, SystemExit) and not exception.code
        if is_clean_exit or isinstance(exception, CONTROL_FLOW):
            return None
        error = self.sources.error(exception)
        return error if error.stack else None  # Without a user's frame, it is internal.


def _call(
    given: Arguments, place: Place, source: Source, continues: bool, handling: ev.Error | None
) -> ev.Call:
    return ev.Call(
        op=given.op,
        group=given.group,
        name=name_of(given.op, *source),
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
        origin=source[0],
        via=source[1],
        in_layer=place.in_layer,
    )
