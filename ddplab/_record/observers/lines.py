"""Which of the user's lines the main thread runs, so that a report can say where ranks parted.

Python calls `on_call` for every function and `on_line` for each line of the user's, so both do as
little as they can. A loop runs the same lines between two calls again and again, and such a
stretch is written out only once.
"""

import functools
import linecache
import os
import sys
import threading
from array import array
from types import CodeType, FrameType
from typing import Any

from ddplab._record.observers import Observer
from ddplab._record.patching import never_compile
from ddplab._record.recorder import CONTROL_FLOW, Recorder
from ddplab._record.sources import printable
from ddplab._trace import events as ev

# Tracing a line costs more than running a simple one. After this many lines without a call to
# torch.distributed, tracing is off until the next such call.
_LONGEST_STRETCH = 50_000
_MOST_ENTRIES = 10_000_000  # in all distinct stretches


class Lines(Observer):
    sees = "which lines ran"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._is_users = functools.cache(recorder.sources.is_users)
        self._entries: list[int] = []
        self._stretches: dict[bytes, int] = {}
        self._room = _MOST_ENTRIES
        self._marks: dict[int, int] = {}  # by the id() of a code object
        self._codes: list[CodeType] = []  # kept alive, so that their ids are not reused
        self._written = 0  # how many of the codes are in the rank's file
        self._files: set[str] = set()
        self._is_looking_away = False
        self._error: Exception | None = None
        self._on_call, self._on_line = self._tracers()

    def follow(self) -> None:
        if sys.gettrace() is None:  # Never displace a debugger or coverage.py.
            self._recorder.observers.add(self)
            sys.settrace(self._on_call)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._stop)

    def on_pause(self) -> None:
        # On a GPU, autograd's thread makes calls while the main one waits.
        is_main = threading.get_ident() == self._recorder.threads.main
        if is_main and sys.gettrace() is not self._on_call:
            self._catch_up()
        if self._entries:
            self._write()

    def _tracers(self) -> tuple[Any, Any]:
        entries, append, is_users = self._entries, self._entries.append, self._is_users

        def on_call(frame: FrameType, event: str, _: object) -> Any:
            try:
                if is_users(frame.f_code.co_filename):
                    append(self._mark(frame.f_code))
                    return on_line
            except Exception as error:  # Python would raise it in the user's program.
                self._error = error.with_traceback(None)
                sys.settrace(None)
            return None

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "line":
                append(frame.f_lineno)
                if len(entries) > _LONGEST_STRETCH:
                    self._is_looking_away = True
                    self._stop()
            elif event == "return":
                append(ev.LEFT)
            elif event == "exception" and not issubclass(argument[0], CONTROL_FLOW):
                append(ev.RAISED)
            return on_line

        return never_compile(on_call), never_compile(on_line)

    def _mark(self, code: CodeType) -> int:
        if id(code) not in self._marks:
            self._marks[id(code)] = ev.ENTERED - len(self._codes)
            self._codes.append(code)
        return self._marks[id(code)]

    def _stop(self) -> None:
        if sys.gettrace() is self._on_call:
            sys.settrace(None)

    def _catch_up(self) -> None:
        """Lines were missed. Say so and, unless the program traces itself, go on from here."""
        self._entries.append(ev.UNSEEN)
        if self._error:
            self._recorder.lose(self.sees, self._error)
        if not self._is_looking_away or sys.gettrace() is not None:
            return
        frames, frame = [], sys._getframe().f_back
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        for frame in reversed(frames):
            if self._is_users(frame.f_code.co_filename):
                self._entries.extend([self._mark(frame.f_code), frame.f_lineno or 1])
                frame.f_trace = self._on_line
        self._is_looking_away = False
        sys.settrace(self._on_call)

    def _write(self) -> None:
        stretch = array("i", self._entries).tobytes()
        if stretch not in self._stretches:
            self._room -= len(self._entries)
            if self._room < 0:
                self._stop()
            self._stretches[stretch] = len(self._stretches)
            self._write_codes()
            self._recorder.write(ev.Stretch(self._entries))
        self._recorder.write(ev.Ran(self._stretches[stretch], self._recorder.calls))
        self._entries.clear()

    def _write_codes(self) -> None:
        for code in self._codes[self._written :]:
            path = code.co_filename
            file = printable(self._recorder.sources.names.get(path, path))
            if file not in self._files:
                self._files.add(file)
                self._recorder.write(ev.Source(file, [*map(printable, linecache.getlines(path))]))
            self._recorder.write(ev.Code(file, code.co_firstlineno, code.co_name))
        self._written = len(self._codes)
