"""Follows a script that starts its own ranks, as with `mp.spawn`.

`ddplab run -n 2` starts the script twice, as torchrun would. But a script that starts its own
ranks must run only once, and we cannot tell the two kinds apart before they run. So:

1. `LaunchDetector` makes the other ranks wait before any module that might start processes, until
   rank 0 shows which kind of script this is. If rank 0 makes a process group, they go on. If
   rank 0 starts ranks, they stay blocked until the launch ends.
2. In rank 0, `SelfLaunchHooks` gives each group of new ranks a folder like the launch's own. The
   client finds that folder, and follows the group.
3. Each new rank is a real child of the script, and runs its function inside `run_rank`.
"""

import _thread
import contextlib
import functools
import inspect
import multiprocessing.connection
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import msgspec
import torch.distributed as dist

from ddplab._launcher import system
from ddplab._launcher.job import MOST_RANKS, CannotFollowError, Job
from ddplab._launcher.protocol import DDPLAB_LAUNCHES, SCRIPT_LAUNCHES, Folder, Plan
from ddplab._launcher.worker import lifecycle, rendezvous
from ddplab._launcher.worker.faults import EmulatedLink, Injector
from ddplab._launcher.worker.lifecycle import set_up_devices
from ddplab._launcher.worker.lightning import SPAWNING_STRATEGY
from ddplab._record import private
from ddplab._record.observers.lines import Lines
from ddplab._record.patching import patch
from ddplab._record.recorder import Recorder
from ddplab._record.sources import Sources
from ddplab._trace.events import Finished

_STARTERS = {"spawn", "start_processes", "Process", "notebook_launcher", "debug_launcher"}
_MAKE_A_GROUP = {"init_process_group", "init_device_mesh", "init_rpc"}
_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}


def may_start_ranks(code: CodeType) -> bool:
    names = _names_in(code)
    if "TCPStore" in names and not names & {"spawn", "start_processes"}:
        return False  # Rank 0 would wait for the others in a store that we do not see.
    constants = (value for one in _with_inner_codes(code) for value in one.co_consts)
    texts = (value for value in constants if isinstance(value, str))
    return bool(names & _STARTERS) or any(map(SPAWNING_STRATEGY.fullmatch, texts))


def makes_a_group(process: Any, sources: Sources) -> bool:
    """Whether the process's code, or user code that it refers to, may create a process group."""
    waiting = [type(process), getattr(process, "_target", None), *getattr(process, "_args", ())]
    seen: set[int] = set()
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, functools.partial):
            waiting += [item.func, *item.args]
        elif inspect.ismethod(item):
            waiting += [item.__func__, type(item.__self__)]
        elif isinstance(item, type):
            waiting += [member for base in item.__mro__ for member in vars(base).values()]
        elif isinstance(item, FunctionType) and sources.is_users(item.__code__.co_filename):
            names = _names_in(item.__code__)
            if names & _MAKE_A_GROUP:
                return True
            named = [item.__globals__.get(name) for name in names]
            modules = [vars(one) for one in named if isinstance(one, ModuleType)]
            waiting += [*named, *(module.get(name) for module in modules for name in names)]
    return False


def is_a_launch(command: list[str], script: str) -> bool:
    """Whether it runs a launcher, or the script itself again."""
    names = [word for word in command if not word.startswith("-")]
    if names and os.path.basename(names[0]).startswith("python"):
        names.pop(0)
        if names and os.path.abspath(names[0]) == script:
            return True
    return bool(names) and os.path.basename(names[0]) in _LAUNCHERS


def _names_in(code: CodeType) -> set[str]:
    return {name for one in _with_inner_codes(code) for name in one.co_names}


def _with_inner_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from _with_inner_codes(value)


