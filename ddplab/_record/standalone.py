"""Recording under another launcher. A process gets its file when it makes a default group."""

import atexit
import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from ddplab._record import hooks
from ddplab._record.patching import patch
from ddplab._record.recorder import Recorder
from ddplab._record.sources import Sources
from ddplab._trace.events import Error, Finished, Header, Raised, Started
from ddplab._trace.files import FORMAT, STOPPED
from ddplab._trace.recordings import SUFFIX


def install() -> None:
    folder = Path(os.environ["DDPLAB_RECORD"])
    sources = Sources(own=(os.environ["DDPLAB_PROGRAM"],))
    recorder = Recorder(sources, is_standalone=True)

    def become_rank(rank: int, world_size: int, store: Any) -> None:
        # Ranks that share a store are one job. A store may outlive a restart, so we count too.
        job = store.compare_set("ddplab/job", "", uuid.uuid4().hex[:8]).decode()
        attempt = f"{job}-{store.add(f'ddplab/{rank}', 1)}"
        restart = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        header = Header(FORMAT, rank, world_size, attempt, restart, time.time())
        try:
            folder.mkdir(parents=True, exist_ok=True)
            recorder.open(folder / f"{attempt}-rank{rank}{SUFFIX}", header, Started(header.time))
        except OSError as error:
            print(STOPPED, error, file=sys.stderr)

    hooks.install(recorder, timeout=None).on_new_rank = become_rank
    _Ending(recorder).install()


class _Ending:
    """Writes how the process ends, whichever of Python's ways out it takes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._exit_status: Error | None = None

    def install(self) -> None:
        @patch("sys:excepthook")
        def noting_excepthook(
            excepthook: Any, kind: Any, error: BaseException, traceback: Any
        ) -> None:
            self._raised(error)
            excepthook(kind, error, traceback)

        @patch("sys:exit")
        def noting_exit(leave: Any, code: Any = None, /) -> Any:
            status = Error("SystemExit", str(code), self._recorder.here().stack)
            self._exit_status = status if code else None
            leave(code)

        @patch("multiprocessing.process:BaseProcess.run")
        def noting_run(run: Any, child: Any) -> None:
            try:
                run(child)
            except SystemExit as error:
                if error.code:  # torch's spawn turns the real exception into exit status 1.
                    self._raised(error.__context__ or error)
                raise
            except BaseException as error:
                self._raised(error)
                raise
            finally:
                self._finish()  # A forked child runs no exit handlers.

        atexit.register(self._finish)

    def _raised(self, error: BaseException) -> None:
        self._exit_status = None
        if not isinstance(error, KeyboardInterrupt):
            self._recorder.write(Raised(time.time(), self._recorder.sources.error(error)))
        else:  # Stopped from outside: the recording shows where it stood, and no ending.
            self._recorder.stop()

    def _finish(self) -> None:
        if self._exit_status:
            self._recorder.write(Raised(time.time(), self._exit_status))
        self._recorder.write(Finished(time.time()))
        self._recorder.stop()
