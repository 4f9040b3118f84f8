"""The runs that are judged, and what the judge has established of them so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ddplab._compare.records import COARSER, Account, Inputs, Precision, Rerun
from ddplab._compare.verdict import batches
from ddplab._trace import words
from ddplab._trace.events import Stack


class Inconclusive(Exception):
    """Its text says why, and what would help."""


class Tolerance(NamedTuple):
    """Relative differences that rounding may cause."""

    lasting: float  # of a gradient, for several steps in a row
    single: float  # in one step, as when rounding tips a ReLU or a maximum the other way
    number: float  # of a result


TOLERANCES: dict[Precision, Tolerance] = {
    "float64": Tolerance(1e-6, 1e-6, 1e-6),
    "float32": Tolerance(2e-4, 0.05, 1e-4),
    "float16": Tolerance(0.005, 0.15, 4e-3),
    "bfloat16": Tolerance(0.02, 0.3, 0.02),
}


@dataclass
class Side:
    """A run that has finished."""

    accounts: list[Account]  # by rank
    result: object = None  # rank 0's
    returned_at: Stack = ()

    @property
    def first(self) -> Account:
        return self.accounts[0]


# Runs one process, with the ranks' batches cut into so many pieces. May raise Inconclusive.
Follow = Callable[[int, Rerun], Side]


@dataclass
class Pair:
    ranks: Side
    alone: Side
    rerun: Callable[[Rerun], Side]
    steps_compared: int = 0
    numbers_compared: int = 0
    notes: list[str] = field(default_factory=list)

    @classmethod
    def lined_up(cls, ranks: Side, follow: Follow) -> "Pair":
        """Run one process so that each of its steps has as many samples as the ranks' step.

        It first gets the ranks' global batch. A job that accumulates gradients over more batches
        when it has fewer ranks then has too many samples, and runs again with smaller batches.
        """
        pieces, alone = 1, follow(1, Rerun())
        if alone.first.scale > 1 and ranks.first.steps:
            factor = alone.first.scale  # if it never got as far as a step
            if alone.first.steps:
                theirs = batches.count_inputs(batches.distinct_inputs(_inputs_of(ranks, 0)))
                factor = len(alone.first.steps[0].inputs.rows) / max(theirs, 1)
            if round(factor) > 1:
                pieces = min(round(factor), round(alone.first.scale))
                alone = follow(pieces, Rerun())
        return cls(ranks, alone, lambda rerun: follow(pieces, rerun))

    @property
    def size(self) -> int:
        return len(self.ranks.accounts)

    @property
    def on_ranks(self) -> str:
        return f"on {words.plural(self.size, 'rank')}"

    @property
    def tolerance(self) -> Tolerance:
        every = [*self.ranks.accounts, self.alone.first]
        return TOLERANCES[max((account.precision for account in every), key=COARSER.index)]

    @property
    def followed(self) -> int:
        """For how many optimizer steps one process took over the ranks' weights."""
        return sum(step.gaps is not None for step in self.alone.first.steps)

    @property
    def unfollowed(self) -> str:
        return self.ranks.first.unfollowed or self.alone.first.unfollowed

    def inputs_of(self, index: int) -> list[Inputs]:
        return _inputs_of(self.ranks, index)

    def why_nothing_was_compared(self) -> str:
        steps = "no step could be compared" if self.ranks.first.count else "no optimizer stepped"
        return (
            f"{steps}, and the job printed or returned no result to compare. Print the number "
            "that you care about, after an evaluation or a reduction."
        )


def _inputs_of(side: Side, index: int) -> list[Inputs]:
    """Of a pipeline, only the first stage gets data."""
    every = [a.steps[index].inputs for a in side.accounts if index < len(a.steps)]
    return [one for one in every if one.is_data] or every
