"""Runs one job from start to end, in the launching process."""

import collections
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ddplab._launcher import disk, standby, system
from ddplab._launcher.channel import GONE, Channel
from ddplab._launcher.crews import Crew, SpawnedCrew
from ddplab._launcher.job import Folder, Job
from ddplab._launcher.notebook import displays
from ddplab._launcher.output import Output
from ddplab._trace.errors import LaunchError
from ddplab._trace.report import Shown
from ddplab._trace.trace import Trace

_TO_CLEAR_AWAY = 60.0  # seconds that we wait for a keeper which says nothing


class Progress(Protocol):
    def output(self, rank: int, stream: int, text: str) -> None: ...

    def tick(self, trace: Trace) -> None: ...


@dataclass
class Outcome:
    trace: Trace
    outputs: list[str]
    results: list[object]
    shown: list[Shown]
    crews: list[SpawnedCrew]  # those that the script started
    crew: int  # whose trace this is: 0 for the ranks that we started, n for the script's n-th crew


class _KeeperLostError(LaunchError):
    pass


def supervise(job: Job, progress: Progress, load_result: Callable[[Path], object]) -> Outcome:
    """On an interrupt the outcome's trace says so, and the caller must raise it again."""
    disk.check_room(job)
    with _interrupts() as interrupted:
        try:
            return _Supervisor(job, progress, interrupted).run(load_result)
        except _KeeperLostError:  # before any rank had started, so nothing runs twice
            return _Supervisor(job, progress, interrupted).run(load_result)


