"""The keeper: starts one launch's ranks, relays their output, and leaves nothing behind.

It may read a StandBy first. Then it reads a Job, ("stop", finished ranks), and None. If its input
ends or its owner dies first, it skips to the end. It writes ("keeping", ...), ("started", ...),
("output", ...), ("exit", ...) and ("stopped",), or ("error", ...).

A signal such as SIGTERM makes it stop the ranks and write ("signalled", name). The folder stays
until the owner is done or dead even then, because the owner may be reading results from it.
"""

import contextlib
import os
import pickle
import queue
import shutil
import threading
import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import IO, Any, NoReturn

import psutil

from ddplab._launcher import disk, interpreters, processes, spares, system
from ddplab._launcher.interpreters import Child
from ddplab._launcher.job import Folder, Job

_TO_FLUSH = 0.25  # seconds for a blocked rank to flush its files before it is killed
_TO_EXIT = 20.0  # for a finished rank's interpreter to shut down


@dataclass
class _Rank:
    process: psutil.Process
    control: int  # the rank's standard input. Closing it tells the rank that the run is over.
    outputs: list[int]
    is_gone: threading.Event = field(default_factory=threading.Event)


class _Keeper:
    def __init__(self, job: Job, ready: list[Child], reader: IO[bytes], writer: IO[bytes]) -> None:
        self._job, self._spares, self._reader, self._writer = job, ready, reader, writer
        self._lock = threading.Lock()
        self._orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._ranks: list[_Rank] = []
        self._relays: list[threading.Thread] = []
        self._is_stopping = False
        self._restore_signals = system.catch_ending_signals(
            lambda name: self._orders.put(("signalled", name))
        )

    def run(self) -> None:
        owner = psutil.Process(self._job.owner)
        try:
            folder = disk.make_folder(self._job)
        except OSError as error:
            self._send("error", error)
            return
        try:
            self._keep(folder, owner)
        except OSError as error:
            self._send("error", OSError(f"ddplab could not start the ranks: {error}"))
        finally:
            disk.remove_folder(folder)
            if self._job.part and not processes.is_alive(owner):
                # The owner was killed during a comparison, so nobody else will clean up after it.
                self._job.part.backups.close()
                shutil.rmtree(self._job.part.folder, ignore_errors=True)

    def _keep(self, folder: Folder, owner: psutil.Process) -> None:
        finished: Collection[int] = ()
        try:
            self._send("keeping", folder, os.getpid())
            self._start(folder)
            _spawn(self._listen)
            order = self._next_order(owner)
            if order and order[0] == "stop":
                finished = order[1]
        finally:
            self._stop(folder, finished)
        if order:
            # In a thread: the pipe may be full, and held open by a child of an owner that died.
            answer = ("stopped",) if order[0] == "stop" else order
            _spawn(self._send, *answer)
            while self._next_order(owner):
                pass

    def _start(self, folder: Folder) -> None:
        system.adopt_orphans()
        for rank in range(self._job.options.world_size):
            self._ranks.append(self._start_rank(folder, rank))
        self._send("started", [rank.process.pid for rank in self._ranks])
        for number, child in enumerate(self._ranks):  # Threads are safe once forking is done.
            _spawn(self._await_exit, number, child)
            for stream, pipe in enumerate(child.outputs):
                self._relays.append(_spawn(self._relay, number, stream, pipe))

    def _start_rank(self, folder: Folder, rank: int) -> _Rank:
        # One pipe keeps prints and errors in order. A script's are kept apart, for the shell.
        streams = 1 if self._job.function else 2
        if not self._job.options.fresh:
            return self._fork_rank(folder, rank, streams)
        spare = self._spares.pop() if self._spares else None
        child = spare or interpreters.start(self._job.environ, streams, {})
        interpreters.assign(child, folder.path, rank)
        return _Rank(*child)

    def _fork_rank(self, folder: Folder, rank: int, streams: int) -> _Rank:
        stdin, control = os.pipe()
        outputs, ends = zip(*(os.pipe() for _ in range(streams)), strict=True)
        pid = os.fork()
        if pid == 0:
            self._become_rank(folder, rank, (stdin, ends[0], ends[-1]), [control, *outputs])
        for pipe in (stdin, *ends):
            os.close(pipe)
        return _Rank(psutil.Process(pid), control, list(outputs))

    def _become_rank(
        self, folder: Folder, rank: int, standard: tuple[int, int, int], ours: list[int]
    ) -> NoReturn:
        try:
            self._restore_signals()
            from ddplab._launcher.rank import run_forked

            for number, pipe in enumerate(standard):
                os.dup2(pipe, number)
            siblings = [pipe for other in self._ranks for pipe in (other.control, *other.outputs)]
            for pipe in {*standard, *ours, *siblings, self._reader.fileno(), self._writer.fileno()}:
                os.close(pipe)
            run_forked(self._job, folder, rank)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _send(self, *message: object) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._writer.write(pickle.dumps(message))
            self._writer.flush()

    def _relay(self, rank: int, stream: int, pipe: int) -> None:
        while data := os.read(pipe, 1 << 16):
            self._send("output", rank, stream, data)

    def _await_exit(self, number: int, rank: _Rank) -> None:
        code = rank.process.wait()
        is_by_itself = not self._is_stopping
        rank.is_gone.set()
        if is_by_itself:
            self._send("exit", number, int(code or 0), time.time())

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._orders.put(pickle.load(self._reader))
        self._orders.put(None)

    def _next_order(self, owner: psutil.Process) -> Any:
        """The next order, or None if the owner is gone.

        We poll the owner, since its forked children may keep our input open after its death.
        """
        while processes.is_alive(owner):
            with contextlib.suppress(queue.Empty):
                return self._orders.get(timeout=0.2)
        return None

    def _stop(self, folder: Folder, finished: Collection[int]) -> None:
        self._is_stopping = True
        strays = [] if system.IS_LINUX else psutil.Process().children(recursive=True)
        unfinished = {n: rank for n, rank in enumerate(self._ranks) if n not in finished}
        for rank in unfinished.values():
            os.close(rank.control)
        _until(
            lambda: all(
                r.is_gone.is_set() or folder.flushed(n).exists() for n, r in unfinished.items()
            ),
            _TO_FLUSH,
        )
        # All are frozen before any dies, or the survivors would run their error handlers.
        doomed = [rank.process for rank in unfinished.values()]
        processes.each(doomed, psutil.Process.suspend)
        processes.each(doomed, psutil.Process.kill)

        for number in finished:
            os.close(self._ranks[number].control)
        if self._relays:
            _until(lambda: all(rank.is_gone.is_set() for rank in self._ranks), _TO_EXIT)
            late = [rank.process for rank in self._ranks if not rank.is_gone.is_set()]
            processes.each(late, psutil.Process.kill)
        processes.end_all(lambda: _descendants(strays))
        for relay in self._relays:
            relay.join(_TO_EXIT)


def _descendants(known: list[psutil.Process]) -> list[psutil.Process]:
    """DataLoader workers, and whatever else the ranks started."""
    if not system.may_have_descendants():
        return []
    return [*filter(psutil.Process.is_running, known), *psutil.Process().children(recursive=True)]


def _until(condition: Callable[[], bool], seconds: float) -> None:
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.001)


def _spawn(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def keep(reading: int, writing: int) -> NoReturn:
    status = 0
    try:
        with contextlib.suppress(EOFError, pickle.UnpicklingError, psutil.NoSuchProcess):
            reader, writer = open(reading, "rb"), open(writing, "wb")  # noqa: SIM115
            job, ready = pickle.load(reader), list[Child]()
            if isinstance(job, spares.StandBy):
                job, ready = spares.await_job(job, reader)
            try:
                if job:
                    _Keeper(job, ready, reader, writer).run()
            finally:
                spares.end(ready)  # those that did not become ranks, after an error
    except BaseException:
        status = 1  # The guard then looks for what we may have left.
        traceback.print_exc()
    if not system.IS_LINUX:  # Orphans that we could not adopt are still in our group.
        system.kill_group(os.getpid())
    os._exit(status)
