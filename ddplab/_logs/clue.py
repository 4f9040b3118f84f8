"""A finding from a log, with what decides its place among the others."""

from enum import IntEnum, auto
from typing import NamedTuple

from ddplab._logs.reading import Position
from ddplab._trace.findings import Finding, Status


class Weight(IntEnum):
    """The likeliest first cause comes first."""

    CAUSE = auto()  # an exception, a crash or a kill
    VAGUE = auto()  # ncclSystemError; a rank that exited with an error that is not in the log
    TIMEOUT = auto()
    AFTERMATH = auto()  # what a rank raised once its collective had gone wrong
    LOST = auto()  # a closed connection, or a signal from outside
    SURVIVED = auto()  # an error after which training went on
    HINT = auto()  # told only if there is nothing else


class Clue(NamedTuple):
    weight: Weight
    position: Position
    finding: Finding
    status: Status = "failed"  # of the job, if this comes first
    ranks: frozenset[int] = frozenset()  # those that logged it, as far as is known
    is_exit: bool = False
    is_stop: bool = False  # The job was told to end.
