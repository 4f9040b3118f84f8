"""A crew is a set of ranks that run together, as the launching process sees them.

A launch has one crew that ddplab starts, and one more each time that a script starts its own ranks.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from ddplab._launcher import processes, stacks, system
from ddplab._launcher.job import Folder, Job, Plan
from ddplab._launcher.referee import Referee
from ddplab._launcher.stillness import Stillness
from ddplab._trace.errors import LaunchError
from ddplab._trace.events import Injected
from ddplab._trace.files import EventReader
from ddplab._trace.trace import Trace

_MOST_AT_ONCE = 1 << 20  # bytes of a rank's output
_TO_LEARN_THE_CODE = 5.0  # seconds from the end of a script's rank until we give up on its code


class Crew:
    def __init__(self, job: Job, size: int) -> None:
        self.trace = Trace(size)
        self.trace.faults = tuple(fault for fault in job.options.faults if fault.rank < size)
        self.trace.link = job.options.link
        self.pids: dict[int, int] = {}
        self.exits: list[tuple[int, int, float]] = []  # rank, code and time; not yet in the trace
        self.referee = Referee(self.trace, job.options, Stillness(self._written_if_asleep))
        self._sources = job.sources
        self._readers: list[EventReader] = []
        self._running: dict[int, int] = {}

    @property
    def is_behind(self) -> bool:
        return any(reader.is_behind for reader in self._readers)

    @property
    def has_succeeded(self) -> bool:
        return all(state.succeeded for state in self.trace.ranks)

    def open(self, folder: Folder) -> None:
        self.folder = folder
        self._readers = [EventReader(folder.events(r)) for r in range(len(self.trace.ranks))]

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
        self._readers = []

    def read(self) -> bool:
        """Add the ranks' new events and exits to the trace. True if there were any."""
        has_news = False
        for rank, reader in enumerate(self._readers):
            events = reader.read()
            self.trace.add(rank, events)
            has_news |= bool(events)
        if self.exits and not self.is_behind:
            self.note_exits()  # only now, after the last events of those ranks
            has_news = True
        return has_news

    def note_exits(self) -> None:
        for rank, code, when in self.exits:
            if rank < len(self.trace.ranks):
                self.trace.ranks[rank].exited(code, when)
        self.exits.clear()

    def _written_if_asleep(self, rank: int) -> int | None:
        return system.written_if_asleep(self.pids[rank]) if rank in self.pids else None

    def request_stacks(self) -> None:
        ranks = self.trace.ranks
        busy = [rank for rank, state in enumerate(ranks) if not (state.is_over or state.waits)]
        self._running = {rank: self.pids[rank] for rank in busy if rank in self.pids}
        # A rank cannot answer before it has started.
        stacks.request(self.folder, {r: p for r, p in self._running.items() if ranks[r].started})
        while self._running and self.read() and self.is_behind:
            pass

    def read_stacks(self) -> None:
        for rank, state in enumerate(self.trace.ranks):
            if rank in self._running or state.exit_code:
                state.stood = stacks.read(self.folder, rank, self._sources, crashed=state.is_over)
            for fault in state.all(Injected):
                if fault.seconds is None:  # SIGKILL leaves no stack, but we know where we sent it.
                    state.stood = fault.stack


class SpawnedCrew(Crew):
    """Ranks that the script started. Their output and exit codes come through files."""

    def __init__(
        self, job: Job, folder: Folder, on_output: Callable[[int, int, bytes], None]
    ) -> None:
        self.plan = msgspec.json.decode(folder.plan.read_bytes(), type=Plan)
        super().__init__(job, self.plan.size)
        self.open(folder)
        self.is_released = False
        self.outputs = [""] * self.plan.size  # by rank number, over all crews of the launch
        self._on_output = on_output
        self._ended_at: dict[int, float] = {}
        self._told = {(rank, stream): 0 for rank in range(self.plan.size) for stream in (0, 1)}

    def read(self) -> bool:
        for rank, state in enumerate(self.trace.ranks):
            if rank not in self.pids and (words := _words(self.folder.pid(rank))):
                self.pids[rank] = int(words[0])
            if not state.is_over and rank in self.pids:
                self._look_for_exit(rank)
        has_news = super().read()
        self.relay_output()
        return has_news

    def _look_for_exit(self, rank: int) -> None:
        if words := _words(self.folder.exit(rank)):
            self.exits.append((rank, int(words[0]), float(words[1])))
        elif processes.has_ended(self.pids[rank]) and not self.is_behind:
            now = time.monotonic()
            if now - self._ended_at.setdefault(rank, now) > _TO_LEARN_THE_CODE:
                raise LaunchError(
                    f"Rank {rank} has exited, but ddplab could not learn its exit code, so it "
                    "cannot tell whether the rank succeeded. Make the script wait for each rank "
                    "that it starts with `Process.join()`."
                )

    def relay_output(self) -> None:
        for (rank, stream), told in self._told.items():
            with self.folder.output(rank, stream).open("rb") as file:
                file.seek(told)
                while data := file.read(_MOST_AT_ONCE):
                    self._on_output(rank, stream, data)
                    self._told[rank, stream] += len(data)

    def release(self) -> None:
        """All have finished. Let them exit, so that the script goes on."""
        self.is_released = True
        self.folder.over.touch()
        self.close()


def _words(file: Path) -> list[str]:
    """The words of a one-line file, or none while the file is missing or half written."""
    with contextlib.suppress(FileNotFoundError):
        if (text := file.read_text()).endswith("\n"):
            return text.split()
    return []
