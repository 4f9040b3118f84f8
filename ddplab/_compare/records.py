"""What a run of a comparison is told, and what each of its ranks reports. No torch is needed."""

from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ddplab._compare.backups import Backups
from ddplab._trace.events import Stack

Precision = Literal["float64", "float32", "float16", "bfloat16"]
COARSER: tuple[Precision, ...] = ("float64", "float32", "float16", "bfloat16")
LoaderKey = tuple[int, int]  # the n-th dataset, and the n-th line that made a loader for it
Batches = list[list[int]]
SEED = 1_234_000  # for jobs that set none


@dataclass
class Epoch:
    """One pass through a DataLoader."""

    length: int | None  # of the dataset. None for a stream, whose batches hold no real indices.
    batches: Batches = field(default_factory=list)
    is_whole: bool = False
    has_trained: bool = False


@dataclass
class Deal:
    """How the N ranks together went through a loader, for one process to do likewise."""

    batch_size: int | None  # of all ranks together. None if they did not share the work.
    epochs: list[Epoch]


@dataclass
class Clocks:
    """The user's clocks run slowly, and at some steps they leap ahead each time they are read."""

    leap: float = 0.0  # seconds
    steps: frozenset[int] = frozenset()  # the numbers of optimizer steps taken by then


@dataclass
class Rerun:
    """What to change in another run of one process, to learn which numbers depend on it."""

    scrambled: frozenset[int] = frozenset()  # forward passes whose results get noise
    redraws: bool = False  # other random numbers are drawn in and after training
    clocks: Clocks | None = None
    nudges: bool = False  # Steps that are not on the tape add a rounding error to the weights.
    takes_buffers: bool = False  # It copies rank 0's buffers from the tape too.
    until: int | None = None  # It exits once it has taken more optimizer steps than this.


@dataclass
class Part:
    """A run's part in a comparison."""

    folder: Path
    backups: Backups
    name: str  # of this run
    tape: str  # the name of the run that leads
    leaders: int  # its world size
    room: int  # bytes for the tape
    freezes_batchnorm: bool = False
    has_one_seed: bool = False
    is_rehearsal: bool = False  # of a GPU job, on the CPU
    deals: dict[LoaderKey, Deal] = field(default_factory=dict)
    pieces: int = 1  # One process cuts each global training batch into this many batches.
    rerun: Rerun = field(default_factory=Rerun)

    @property
    def leads(self) -> bool:
        return self.name == self.tape

    def account(self, rank: int) -> Path:
        return self.folder / f"{self.name}.{rank}.account"


@dataclass
class Inputs:
    """Checksums of what went into the model for one step, on one rank."""

    rows: "array[int]" = field(default_factory=lambda: array("I"))  # one for each sample
    total: int = 0  # a sum over the elements, so their order and layout do not count
    size: int = 0  # elements
    edges: set[int] = field(default_factory=set)  # the terms of that sum that may be padding
    is_data: bool = True  # False for activations from an earlier pipeline stage
    stack: Stack = ()
    draws: bool = False  # Random numbers were drawn between the forward and the backward pass.
    batchnorm: Stack | None = None  # where BatchNorm first used a batch's statistics


@dataclass
class Gaps:
    """How one process's step differed from the tape's."""

    theirs: float  # the gradients' norms
    ours: float
    gradients: dict[str, float]  # the norm of the difference, for the parameters with the largest
    gradient: float  # and for all together
    differing: int  # how many parameters differ by at least 1 % of `gradient`
    ratio: float | None  # theirs to ours, if it is one constant
    backward_ratio: float | None  # of the norms when backward() ended, before any clipping
    backward_gap: float  # between each parameter's norms then, relative to the whole
    is_edited: bool  # The norm changed between backward() and the step, in either run.
    changed_before: list[str]  # parameters that already differed
    missing: list[str]  # parameters whose gradient is zero on the tape alone
    updates: dict[str, float] = field(default_factory=dict)  # relative to the update, where wrong
    settings: dict[str, tuple[float, float]] = field(default_factory=dict)  # theirs, ours
    buffers: list[str] = field(default_factory=list)


@dataclass
class Step:
    number: int  # from 1. Optimizers that step in a row share one.
    stack: Stack
    backward: Stack
    inputs: Inputs
    weights: float | None  # a few parameters' sum of squares after the step. None if sharded.
    gaps: Gaps | None = None


@dataclass
class Coverage:
    """The ranks' epoch did not hold the samples of one process's."""

    steps: int  # optimizer steps before that epoch
    stack: Stack
    theirs: int  # samples
    ours: int
    again: list[int]  # indices that the ranks drew too often
    never: list[int]  # indices that only one process drew


@dataclass
class Printed:
    """A line of output, and what had happened since the last optimizer step."""

    text: str
    stack: Stack
    steps: int
    forwards: int  # since the start
    backwards: int
    has_evaluated: bool = False
    reductions: int | None = None  # a checksum of the results of the program's own calls
    reduced: tuple[float, ...] = ()  # the latest values of small reductions, in any step so far


@dataclass
class Account:
    """What one rank saw."""

    steps: list[Step] = field(default_factory=list)  # the first ones
    count: int = 0  # of all optimizer steps
    iterations: int = 0  # the last step's number
    losses: "array[float]" = field(default_factory=lambda: array("d"))  # of each backward pass
    trained: set[int] = field(default_factory=set)  # forward passes, by number
    evaluated: "array[int]" = field(default_factory=lambda: array("I"))  # checksums of samples
    precision: Precision = "float64"
    printed: list[Printed] = field(default_factory=list)
    ending: Printed | None = None  # an empty line at the end, which stands for the return value
    lines_left_out: int = 0
    loaders: dict[LoaderKey, tuple[Stack, list[Epoch]]] = field(default_factory=dict)
    coverage: Coverage | None = None
    adjusted: list[str] = field(default_factory=list)  # each completes "ddplab ..."
    scale: float = 1  # by which a training batch was enlarged
    own_batch: int = 0  # its size before that
    divisors: set[float] = field(default_factory=set)  # constants that divide the first loss
    has_scaled_rate: bool = False
    is_seeded: bool = True  # by the program
    random_state: int = 0  # a checksum, at the end
    seconds: float = 0.0  # that the job took
    has_leapt: bool = False  # It has read a clock that leapt.
    has_moving_buffers: bool = False
    has_loaded: bool = False  # It has called a module's load_state_dict().
    twin_shards: tuple[tuple[int, ...], Stack] | None = None  # a shape, and the optimizer's line
    unfollowed: str = ""  # why the tape does not fit
    weights: list[float] = field(default_factory=list)  # some final ones, to measure drift
    read: tuple[str, Stack] | None = None  # a file that an earlier run left changed
    lost: str = ""  # an error in ddplab's own hooks, which ended the watching

    def adjust(self, what: str) -> None:
        if what not in self.adjusted:
            self.adjusted.append(what)