class LaunchDetector:
    def __init__(self, job: Job, folder: Folder, rank: int) -> None:
        self.rank = rank
        self._folder, self._patience, self._pid = folder, job.options.timeout, os.getpid()
        self._has_waited = False

        @patch("importlib.machinery:SourceFileLoader.get_code")
        def get_code(original: Any, loader: SourceFileLoader, name: str) -> Any:
            code = original(loader, name)
            return self.before_running(code) if job.sources.is_users(loader.path) else code

        @patch(private.CREATE_STORE, private.CREATE_GROUP)
        def create(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._has_waited = True
            self.decide(starts_ranks=False)
            return original(*args, **kwargs)

    def decide(self, *, starts_ranks: bool) -> bool:
        """Return whether the script starts its own ranks. Rank 0's first call settles that.

        Any other rank that is about to start ranks waits here for rank 0's decision.
        """
        if self.rank == 0 and os.getpid() == self._pid and not self._decision():
            self._folder.who_launches.write_text(
                SCRIPT_LAUNCHES if starts_ranks else DDPLAB_LAUNCHES
            )
        elif self.rank != 0 and starts_ranks:
            self._wait(float("inf"))
        return self._folder.starts_its_own_ranks()

    def before_running(self, code: CodeType) -> CodeType:
        if self.rank != 0 and not self._has_waited and may_start_ranks(code):
            self._has_waited = True
            # The wait is limited, since rank 0 may be waiting for us in a way that we cannot see.
            self._wait(self._patience)
        return code

    def _wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not self._decision() and time.monotonic() < end:
            time.sleep(0.02)
        if self._folder.starts_its_own_ranks():
            threading.Event().wait()

    def _decision(self) -> str:
        return self._folder.who_launches.read_text() if self._folder.who_launches.exists() else ""


@dataclass
class Slot:
    """A rank's place in its worker group. Unpickling a Slot sets up a spawned rank."""

    launch: Folder
    group: Folder
    rank: int
    size: int
    is_size_known: bool  # True if the script gave `nprocs`. Otherwise the size comes from -n.

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_up_spawned_rank, (
            self.launch,
            self.group,
            self.rank,
            self.size,
            self.is_size_known,
        )


# A forked rank inherits these from its parent. A spawned rank gets them when it unpickles its Slot.
_inherited: list[tuple[Job, Recorder]] = []
_current_slot: list[Slot] = []


def _set_up_spawned_rank(
    launch: Folder, group: Folder, rank: int, size: int, is_size_known: bool
) -> None:
    """Install the hooks before the script is imported, since its first lines may ask for a GPU."""
    job = pickle.loads(launch.job.read_bytes())
    _current_slot[:] = [Slot(launch, group, rank, size, is_size_known)]
    _redirect_output(_current_slot[0])
    recorder, groups = lifecycle.install_hooks(job)
    set_up_devices(job, groups)
    _inherited[:] = [(job, recorder)]


def run_rank(function: Callable[..., object], /, *args: object) -> None:
    (job, recorder), slot = _inherited[0], _current_slot[0]
    _redirect_output(slot)
    rendezvous.use_our_store(slot.launch, slot.group.path.name, all_meet_first=False)
    group_sizes = _watch_the_group(slot)
    recorder.observers.drop(Lines, Injector, EmulatedLink)  # These belonged to the parent.
    lifecycle.start_recording(job, recorder, slot.group, slot.rank, slot.size)
    Lines(recorder).follow()
    has_raised = lifecycle.run(job, recorder, lambda: function(*args))

    private.get(private.JOIN_THREADS)()
    recorder.observers.tell("on_pause")
    sys.settrace(None)
    recorder.write(Finished(time.time()))
    recorder.stop()
    # Stay alive, so that a peer that waits for this rank really blocks.
    while (group_sizes or has_raised) and not slot.group.released.exists():
        time.sleep(0.02)


def _redirect_output(slot: Slot) -> None:
    for stream in (0, 1):
        with open(slot.group.output(slot.rank, stream), "ab") as file:
            os.dup2(file.fileno(), stream + 1)
    lifecycle.set_up_streams(slot.group, slot.rank)


def _watch_the_group(slot: Slot) -> list[int]:
    """Return a list to which the size of each new default group will be appended."""
    sizes: list[int] = []

    @patch(private.CREATE_GROUP)
    def create(
        original: Any, size: int, rank: int, members: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not members:
            if size != slot.size and (size > slot.size or not slot.is_size_known) and not sizes:
                raise CannotFollowError(_other_size(slot, size))
            sizes.append(size)
        return original(size, rank, members, *args, **kwargs)

    return sizes


def _other_size(slot: Slot, size: int) -> str:
    if slot.is_size_known:
        return (
            f"but only {slot.size} of them, for a group of {size}. The other ranks would be on "
            "other machines. Give the script the arguments for running on one machine."
        )
    return f"for a group of {size} and not {slot.size}. Pass -n {size}."


# Seconds that the script gets to collect a child's exit code before we ask for it. If two threads
# ask at the same time, one of them gets None.
_TO_BE_REAPED = 0.3


class SelfLaunchHooks:
    def __init__(
        self, job: Job, folder: Folder, recorder: Recorder, detector: LaunchDetector
    ) -> None:
        self._job, self._folder, self._detector = job, folder, detector
        self._pid = os.getpid()
        self._has_taken_over = False
        self._group_count = self._size = 0
        self._group: dict[BaseProcess, _Exit] = {}  # the processes of the latest group
        self._is_spawning = False
        _inherited[:] = [(job, recorder)]
        self._patch_spawn()
        self._patch_processes()
        self._refuse_subprocesses()

    def take_over(self) -> bool:
        """The script is about to start ranks. False if it is too late to follow them."""
        if os.getpid() != self._pid:
            return False
        if not self._has_taken_over and not dist.is_initialized():
            self._has_taken_over = self._detector.decide(starts_ranks=True)
            if self._has_taken_over:
                for plugin in self._job.plugins:
                    plugin.before_self_launch()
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
            self._open_group(bound.arguments.get("nprocs", 1))
            # torch turns a rank's exception into text. `run_rank` catches it before that.
            bound.arguments["fn"] = functools.partial(run_rank, bound.arguments["fn"])
            self._is_spawning = True
            try:
                return original(*bound.args, **bound.kwargs)
            finally:
                self._is_spawning = False

        @patch("multiprocessing.spawn:get_preparation_data")
        def prepare(original: Any, name: str) -> Any:
            # The child unpickles this before it imports the script.
            return original(name) | {"ddplab": _current_slot}

        @patch(private.CREATE_GROUP)
        def create(original: Any, size: int, /, *args: Any, **kwargs: Any) -> Any:
            if self._group_count and size > 1 and os.getpid() == self._pid:
                raise CannotFollowError(
                    "and acts as one of those ranks itself. `ddplab run` cannot follow that."
                )
            return original(size, *args, **kwargs)

    def _patch_processes(self) -> None:
        @patch("multiprocessing.process:BaseProcess.start")
        def start(original: Any, process: Any) -> None:
            if not self._is_a_rank(process):
                original(process)
                return
            if not self._is_spawning:
                if len(self._group) == self._size:
                    self._open_group(self._job.options.world_size)
                process.run = functools.partial(run_rank, type(process).run, process)
            group = self._folder.worker_group(self._group_count)
            slot = Slot(self._folder, group, len(self._group), self._size, self._is_spawning)
            _current_slot[:] = [slot]
            try:
                original(process)
            finally:
                _current_slot.clear()
            group.pid(slot.rank).write_text(f"{process.pid}\n")
            self._group[process] = _Exit(process, group.exit(slot.rank))

        # Once one rank has died, spawn ends the others. We need to see where they are first.
        @patch("multiprocessing.process:BaseProcess.terminate")
        def terminate(original: Any, process: BaseProcess) -> None:
            if not (process in self._group and any(one.poll() for one in self._group.values())):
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
                raise CannotFollowError("as subprocesses. `ddplab run` cannot follow those.")
            original(process, args, *rest, **kwargs)

    def _open_group(self, size: int) -> None:
        if not 1 <= size <= MOST_RANKS:
            advice = " If the script counts the GPUs, add --cpu." if size < 1 else ""
            raise CannotFollowError(
                f"but it starts {size} of them, and ddplab can run only 1 to {MOST_RANKS}.{advice}"
            )
        self._group_count, self._size, self._group = self._group_count + 1, size, {}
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
        draft.path.rename(self._folder.worker_group(self._group_count).path)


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
        while not (system.has_ended(pid) or multiprocessing.connection.wait([sentinel], 0.1)):
            pass
        self._ended_at = time.time()
        time.sleep(_TO_BE_REAPED)
        self.poll()
