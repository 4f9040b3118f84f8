"""Signals and ends processes that descend from this one."""

import contextlib
from collections.abc import Callable, Iterable

import psutil

_TO_TERMINATE = 3.0  # seconds


def end_all(find: Callable[[], list[psutil.Process]]) -> None:
    """`find` is asked again after each round, since a process may start another as it goes."""
    # SIGTERM comes first, so that multiprocessing's tracker can remove the workers' semaphores.
    for end in (psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill):
        left = find()
        if not left:
            return
        each(left, end)
        psutil.wait_procs(left, _TO_TERMINATE)


def each(processes: Iterable[psutil.Process], act: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            act(process)


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def has_ended(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return not is_alive(psutil.Process(pid))
    return True
