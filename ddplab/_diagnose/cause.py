"""What is to blame for a split or a wait. Each kind of finding puts its own causes into words."""

from dataclasses import dataclass, field

from ddplab._diagnose.parting.search import Divergence, Parting

Standing = dict[int, int | None]  # each rank's call number; None for a rank that has finished


@dataclass
class Cause:
    kind: str
    time: float
    calls: dict[int, int]  # the calls to blame, by rank
    met: dict[int, int] = field(default_factory=dict)  # the other calls at the split
    counts: dict[int, int] = field(default_factory=dict)  # how often each rank made that call
    argument: str = ""  # the one that differs
    waits_for: dict[int, int] = field(default_factory=dict)  # around a cycle
    is_replayed: bool = False  # The cycle is in the calls' order, and no rank was seen to wait.
    divergence: Divergence | None = None  # if the lines show why those calls were made
    parting: Parting | None = None  # the line to show, which may be no more than a clue
