"""Finds the first cause in a log, and tells it from its fallout.

The order of a log's lines is a poor guide. A launcher reports a killed rank only after the
survivors have complained, and the logs of several nodes are joined in any order. So each thing
that the log tells gets a `Weight` by what it is, and only equal weights go by position.

Reads a job's log, as people save and paste it, into facts. `_diagnose.logs` weighs them.
"""

import re
from typing import IO

from msgspec.structs import replace

from ddplab._logs import errors, exits, watchdog
from ddplab._logs.clue import Clue, Weight
from ddplab._logs.errors import Errors
from ddplab._logs.exits import Exits
from ddplab._logs.known_errors.secondary import REMOTE_ERROR
from ddplab._logs.reading import MOST_RANKS, RANK_PREFIX, windows
from ddplab._logs.watchdog import Watchdogs
from ddplab._trace.findings import Finding, Status

__all__ = ["MOST_RANKS", "Log"]

_PREFIX = re.compile(RANK_PREFIX)
_SIZES = [
    *(re.compile(rf"{name}[=: ]{{1,3}}(\d{{1,6}})\b") for name in ("world_size", "WORLD_SIZE")),
    re.compile(r"nranks (\d{1,6})\b"),  # NCCL
    re.compile(r"Starting with (\d{1,6}) processes"),  # Lightning
]


class Log:
    def __init__(self) -> None:
        self.errors, self.exits, self.watchdogs = Errors(), Exits(), Watchdogs()
        self._sizes: set[int] = set()
        self._files = 0

    @property
    def world_size(self) -> int:
        """A lower bound, since the log need not name every rank."""
        standings = self.watchdogs.standings
        named = [*standings, *(exit.rank for exit in self.exits.by_themselves)]
        named += [rank for logged in self.errors.logged for rank in logged.ranks]
        sizes = [*self._sizes, *(standing.group_size for standing in standings.values())]
        sizes += [rank + 1 for rank in named if rank is not None]
        return max((size for size in sizes if size <= MOST_RANKS), default=0)

    def read(self, file: IO[str]) -> None:
        self._files += 1
        for window in windows(file, self._files):
            for reader in (self.errors, self.exits, self.watchdogs):
                reader.read(window)
            self._sizes.update(int(rank) + 1 for rank in set(_PREFIX.findall(window.text)))
            self._sizes.update(int(found[1]) for size in _SIZES for found in window.find(size))


_MOST_FINDINGS = 4


def diagnose_log(log: Log) -> tuple[Status, list[Finding]]:
    """No finding means that the text shows no failure."""
    standings = log.watchdogs.standings
    clues = errors.clues(log.errors.logged, standings)
    # The watchdog's later lines and the dump signal follow an error just as they do a timeout.
    has_error = any(clue.weight <= Weight.VAGUE for clue in clues)
    has_error |= any(logged.known is REMOTE_ERROR for logged in log.errors.logged)
    if not has_error or any(standing.op for standing in standings.values()):
        clues += watchdog.clues(standings, log.world_size)
    ended = log.exits.by_themselves
    clues += exits.clues(ended, clues)
    clues.sort(key=lambda clue: (clue.weight, clue.position))
    if not clues:
        return "unknown", []

    first, *later = clues
    findings = [
        first.finding,
        *(_after(first, clue) for clue in later if clue.weight < Weight.HINT),
    ]
    if first.status != "timeout" and not first.is_exit and (seen := exits.aside(ended)):
        findings[0] = replace(first.finding, why=f"{first.finding.why} {seen}".strip())
    status = "failed" if ended and first.status == "unknown" else first.status
    return status, findings[:_MOST_FINDINGS]


def _after(first: Clue, clue: Clue) -> Finding:
    """Advice for an error that stands alone would mislead where it is another's fallout."""
    is_explained = first.weight in (Weight.CAUSE, Weight.TIMEOUT) or first.is_exit
    if is_explained and first.weight < clue.weight < Weight.SURVIVED:
        return replace(
            clue.finding, why="This can follow from the first error.", fix="start there."
        )
    return clue.finding