@contextlib.contextmanager
def _interrupts() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into a flag, so the trace is never half updated. The second raises."""
    flag = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield flag
        return

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        flag.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield flag
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _Supervisor:
    def __init__(self, job: Job, progress: Progress, interrupted: threading.Event) -> None:
        self._job, self._progress, self._interrupted = job, progress, interrupted
        self._ours = Crew(job, job.options.world_size)
        self._spawned: list[SpawnedCrew] = []
        self._outputs: dict[int, Output] = collections.defaultdict(Output)
        self._folder: Folder | None = None
        # Kept for the new crew that replaces ours if the script starts its own ranks.
        self._exits_so_far: list[tuple[int, int, float]] = []
        self._keeper = 0
        self._heard = 0.0  # when the keeper last said anything
        self._channel = standby.take(job) or Channel(bool(job.options.fresh))
        self._channel.send(job)

    def run(self, load_result: Callable[[Path], object]) -> Outcome:
        results: list[object] = []
        shown: list[Shown] = []
        try:
            crew = self._watch()
            trace, outputs = crew.trace, [""] * len(crew.trace.ranks)
            trace.stopped_at = time.time()
            if self._folder and self._ours.pids:
                self._stop(crew)
                for rank, state in enumerate(trace.ranks):
                    outputs[rank], its = displays.collect(
                        crew.folder, rank, str(self._outputs[rank])
                    )
                    shown += its
                    disk.check_rank(self._folder, state, outputs[rank])
                if crew.has_succeeded:
                    results = [load_result(crew.folder.result(r)) for r in range(len(outputs))]
        finally:
            for one in (self._ours, *self._spawned):
                one.close()
            # A comparison restores the user's files next, so its ranks must be gone for certain.
            with system.signals_postponed() if self._job.part else contextlib.nullcontext():
                self._clear_away()
        if self._interrupted.is_set():
            trace.cutoff = "interrupt"
        for one in self._spawned:
            one.outputs = [str(self._outputs[rank]) for rank in range(one.plan.size)]
        number = [self._ours, *self._spawned].index(crew)
        return Outcome(trace, outputs, results, shown, self._spawned, number)

    def _watch(self) -> Crew:
        """Return the ranks whose state tells how the run ended."""
        start = time.monotonic()
        while not self._interrupted.is_set():
            # Poll often at first, for short runs. Then back off, to leave the cores to the ranks.
            is_behind = any(crew.is_behind for crew in (self._ours, *self._spawned))
            self._listen(0 if is_behind else min(0.002 + (time.monotonic() - start) / 50, 0.04))
            is_over = self._is_over(self._ours)
            if self._find_spawned():
                continue
            for crew in self._busy():
                if self._is_over(crew):
                    if not crew.has_succeeded:
                        return crew
                    crew.trace.stopped_at = time.time()
                    crew.release()
            busy = self._busy()
            self._progress.tick((busy[0] if busy else self._ours).trace)
            if is_over and busy and (cutoff := self._ours.trace.cutoff):
                busy[0].trace.cutoff, busy[0].trace.limit = cutoff, self._ours.trace.limit
                return busy[0]
            if is_over and not self._ours.has_succeeded:
                return self._ours
            if is_over and not busy:
                return self._spawned[-1] if self._spawned else self._ours
        return next(iter(self._busy()), self._ours)

    def _is_over(self, crew: Crew) -> bool:
        now, clock = time.monotonic(), time.time()
        has_news = crew.read()
        # A clock of 0 keeps waits from timing out while unread events may hold their ends.
        return crew.referee.is_over(now, 0.0 if crew.is_behind else clock, has_news)

    def _busy(self) -> list[SpawnedCrew]:
        return [crew for crew in self._spawned if not crew.is_released]

    def _find_spawned(self) -> bool:
        """Start to follow ranks that the script has started. True if the crews have changed.

        Our own crew then shrinks to rank 0, which runs the script. The others are held back.
        """
        if self._job.function or not (self._folder and self._ours.pids):
            return False
        if len(self._ours.trace.ranks) > 1 and self._folder.starts_its_own_ranks():
            everyone, self._ours = self._ours, Crew(self._job, 1)
            self._ours.pids = everyone.pids
            self._ours.exits = self._exits_so_far.copy()
            self._ours.open(self._folder)
            everyone.close()
            return True
        folder = self._folder.crew(len(self._spawned) + 1)
        if folder.path.exists():
            self._spawned.append(SpawnedCrew(self._job, folder, self._take_output))
            return True
        return False

    def _take_output(self, rank: int, stream: int, data: bytes) -> None:
        self._progress.output(rank, stream, self._outputs[rank].add(stream, data))

    def _listen(self, seconds: float) -> bool:
        """Take the keeper's messages for a while. True once it has stopped the ranks."""
        end = time.monotonic() + seconds
        while message := self._channel.receive(max(end - time.monotonic(), 0)):
            self._heard = time.monotonic()
            match message:
                case ("output", rank, stream, data):
                    self._take_output(rank, stream, data)
                case ("exit", rank, code, when):
                    self._exits_so_far.append((rank, code, when))
                    self._ours.exits.append((rank, code, when))
                case ("keeping", folder, keeper):
                    self._folder, self._keeper = folder, keeper
                case ("started", pids):
                    assert self._folder
                    self._ours.pids = dict(enumerate(pids))
                    self._ours.open(self._folder)
                case ("error", error):
                    raise error
                case ("stopped",):
                    return True
                case ("signalled", name):
                    raise LaunchError(
                        f"The process that keeps the ranks was killed by {name}, "
                        "so they were ended too."
                    )
                case _ if message is GONE:
                    raise self._without_keeper()
            if time.monotonic() > end + 0.02:
                break
        return False

    def _stop(self, crew: Crew) -> None:
        crew.request_stacks()
        for spawned in self._spawned:
            spawned.relay_output()
        ours = self._ours.trace.ranks
        self._channel.send(("stop", [rank for rank, state in enumerate(ours) if state.is_over]))
        self._heard = time.monotonic()
        while not self._listen(0.1):
            if time.monotonic() - self._heard > _TO_CLEAR_AWAY:  # A debugger holds it, say.
                system.kill_group(self._keeper)
                break
        self._ours.note_exits()
        crew.read_stacks()

    def _without_keeper(self) -> LaunchError:
        if self._folder is None:
            return _KeeperLostError(
                "ddplab's helper process died before it had started any rank. "
                "Check that `import torch` works in a new interpreter."
            )
        system.kill_group(self._keeper)  # in case its guard was killed too
        return LaunchError("The process that keeps the ranks was killed, so they were ended too.")

    def _clear_away(self) -> None:
        if self._folder is None:
            self._channel.close(0)
            return
        if not self._channel.close(_TO_CLEAR_AWAY):
            system.kill_group(self._keeper)
        disk.remove_folder(self._folder)  # It is still there if the keeper was killed.
