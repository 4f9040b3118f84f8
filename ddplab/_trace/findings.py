"""What the diagnosis concludes. The field names are those of the JSON report.

What came of comparing a run with one process.
"""

from typing import Literal

from msgspec import Struct

from ddplab._trace.events import Frame

Status = Literal["ok", "failed", "hung", "timeout", "unknown"]
Stage = Literal["data", "gradient", "update", "buffers", "output"]


class Site(Struct, frozen=True):
    """Some ranks, and a place in the program."""

    ranks: list[int]
    op: str | None  # None where the place is no communication call
    stack: list[Frame]
    what: str = ""  # "waits in all_gather"
    detail: str = ""  # "float32[4]"


class Parted(Struct, frozen=True):
    """The line at which the ranks went different ways."""

    file: str
    line: int
    ranks: list[int]  # those that took the branch, went round the loop again, or raised
    step: int | None  # from 1: of the training loop, or else of the loop around the line


# "later": the rank passed the line by, and is there now. "awaited": it made an asynchronous call
# on the line, and now waits for its handle, perhaps on another line.
Mark = Literal["", "ran", "here", "later", "awaited"]


class Quoted(Struct, frozen=True):
    line: int
    source: str
    marks: list[Mark]  # one for each of the excerpt's sides


class Excerpt(Struct, frozen=True):
    """The source around `Parted`: what each set of ranks ran from there, and where it is now."""

    sides: list[list[int]]
    lines: list[Quoted]


class Onset(Struct, frozen=True):
    """Where in a run a silent finding was first seen."""

    rank: int
    calls: int  # how many that rank had made by then
    step: int | None = None  # the training step, from 1, if the finding is about one


class Finding(Struct, frozen=True):
    """One cause: what happened, where, why that goes wrong, and how to fix it."""

    kind: str
    message: str
    fix: str
    sites: list[Site]
    why: str = ""
    parted: Parted | None = None
    excerpt: Excerpt | None = None
    onset: Onset | None = None
    cycle: list[int] = []  # Each of these ranks waits for the next, and the last for the first.
    is_replayed: bool = False  # The cycle is in the order of the calls. No rank was seen to wait.
    stage: Stage | None = None  # at which a comparison's runs first differ
    step: int | None = None  # and the step, from 1


Verdict = Literal["agrees", "differs", "inconclusive"]
KIND = "differs-from-one-process"  # of the finding


class Point(Struct, frozen=True, array_like=True):
    step: int
    theirs: float  # the gradient's norm on the ranks
    ours: float  # and on one process
    gap: float  # the norm of their difference, relative to the gradient's
    is_skipped: bool = False  # padded or short, and so not comparable


class Comparison(Struct, frozen=True):
    verdict: Verdict
    reason: str = ""  # why it is inconclusive
    points: list[Point] = []  # A long run keeps only the worst step of each range of steps.
    rounding: float = 0.0  # the largest gap that is put down to rounding error
