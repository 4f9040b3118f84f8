"""Reads a job's log, as people save it, for NCCL's watchdog and for errors that we know."""

import re
from dataclasses import dataclass, field
from typing import IO

from ddplab._trace.known_errors import KNOWN_ERRORS, KnownError
from ddplab._trace.words import operation

_CHUNK, _LONGEST_LINE, MOST_RANKS = 1 << 20, 1 << 14, 200_000
_NOISE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x00")
_PREFIX = re.compile(r"\[rank(\d+)\]:")
_SIZE = re.compile(r"(?:world_size|WORLD_SIZE|nranks|Starting with)[=: ]{1,3}(\d{1,6})\b")
_ERRORS = [
    (error, re.compile(pattern))
    for error in KNOWN_ERRORS
    for pattern in error.patterns.splitlines()
    if "logs" in error.holds_in
]
# "[Rank 1]" is a place in the group. Newer versions put the global rank first, as "[rank5]:".
_SPEAKER = re.compile(
    r"(?:\[rank(?P<rank>\d+)\]: ?\[[EWIF][^\]\n]*\] )?"
    r"\[(?:PG (?P<group>[^\]\n]*?) )?Rank (?P<member>\d+)\]"
    r"(?P<said>(?:(?!\[(?:PG [^\]\n]*)?[Rr]ank ?\d+\]).){0,600})",
    re.DOTALL,  # A pasted line may have been wrapped.
)
_WORK = re.compile(r"timeout:\s+WorkNCCL\s*\((.*?Timeout\(ms\)=\d+)", re.DOTALL)
_STATUS = re.compile(
    r"last enqueued (?:NCCL )?work: (-?\d+),.*?last completed (?:NCCL )?work: (-?\d+)", re.I
)


@dataclass
class Standing:
    """What one rank's watchdog said. Old versions leave much of it out."""

    member: int
    group: str = ""
    op: str = ""  # empty if it did not time out itself
    number: int | None = None
    size: int | None = None
    enqueued: int | None = None
    completed: int | None = None


@dataclass
class Log:
    errors: dict[KnownError, tuple[str, set[int]]] = field(default_factory=dict)  # words, ranks
    world_size: int = 0  # at least
    _named: dict[int, Standing] = field(default_factory=dict)  # by global rank
    _unnamed: dict[int, Standing] = field(default_factory=dict)  # by place in the group

    @property
    def standings(self) -> dict[int, Standing]:
        # A watchdog's last words repeat its first, without the global rank.
        members = {standing.member for standing in self._named.values()}
        unnamed = {m: s for m, s in self._unnamed.items() if m not in members}
        return dict(sorted((unnamed | self._named).items()))

    def read(self, file: IO[str]) -> None:
        rest = ""
        while chunk := file.read(_CHUNK):
            lines, _, rest = (rest + chunk).rpartition("\n")
            if len(rest) > _LONGEST_LINE:  # Reading a line twice does no harm.
                lines, rest = f"{lines}\n{rest}", rest[-_LONGEST_LINE:]
            self._scan(lines)
        self._scan(rest)

    def _scan(self, text: str) -> None:
        text = _NOISE.sub("", text).replace("\N{NO-BREAK SPACE}", " ")
        sizes = [
            *map(int, set(_SIZE.findall(text))),
            *(int(r) + 1 for r in set(_PREFIX.findall(text))),
        ]
        for error, pattern in _ERRORS:
            for found in pattern.finditer(text):
                start = text.rfind("\n", 0, found.start()) + 1
                before = _PREFIX.findall(text, max(start, found.start() - 1000), found.start())
                self.errors.setdefault(error, (found[0], set()))[1].update(map(int, before[-1:]))
        for line in _SPEAKER.finditer(text) if "NCCL" in text else ():
            self._hear(line)
        sizes += [rank + 1 for rank in self.standings]
        self.world_size = max([self.world_size, *(size for size in sizes if size <= MOST_RANKS)])

    def _hear(self, line: re.Match[str]) -> None:
        work, status = _WORK.search(line["said"]), _STATUS.search(line["said"])
        member, rank = int(line["member"]), int(line["rank"] or line["member"])
        if not (work or status) or rank >= MOST_RANKS:
            return
        standing = (self._named if line["rank"] else self._unnamed).setdefault(
            rank, Standing(member)
        )
        if work and not standing.op:  # Its first timeout is the nearest to the cause.
            given = dict(re.findall(r"(\w+)=(\w+)", work[1]))
            standing.op = operation(given.get("OpType", "a collective"))
            standing.number, standing.size = (
                int(given[key]) if given.get(key, "").isdigit() else None
                for key in ("SeqNum", "NumelIn")
            )
            standing.enqueued = None
        if status and standing.enqueued is None:
            standing.enqueued, standing.completed = int(status[1]), int(status[2])
            # "ID 1 PG GUID 7(mesh_dp)": the ID is local to a rank, and the GUID is shared.
            standing.group = (line["group"] or "").rpartition("GUID ")[2].replace(" ", "")
