"""Operating-system calls for processes, signals, scheduling and memory, and their fallbacks.

Other modules test `IS_LINUX` and `CAN_FORK`, and a few make a small platform check of their own.
The fork server and the guard run only on Linux. The code for macOS and Windows has not been run.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil

IS_LINUX = sys.platform == "linux"
CAN_FORK = IS_LINUX  # safely, with torch loaded

# A process that has not registered for this signal ignores it, and few programs use it.
_STACK_SIGNAL: int | None = getattr(signal, "SIGURG", None)
# What schedulers, terminals and people send to end a job, or to warn it of its end.
_ENDING_SIGNALS = ("SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MADV_COLLAPSE = 25


def detached() -> dict[str, Any]:
    """Popen options for a process that Ctrl-C, or the death of our group, does not reach."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def become(command: list[str]) -> NoReturn:
    """Replace this process with the command, so that a launcher's signals reach the command."""
    if sys.platform == "win32":
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def loopback_interface() -> str | None:
    """Gloo listens on the host name's address unless it is given an interface."""
    names = {name for _, name in socket.if_nameindex()}
    return next((name for name in ("lo", "lo0") if name in names), None)


def loopback_variables() -> dict[str, str]:
    """The environment variables that keep gloo, NCCL and RPC on the loopback interface."""
    interface = loopback_interface()
    backends = ("GLOO", "NCCL", "TP")
    return {f"{backend}_SOCKET_IFNAME": interface for backend in backends} if interface else {}


def adopt_orphans() -> None:
    """Become the parent of whatever a dead rank leaves behind, so that we can find it."""
    if IS_LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def catch_ending_signals(note: Callable[[str], None]) -> Callable[[], None]:
    """Have `note` called with the signal's name instead. Returns a function that undoes this."""
    before = {}
    for name in _ENDING_SIGNALS:
        number = getattr(signal, name, None)
        # A signal that is ignored, as under nohup, stays so: our children inherit that.
        if number and signal.getsignal(number) not in (signal.SIG_IGN, None):
            before[number] = signal.signal(number, lambda got, _: note(signal.Signals(got).name))

    def undo() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    return undo


@contextlib.contextmanager
def signals_postponed() -> Iterator[None]:
    """Let the block finish before Ctrl-C, SIGTERM or a similar signal takes effect."""
    caught: list[str] = []
    undo = catch_ending_signals(caught.append) if _can_handle_signals() else lambda: None
    try:
        yield
    finally:
        undo()
        if caught:
            signal.raise_signal(signal.Signals[caught[0]])


@contextlib.contextmanager
def clean_up_before_dying() -> Iterator[None]:
    """Let the `finally` clauses in the block run before a signal such as SIGTERM kills us."""
    caught: list[int] = []

    def unwind(number: int, _: object) -> None:
        caught.append(number)
        if len(caught) == 1:
            raise SystemExit(128 + number)

    known = [getattr(signal, name) for name in _ENDING_SIGNALS if hasattr(signal, name)]
    deadly = [n for n in known if _can_handle_signals() and signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in deadly:
            signal.signal(number, unwind)
        yield
    finally:
        for number in deadly:
            signal.signal(number, signal.SIG_DFL)
        if caught:
            signal.raise_signal(caught[0])


def _can_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def wake(child: subprocess.Popen[bytes]) -> None:
    """Let a child of ours go on if it was stopped. One that runs does not notice."""
    if sys.platform != "win32":
        child.send_signal(signal.SIGCONT)


def wake_when_orphaned() -> None:
    """If we are stopped when our parent dies, nobody else would let us go on and exit."""
    if IS_LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT), 0, 0, 0)


def may_have_descendants() -> bool:
    """False if we surely have no child, which saves reading the whole process table.

    It reaps dead children, so call it only once the ranks' exit codes have been collected.
    """
    try:
        while IS_LINUX and os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill_group(leader: int) -> None:
    """Kill the process group of a keeper that we started."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def wait_for_turns() -> None:
    """When a thread of this process wakes, let it wait for a core rather than take one.

    Where ranks outnumber cores, a rank that sends would lose its core to the rank that it wakes,
    while it holds a lock for which gloo's own thread then spins.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def use_huge_pages() -> None:
    """Move our memory into huge pages, so that a fork has far fewer to share and to give back.

    It needs Linux 6.1, and huge pages to spare. Otherwise the kernel declines, and nothing changes.
    """
    madvise = ctypes.CDLL(None).madvise
    with contextlib.suppress(AttributeError, OSError, psutil.Error):  # /proc may show no maps.
        for region in psutil.Process().memory_maps(grouped=False):
            if region.path in ("[anon]", "[heap]") and region.anonymous:
                start = int(region.addr.partition("-")[0], 16)
                madvise(ctypes.c_void_p(start), ctypes.c_size_t(region.size), _MADV_COLLAPSE)


def written_if_asleep(pid: int) -> int | None:
    """How many bytes a process has written, to sockets too. None if a thread of it can run.

    Only Linux can tell. Elsewhere, every process counts as asleep with nothing written.
    """
    if not IS_LINUX:
        return 0
    try:
        tasks = Path(f"/proc/{pid}/task").iterdir()
        states = [(task / "stat").read_bytes().rpartition(b")")[2][1:2] for task in tasks]
        return psutil.Process(pid).io_counters().write_chars if set(states) == {b"S"} else None
    except (OSError, psutil.Error):
        return None


def dump_stack_on_request(file: int) -> None:
    """faulthandler needs no thread and no GIL, so it answers even in a deadlock."""
    if _STACK_SIGNAL is not None:
        faulthandler.register(_STACK_SIGNAL, file, all_threads=True)


def request_stack(pid: int) -> bool:
    if _STACK_SIGNAL is None:
        return False
    try:
        os.kill(pid, _STACK_SIGNAL)
    except ProcessLookupError:
        return False
    return True


def flush_c_streams() -> None:
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)
