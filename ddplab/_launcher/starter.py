"""The process of a script that starts its own ranks. They are real children, and we follow them.

Each set of ranks, or crew, gets a folder like the launch's own. `crews` reads those folders in the
launching process.
"""

import _thread
import contextlib
import functools
import inspect
import multiprocessing.connection
import os
import time
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import msgspec
import torch.distributed as dist

from ddplab._launcher import processes, rendezvous, spawned
from ddplab._launcher.holding import Holding
from ddplab._launcher.job import MOST_RANKS, CannotFollowError, Folder, Job, Plan
from ddplab._launcher.starting_signs import is_a_launch, makes_a_group
from ddplab._record import private
from ddplab._record.patching import patch
from ddplab._record.recorder import Recorder

# Seconds that the script gets to collect a child's exit code before we ask for it. If two threads
# ask at the same time, one of them gets None.
_TO_BE_REAPED = 0.3


class Starter:
    def __init__(self, job: Job, folder: Folder, recorder: Recorder, holding: Holding) -> None:
        self._job, self._folder, self._holding = job, folder, holding
        self._pid = os.getpid()
        self._has_taken_over = False
        self._crews = self._size = 0
        self._crew: dict[BaseProcess, _Exit] = {}  # the processes of the latest crew
        self._is_spawning = False
        spawned.inherited[:] = [(job, recorder)]
        self._patch_spawn()
        self._patch_processes()
        self._refuse_subprocesses()

    def take_over(self) -> bool:
        """The script is about to start ranks. False if it is too late to follow them."""
        if os.getpid() != self._pid:
            return False
        if not self._has_taken_over and not dist.is_initialized():
            self._has_taken_over = self._holding.decide(starts_ranks=True)
            if self._has_taken_over and self._job.part:
                raise CannotFollowError("and a comparison needs a script that torchrun can start.")
            if self._has_taken_over:
                self._forget_torchrun()
        return self._has_taken_over

    def _forget_torchrun(self) -> None:
        for name in rendezvous.torchruns_variables(self._folder, 0, 1):
            os.environ.pop(name, None)
            if name in self._job.environ:
                os.environ[name] = self._job.environ[name]

    def _patch_spawn(self) -> None:
        @patch(
            "torch.multiprocessing.spawn:start_processes", "torch.multiprocessing:start_processes"
        )
        def start_processes(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self.take_over():
                return original(*args, **kwargs)
            bound = inspect.signature(original).bind(*args, **kwargs)
            self._open_crew(bound.arguments.get("nprocs", 1))
            # `live` runs inside torch's wrapper, so it sees an exception before that becomes text.
            bound.arguments["fn"] = functools.partial(spawned.live, bound.arguments["fn"])
            self._is_spawning = True
            try:
                return original(*bound.args, **bound.kwargs)
            finally:
                self._is_spawning = False

        @patch("multiprocessing.spawn:get_preparation_data")
        def prepare(original: Any, name: str) -> Any:
            return original(name) | {"ddplab": spawned.seat}  # read before the script is imported

        @patch(private.CREATE_GROUP)
        def create(original: Any, size: int, /, *args: Any, **kwargs: Any) -> Any:
            if self._crews and size > 1 and os.getpid() == self._pid:
                raise CannotFollowError("and is one of them itself, which `run` cannot follow.")
            return original(size, *args, **kwargs)

    def _patch_processes(self) -> None:
        @patch("multiprocessing.process:BaseProcess.start")
        def start(original: Any, process: Any) -> None:
            if not self._is_a_rank(process):
                original(process)
                return
            if not self._is_spawning:
                if len(self._crew) == self._size:
                    self._open_crew(self._job.options.world_size)
                process.run = functools.partial(spawned.live, type(process).run, process)
            crew = self._folder.crew(self._crews)
            seat = spawned.Seat(self._folder, crew, len(self._crew), self._size, self._is_spawning)
            spawned.seat[:] = [seat]
            try:
                original(process)
            finally:
                spawned.seat.clear()
            crew.pid(seat.rank).write_text(f"{process.pid}\n")
            self._crew[process] = _Exit(process, crew.exit(seat.rank))

        # Once one rank has died, spawn ends the others. We need to see where they are first.
        @patch("multiprocessing.process:BaseProcess.terminate")
        def terminate(original: Any, process: BaseProcess) -> None:
            if not (process in self._crew and any(one.poll() for one in self._crew.values())):
                original(process)

    def _is_a_rank(self, process: BaseProcess) -> bool:
        if os.getpid() != self._pid:
            return False
        return self._is_spawning or (makes_a_group(process, self._job.sources) and self.take_over())

    def _refuse_subprocesses(self) -> None:
        script = os.path.abspath(self._job.argv[0])

        @patch("subprocess:Popen.__init__")
        def start(original: Any, process: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
            words = args if isinstance(args, list | tuple) else str(args).split()
            if is_a_launch([*map(str, words)], script) and not dist.is_initialized():
                raise CannotFollowError("as subprocesses, which `run` cannot follow.")
            original(process, args, *rest, **kwargs)

    def _open_crew(self, size: int) -> None:
        if not 1 <= size <= MOST_RANKS:
            advice = " If it counts the GPUs, add --cpu." if size < 1 else ""
            raise CannotFollowError(f"but {size} of them, and not 1 to {MOST_RANKS}.{advice}")
        self._crews, self._size, self._crew = self._crews + 1, size, {}
        draft = Folder(self._folder.path / "draft")
        draft.path.mkdir()
        draft.plan.write_bytes(msgspec.json.encode(Plan(size, self._job.sources.here())))
        for rank in range(size):
            for file in (
                draft.events(rank),
                draft.stack(rank),
                *(draft.output(rank, n) for n in (0, 1)),
            ):
                file.touch()
        draft.path.rename(self._folder.crew(self._crews).path)


class _Exit:
    """Writes a rank's exit code to a file, since only the rank's parent can learn that code.

    The script may call `join()` and then close the `Process`, or exit at once. So we stand in front
    of the `poll` method through which multiprocessing collects the code, and write the file before
    the script goes on. The script may also never ask, because it is waiting for another rank. So a
    thread calls `poll` too, once the rank has ended.
    """

    def __init__(self, process: Any, file: Path) -> None:
        self._file = file
        self._ended_at: float | None = None
        handle = process._popen  # noqa: SLF001
        self._poll, handle.poll = handle.poll, self.poll
        _thread.start_new_thread(self._watch, (process.pid, process.sentinel))

    def poll(self, *args: Any) -> int | None:
        code: int | None = self._poll(*args)
        if code is not None:
            with contextlib.suppress(OSError), self._file.open("x") as file:  # only the first time
                file.write(f"{code} {self._ended_at or time.time()}\n")
        return code

    def _watch(self, pid: int, sentinel: int) -> None:
        # The sentinel is quicker, but a child of the rank may keep it open after the rank's end.
        while not (processes.has_ended(pid) or multiprocessing.connection.wait([sentinel], 0.1)):
            pass
        self._ended_at = time.time()
        time.sleep(_TO_BE_REAPED)
        self.poll()
