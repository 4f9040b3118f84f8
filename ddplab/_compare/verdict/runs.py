"""The two finished runs that are being compared, and how far they may differ by rounding.

Throughout this package, `index` is a position in `RankRecord.steps`, and counts from 0. The step
*number* that users see counts from 1, and is shared by optimizers that step one after the other.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ddplab._compare.records import FINE_TO_COARSE, ModelInputs, Precision, RankRecord
from ddplab._trace import words
from ddplab._trace.events import Stack


class Inconclusive(Exception):
    """The runs cannot be compared. The message tells the user why, and what would help."""


class Thresholds(NamedTuple):
    """The largest relative differences that are put down to rounding."""

    # Gradients may not differ by more than this in several steps in a row.
    lasting_gap: float
    # In a single step they may differ more, because rounding can flip a ReLU or a maximum.
    single_gap: float
    # This applies to a number that the job printed or returned.
    number_gap: float


_THRESHOLDS: dict[Precision, Thresholds] = {
    "float64": Thresholds(1e-6, 1e-6, 1e-6),
    "float32": Thresholds(2e-4, 0.05, 1e-4),
    "float16": Thresholds(0.005, 0.15, 4e-3),
    "bfloat16": Thresholds(0.02, 0.3, 0.02),
}


@dataclass
class FinishedRun:
    records: list[RankRecord]  # There is one record for each rank.
    result: object = None  # Rank 0 returned this value.
    return_stack: Stack = ()

    @property
    def rank0(self) -> RankRecord:
        """Rank 0's record. In a reference run, it is the only record."""
        return self.records[0]

    def inputs_at(self, index: int) -> list[ModelInputs]:
        """What each rank fed to its model in one step.

        The later stages of a pipeline are left out, since they get activations instead of data.
        """
        inputs = [r.steps[index].inputs for r in self.records if index < len(r.steps)]
        return [one for one in inputs if one.is_data] or inputs


@dataclass
class RunPair:
    """The two runs, and a tally of what has been compared so far, for the report."""

    distributed: FinishedRun
    reference: FinishedRun
    steps_compared: int = 0
    numbers_compared: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def world_size(self) -> int:
        return len(self.distributed.records)

    @property
    def on_ranks(self) -> str:
        """A phrase for messages, such as "on 3 ranks"."""
        return f"on {words.plural(self.world_size, 'rank')}"

    @property
    def all_records(self) -> list[RankRecord]:
        return [*self.distributed.records, self.reference.rank0]

    @property
    def thresholds(self) -> Thresholds:
        """The thresholds for the coarsest dtype that either run used."""
        precisions = (record.precision for record in self.all_records)
        return _THRESHOLDS[max(precisions, key=FINE_TO_COARSE.index)]

    @property
    def replayed_steps(self) -> int:
        """In this many optimizer steps, the reference run copied the weights from the tape."""
        return sum(step.difference is not None for step in self.reference.rank0.steps)
