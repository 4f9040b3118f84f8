"""What launchers say of how their processes ended.

What a launcher's summary adds: who ended first, and how.
"""

import re
from dataclasses import dataclass

from ddplab._diagnose.rules import rank_failed
from ddplab._logs.clue import Clue, Weight
from ddplab._logs.reading import MOST_RANKS, Position, Window
from ddplab._trace import words
from ddplab._trace.findings import Finding, Site

# Linux's numbers, whatever machine reads the log.
SIGNALS = {1: "SIGHUP", 2: "SIGINT", 4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE"}
SIGNALS |= {9: "SIGKILL", 11: "SIGSEGV", 15: "SIGTERM"}
_NUMBERS = {name: number for number, name in SIGNALS.items()}
_NUMBERS |= {"Aborted": 6, "Bus error": 7, "Killed": 9, "Segmentation fault": 11, "Terminated": 15}

_CODE, _PID = r"(?P<code>-?\d{1,10})", r"(?P<pid>\d{1,9})"
_RANK, _LOCAL = r"(?P<rank>\d{1,6})", r"(?P<local>\d{1,6})"
_NAMED = f"(?P<signal>{'|'.join(_NUMBERS)})"
_SUMMARY = re.compile(
    rf"rank\s{{0,9}}: {_RANK} \(local_rank: {_LOCAL}\)[^()]{{0,200}}?"
    rf"exitcode\s{{0,9}}: {_CODE} \(pid: {_PID}\)"
)
# Each of these names the first process that its launcher saw fail.
_FIRST = {
    "torchrun": rf"failed \(exitcode: {_CODE}\)(?:\slocal_rank: {_LOCAL}(?: \(pid: {_PID}\))?)?",
    "mp.spawn": rf"process {_LOCAL} terminated with (?:signal {_NAMED}|exit code {_CODE})",
    "Lightning": rf"\[rank: {_RANK}\] Child process with PID \d+ terminated with code {_CODE}",
    "DeepSpeed": rf"exits with return code = {_CODE}",
    "mpirun": rf"process rank {_RANK} with PID .{{1,99}}? exited on signal (?P<number>\d\d?)",
    "srun": r"srun: error: \S{1,99} tasks? \S{1,99} "
    rf"(?:{_NAMED}|Exited with exit code {_CODE})",
    "subprocess": r"Command '\['[^']{0,300}python[\d.]{0,5}',.{0,6000}?\]' "
    rf"(?:died with <Signals\.{_NAMED}|returned non-zero exit status {_CODE})",
}
_ROOT_CAUSE = "Root Cause (first observed failure)"
_CLOSED = re.compile(r"Sending process (\d{1,9}) closing signal")


@dataclass
class Exit:
    launcher: str
    code: int  # negative for a signal
    position: Position
    is_first: bool
    rank: int | None = None
    local_rank: int | None = None
    pid: int | None = None


class Exits:
    def __init__(self) -> None:
        self._exits: dict[object, Exit] = {}
        self._closed: set[int] = set()

    @property
    def by_themselves(self) -> list[Exit]:
        """The exits that the launcher did not cause. Those that it saw fail first come first."""
        exits = [e for e in self._exits.values() if e.is_first or e.pid not in self._closed]
        return sorted(exits, key=lambda exit: (not exit.is_first, exit.position))

    def read(self, window: Window) -> None:
        self._closed.update(int(found[1]) for found in window.find(_CLOSED))
        for launcher, pattern in _FIRST.items():
            for found in window.find(re.compile(pattern)):
                self._add(launcher, window, found, is_first=True)
        if "local_rank" not in window.text:
            return
        for found in window.find(_SUMMARY):
            above = window.text[max(found.start() - 800, 0) : found.start()]
            self._add("torchrun", window, found, _ROOT_CAUSE in above.rpartition("exitcode")[2])

    def _add(self, launcher: str, window: Window, found: re.Match[str], is_first: bool) -> None:
        given = {name: text for name, text in found.groupdict().items() if text}
        numbers = {name: int(text) for name, text in given.items() if name != "signal"}
        code = numbers.get("code") or -_NUMBERS.get(
            given.get("signal", ""), numbers.get("number", 0)
        )
        rank, local, pid = map(numbers.get, ("rank", "local", "pid"))
        if code and (rank or 0) < MOST_RANKS:
            new = Exit(launcher, code, window.position(found.start()), is_first, rank, local, pid)
            exit = self._exits.setdefault((launcher, code, local, pid), new)
            exit.is_first |= is_first
            exit.rank = exit.rank if rank is None else rank


_CRASH = (
    "Native code crashed: torch, an extension or a library beneath them. Python then prints "
    "no traceback.",
    "run with PYTHONFAULTHANDLER=1, which shows the line, and check that the library there was "
    "built for this torch and CUDA.",
)
_OWN_SIGNALS = {  # why, and the fix
    "SIGKILL": (
        "Something outside the process sent it, so there is no traceback. Most often that is the "
        "system, when main memory (RAM, not the GPU's) runs out.",
        "confirm it in `dmesg` or the scheduler's log. Then ask for more memory or use less: "
        "every rank may load its own copy of the model and the data.",
    ),
    "SIGBUS": (
        "A process gets this when memory that it has mapped is not there. Most often /dev/shm "
        "is full.",
        "check `df -h /dev/shm`, and give a container more with --shm-size or --ipc=host. "
        "PYTHONFAULTHANDLER=1 shows the line.",
    ),
    "SIGSEGV": _CRASH,
    "SIGFPE": _CRASH,
    "SIGILL": _CRASH,
}
_ABORT = (
    "Native code gave up, as NCCL's watchdog does after a timeout or a CUDA error. ddplab found "
    "no reason for it in this text.",
    "read what that process printed last, and look further up for `what():` or `Watchdog`.",
)
_SIGNAL = (
    "Something outside the process sent that signal: a scheduler, a launcher or a person.",
    "read the scheduler's log, and those of the other nodes.",
)
_ERROR = (
    "A launcher reports only that a process ended, and ddplab found no error of that process in "
    "this text.",
    "look for its traceback further up or in its own file, or for a call of `exit`. torchrun's "
    "summary shows it if main() has `@record`, from "
    "torch.distributed.elastic.multiprocessing.errors.",
)


def clues(ended: list[Exit], others: list[Clue]) -> list[Clue]:
    if not ended:
        return []
    # torchrun polls, so a survivor that fails at once can seem to have been the first.
    struck = (e for e in ended if e.launcher == "torchrun" and _signal(e) in _OWN_SIGNALS)
    exit = next(struck, ended[0])
    alike = [e for e in ended if (e.launcher, e.code) == (exit.launcher, exit.code)]
    if _signal(exit) in _OWN_SIGNALS:
        why, fix = _OWN_SIGNALS[_signal(exit)]
        weight = _weight_of_a_signal(exit, others)
    else:
        why, fix = _ERROR if exit.code > 0 else _ABORT if _signal(exit) == "SIGABRT" else _SIGNAL
        # Buffered output can make a fatal exception look survived.
        limit = Weight.HINT if exit.code > 0 else Weight.SURVIVED
        told = [clue for clue in others if clue.weight < limit]
        if not all(_is_another_ranks_loss(clue, exit) for clue in told):
            return []
        weight = Weight.VAGUE

    message = f"{_who(alike)} {_how(exit, len(alike))}."
    why = f"{why} {aside(ended)}".strip() if len(ended) > 1 else why
    ranks = sorted({e.rank for e in alike if e.rank is not None})
    sites = [Site(ranks, None, [], _how(exit).removeprefix("was "))] if ranks else []
    finding = Finding(rank_failed.NAME, message, fix, sites, why)
    return [Clue(weight, exit.position, finding, is_exit=True)]


def aside(ended: list[Exit]) -> str:
    first = next((exit for exit in ended if exit.is_first and exit.launcher == "torchrun"), None)
    if first is None or first.local_rank is None:
        return ""
    return f"The first failure that torchrun noticed: {_who([first])} {_how(first)}."


def _weight_of_a_signal(exit: Exit, others: list[Clue]) -> Weight:
    """A job that is ending anyway often has a process killed, or crash on its way out."""
    earlier = [clue for clue in others if exit.position.follows(clue.position)]
    if any(clue.is_stop for clue in earlier):
        return Weight.HINT
    errors = [clue for clue in earlier if clue.weight <= Weight.VAGUE]
    had_failed = any(exit.rank in clue.ranks or exit.launcher == "srun" for clue in errors)
    # A rank that never spoke of the timeout may be the one that the others waited for.
    timeouts = [clue for clue in earlier if clue.weight == Weight.TIMEOUT]
    had_timed_out = any(exit.rank in (None, *clue.ranks) or not clue.ranks for clue in timeouts)
    return Weight.AFTERMATH if had_failed or had_timed_out else Weight.CAUSE


def _is_another_ranks_loss(clue: Clue, exit: Exit) -> bool:
    """Whether the clue is only a lost connection or a signal, logged by other ranks than this."""
    is_anothers = exit.rank is not None and bool(clue.ranks) and exit.rank not in clue.ranks
    return clue.weight == Weight.LOST and is_anothers


def _signal(exit: Exit) -> str:
    return SIGNALS.get(-exit.code, "")


def _who(exits: list[Exit]) -> str:
    if ranks := {exit.rank for exit in exits if exit.rank is not None}:
        return words.ranks(ranks)
    if local := {exit.local_rank for exit in exits if exit.local_rank is not None}:
        return f"local {words.ranks(local)}"
    return "a process"


def _how(exit: Exit, count: int = 1) -> str:
    if exit.code > 0:
        return f"exited with code {exit.code}"
    name = _signal(exit) or f"signal {-exit.code}"
    return f"{'was' if count == 1 else 'were'} killed by {name} (exit code {exit.code})"
