"""Recording under another launcher. A process gets its file when it makes a default group.

Writes how a recorded process ends, whichever of Python's ways out it takes.
"""

import atexit
import ctypes
import gc
import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ddplab._record import hooks
from ddplab._record.patching import patch
from ddplab._record.recorder import Recorder
from ddplab._record.sources import Sources
from ddplab._trace.events import Error, Finished, Header, Raised, Stack, Started
from ddplab._trace.files import FORMAT, RECORDING_SUFFIX, STOPPED


class Ending:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._has_raised = False
        self._last_exit: tuple[int, Stack] = 0, ()  # the exception's id, and where it was raised

    def install(self) -> None:
        @patch("sys:excepthook")
        def excepthook(original: Any, /, *args: Any) -> None:
            self._if_uncaught()
            original(*args)

        @patch("sys:exit")
        def exit_in_order(original: Any, /, *args: Any) -> None:
            try:
                original(*args)
            except SystemExit as error:  # Python 3.11 makes the object only if it is caught.
                self._last_exit = id(error), self._recorder.here().stack
                raise

        @patch("os:_exit")
        def exit_at_once(original: Any, status: int) -> None:
            if status and not self._has_raised:
                stack = self._recorder.here().stack
                self._recorder.write(Raised(time.time(), Error("SystemExit", str(status), stack)))
            self._finish()
            original(status)

        @patch("multiprocessing.process:BaseProcess.run")
        def run(original: Any, child: Any) -> None:
            try:
                original(child)
            except SystemExit as error:
                if error.code:  # torch's spawn turns the real exception into exit status 1.
                    self._raised(error.__context__ or error)
                raise
            except BaseException as error:
                self._raised(error)
                raise
            finally:
                self._finish()  # A forked child runs no exit handlers.

        self._watch_system_exit()
        atexit.register(self._at_exit)

    def _watch_system_exit(self) -> None:
        """Python has no hook for an uncaught SystemExit, and exit handlers are not told of it.

        But the interpreter reads the exception's `code` when no Python frame is left, and that
        happens at no other time. So we put a property in place of that attribute.
        """
        attribute = vars(SystemExit)["code"]

        def code(error: SystemExit) -> Any:
            status = attribute.__get__(error)
            if sys._getframe().f_back is None and status not in (None, 0):
                self._raised(error)
            return status

        (attributes,) = gc.get_referents(vars(SystemExit))  # the dict behind the read-only view
        attributes["code"] = property(code, attribute.__set__, attribute.__delete__)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))

    def _if_uncaught(self) -> None:
        """Record the last exception only if it reached the outermost frame.

        A program may call `sys.excepthook` itself and carry on, and pytest sets `sys.last_value`
        and carries on, so neither proves that the process is ending.
        """
        error = getattr(sys, "last_value", None)
        if error and error.__traceback__ and error.__traceback__.tb_frame.f_back is None:
            self._raised(error)

    def _raised(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._recorder.stop()  # The recording shows where it stood, and no ending.
        elif not self._has_raised and self._recorder.is_on:
            self._has_raised = True
            told = self._recorder.sources.error(error)
            if isinstance(error, SystemExit) and id(error) == self._last_exit[0]:
                told = replace(told, stack=self._last_exit[1])
            self._recorder.write(Raised(time.time(), told))

    def _at_exit(self) -> None:
        self._if_uncaught()  # if the program has its own hook
        self._finish()

    def _finish(self) -> None:
        self._recorder.write(Finished(time.time()))
        self._recorder.stop()


def install() -> None:
    folder = Path(os.environ["DDPLAB_RECORD"])
    libraries = tuple(filter(None, os.environ.get("DDPLAB_LIBRARIES", "").split(os.pathsep)))
    sources = Sources(own=(os.environ["DDPLAB_PROGRAM"],), libraries=libraries)
    recorder = Recorder(sources, is_standalone=True)

    def become_rank(rank: int, world_size: int, store: Any) -> None:
        try:
            # Ranks that share a store are one job. A store may outlive a restart, so each rank
            # also counts its own starts in it, which tells the attempts apart.
            job = store.compare_set("ddplab/job", "", uuid.uuid4().hex[:8]).decode()
            attempt = f"{job}-{store.add(f'ddplab/{rank}', 1)}"
            restart = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
            header = Header(FORMAT, rank, world_size, attempt, restart, time.time())
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f"{attempt}-rank{rank}{RECORDING_SUFFIX}"
            recorder.open(path, rank, world_size, header, Started(header.time))
        except (OSError, RuntimeError) as error:  # Not every kind of store can count.
            print(STOPPED, error, file=sys.stderr)

    hooks.install(recorder, timeout=None).on_new_rank = become_rank
    Ending(recorder).install()
