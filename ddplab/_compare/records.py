"""The data that passes between the driver and the processes of a comparison.

The driver gives each run a `RunConfig`. When a rank ends, it pickles a `RankRecord` into the
comparison's temporary folder, and the verdict is worked out from those records.

This module does not import torch, because the verdict and the launcher's agent must work without.
"""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from ddplab._compare.backups import Backups
from ddplab._trace.events import Stack

Precision = Literal["float64", "float32", "float16", "bfloat16"]
FINE_TO_COARSE: tuple[Precision, ...] = ("float64", "float32", "float16", "bfloat16")
# Identifies a DataLoader across runs. (1, 0) means the second dataset that was given to any loader,
# and the first line of the job that made a loader for that dataset.
LoaderKey = tuple[int, int]
Batches = list[list[int]]  # Each inner list holds the dataset indices of one batch.


class ForwardSite(NamedTuple):
    """A place from which the job calls a model."""

    stack: Stack
    has_gradients: bool  # Under Lightning, training and validation differ only in this field.


class GeneratorUse(NamedTuple):
    """A random generator went from one state to another. Each state is given as a checksum."""

    before: int
    after: int
    is_default: bool  # It is the default generator of torch, NumPy or Python.
    loader: Stack  # The DataLoader that was made here drew the numbers. It is () for a step.


# What a run is told


@dataclass
class Epoch:
    """One pass through a DataLoader."""

    # This is None if the batches hold no real indices, as for an IterableDataset.
    dataset_length: int | None
    batches: Batches = field(default_factory=list)
    is_complete: bool = False  # The job drew all of the epoch's batches, and all were recorded.
    was_trained_on: bool = False  # A backward pass followed one of the epoch's batches.
    # For each batch, this lists where its tensors are on the tape, as (rank, position in the file).
    on_tape: list[list[tuple[int, int]]] = field(default_factory=list)


@dataclass
class BatchPlan:
    """The batches that all ranks together drew from a DataLoader, for the reference run to repeat.

    If rank 0 drew the indices [0, 2] and rank 1 drew [1, 3], the plan's batch is [0, 2, 1, 3].
    """

    global_batch_size: int | None  # This is None if all ranks drew the same batches.
    epochs: list[Epoch]


# A probe repeats the distributed run with one of these things disturbed. A reported number that
# then changes must depend on that thing.
Influence = Literal["machine", "evaluation", "rank 0's training", "others' training", "chance"]


@dataclass
class Probe:
    influence: Influence
    # A forward pass from one of these places is an evaluation. Any other one is training.
    evaluation_sites: frozenset[ForwardSite]
    # After each step, the ranks take the first run's weights from the tape. Noise in training then
    # changes the training loss, but not the model that is evaluated.
    pins_weights: bool
    seed: int = 0  # This seeds the noise.
    # A probe for chance makes these default generators give other numbers.
    generators: frozenset[str] = frozenset()


@dataclass
class Rerun:
    """What to change when a run is repeated, to learn what depends on that change."""

    probe: Probe | None = None  # Without a probe, it is the reference run that is repeated.
    # The user's code gets clocks that run slowly, or that jump ahead each time that they are read.
    clocks: Literal["real", "slow", "jumping"] = "real"
    # After each step that is not on the tape, a rounding error is added to the weights.
    adds_rounding_error: bool = False
    # To save time, the process exits once it has taken more optimizer steps than this.
    stop_after: int | None = None


@dataclass(frozen=True)
class Alignment:
    """How the reference run gets the same samples and random numbers as the ranks had."""

    batch_plans: dict[LoaderKey, BatchPlan] = field(default_factory=dict)
    # The reference run cuts each global training batch into this many smaller batches.
    micro_batches: int = 1
    # The reference run takes the ranks' batches even from loaders whose indices it cannot replay.
    takes_all_batches: bool = False
    # The random numbers that are drawn at these places are replaced with the ranks' numbers.
    draw_sites: frozenset[Stack] = frozenset()
    # Each rank's samples are every N-th row of the global batch, and not one block of rows.
    is_interleaved: bool = False
    # After each step, the model's buffers are overwritten with rank 0's buffers from the tape.
    copies_buffers: bool = False
    # The optimizers get the ranks' settings, such as the learning rate, in every step.
    takes_schedule: bool = False
    replays_steps: bool = True  # Without this, the job runs on one process just as it is written.


@dataclass
class RunConfig:
    """Tells the processes of one run what to do for the comparison."""

    folder: Path  # All runs of the comparison share this temporary folder.
    backups: Backups
    run_name: str
    capture_name: str  # This is the `run_name` of the distributed run, which writes the tape.
    distributed_world_size: int
    max_tape_bytes: int
    freezes_batchnorm: bool = False
    has_one_seed: bool = False  # All ranks start from the same random seed.
    is_rehearsal: bool = False  # The job was written for GPUs, and runs on simulated ones.
    alignment: Alignment = field(default_factory=Alignment)
    rerun: Rerun = field(default_factory=Rerun)

    @property
    def is_capture(self) -> bool:
        """Whether this is the distributed run, which writes the tape."""
        return self.run_name == self.capture_name

    @property
    def is_reference(self) -> bool:
        """Whether this run has one process. A run that is neither of the two is a probe."""
        return not self.is_capture and self.rerun.probe is None

    def record_path(self, rank: int) -> Path:
        return self.folder / f"{self.run_name}.{rank}.record"

    def generator_uses_path(self, rank: int) -> Path:
        return self.folder / f"{self.run_name}.{rank}.generators"

    @property
    def comparison_start_path(self) -> Path:
        """An empty file, whose modification time tells when the whole comparison began."""
        return self.folder / "began"

    @property
    def run_start_path(self) -> Path:
        """An empty file, whose modification time tells when this run began."""
        return self.folder / f"{self.run_name}.began"


# What a rank reports


@dataclass
class ModelInputs:
    """Checksums of the tensors that one rank fed to its model in one step."""

    # There is one checksum for each sample, that is, for each row of the batch.
    samples: "array[int]" = field(default_factory=lambda: array("I"))
    # Each element of the first input tensor is hashed, and the hashes are added up. This sum does
    # not depend on how the elements are ordered, or on how they are divided among the ranks.
    hash_sum: int = 0
    element_count: int = 0
    # These are the hashes of the commonest values at the ends of rows, where padding would be.
    padding_hashes: set[int] = field(default_factory=set)
    is_data: bool = True  # This is False for activations that come from an earlier pipeline stage.
    stack: Stack = ()  # The job called its model here.
    # This is the sum of squares of the last layer's outputs. The ranks' sums add up to the
    # reference run's sum if every sample went through the model in the same way.
    output_squares: float = 0.0
    # If BatchNorm normalised with the statistics of this batch, it first did so here.
    batchnorm_stack: Stack | None = None

    @property
    def identity(self) -> tuple[int, bytes]:
        """This is equal on two ranks that got the same batch."""
        return self.hash_sum, self.samples.tobytes()


@dataclass
class Randomness:
    """The random numbers that one process drew for one step. Dropout is off, and does not count."""

    # In a reference run, some of the draws were replaced with the ranks' draws.
    was_replayed: bool = False
    # In a reference run, a draw had no counterpart on the ranks, or the other way round.
    is_unmatched: bool = False
    # The next two fields name the sources of draws: a line that called torch, or () for NumPy and
    # `random`. A draw before the forward pass can only change the inputs, which we can check.
    before_forward: set[Stack] = field(default_factory=set)
    after_forward: set[Stack] = field(default_factory=set)
    # In a reference run, a batch came from a DataLoader that makes random samples, and was not
    # replaced with the ranks' batches.
    has_random_batch: bool = False
    # After the forward pass began, the job drew from a NumPy or Python generator of its own.
    has_own_generator: bool = False
    # In a reference run, the lines at which the ranks drew equal numbers for different samples. The
    # value is True if the numbers were fractions, which cannot be equal by chance as a mask can.
    repeated_on_ranks: dict[Stack, bool] = field(default_factory=dict)


@dataclass
class StepDifference:
    """How one optimizer step of the reference run differed from the same step on the tape.

    A "gap" is the norm of a difference. "The gradient" means the gradients of all the optimizer's
    parameters, taken as one long vector.
    """

    distributed_norm: float
    reference_norm: float
    gradient_gap: float
    # These few parameters have the largest gaps between their gradients. The largest comes first.
    worst_parameters: list[str]
    # This many parameters have a gap of at least 1 % of `gradient_gap`.
    differing_count: int
    # If the distributed gradient is a multiple of the reference gradient, this is the factor.
    ratio: float | None
    # The next two fields describe the gradients as backward() left them, before any clipping. The
    # tape has only each parameter's norm from that moment, so only norms are compared.
    backward_ratio: float | None
    relative_backward_gap: float
    # In either run, the gradient's norm changed between backward() and optimizer.step().
    was_edited: bool
    # These parameters already had different values before the step.
    changed_before: list[str]
    # These parameters have a gradient of zero in the distributed run, but not in the reference run.
    missing_gradients: list[str]
    # For each parameter whose distributed gradient is a multiple of its reference gradient, this
    # has the factor. To save memory, it is filled in only for the first steps that differ.
    ratios: dict[str, float] = field(default_factory=dict)
    # These parameters were updated differently. Each gap is relative to the size of the update.
    update_gaps: dict[str, float] = field(default_factory=dict)
    # The optimizer settings that differ, as in {"lr": (distributed value, reference value)}.
    settings: dict[str, tuple[float, float]] = field(default_factory=dict)
    # These buffers differ from rank 0's buffers after the step.
    buffers: list[str] = field(default_factory=list)


@dataclass
class StepRecord:
    """One call of optimizer.step()."""

    # Steps count from 1. Optimizers that step after the same backward pass share one number.
    number: int
    optimizer_id: int
    stack: Stack
    backward_stack: Stack
    inputs: ModelInputs
    randomness: Randomness
    loss: float  # This is the sum of the losses of the step's backward passes, or NaN.
    rate: float  # This is the learning rate of the optimizer's first group of parameters.
    # The sum of squares of a few parameters, before and after the step, shows whether all ranks
    # have the same weights. It is None if those parameters are sharded.
    weight_squares_before: float | None
    weight_squares: float | None
    difference: StepDifference | None = None  # Only a step that replayed the tape has this.


@dataclass
class EpochMismatch:
    """In one epoch, the ranks together drew other samples than the reference run's sampler did."""

    steps_before: int  # This many optimizer steps were taken before that epoch.
    stack: Stack
    distributed_samples: int
    reference_samples: int
    repeated: list[int]  # The ranks drew these dataset indices too often.
    missed: list[int]  # Only the reference run drew these dataset indices.
    draws_with_replacement: bool  # The reference run drew some indices more than once.


@dataclass
class Evaluation:
    """The forward passes from one place, between two backward passes, that were not trained on."""

    site: ForwardSite
    steps: int  # This many optimizer steps came before them.
    first_forward: int
    last_forward: int
    samples: "array[int]" = field(default_factory=lambda: array("I"))  # one checksum for each row
    sample_count: int = 0  # This goes on counting when no more checksums are kept.
    outputs_checksum: int = 0
    # Every one of the passes belonged to a training step, as the passes of a teacher model do.
    serves_training: bool = True


@dataclass
class Reduction:
    """A collective that may have combined the ranks' values into a result."""

    name: str  # such as "all_reduce" or "all_gather_object"
    op: str  # such as "SUM". It is empty for a gather or a broadcast.
    # The group's name, and how many such calls the rank had made in it. All ranks have the same id.
    id: tuple[str, int]
    stack: Stack
    forwards: int  # This many forward passes came before it.
    values: tuple[float, ...]  # The rank put these in. It is empty unless they are few.
    has_one_output: bool = False  # All entries of a gather's output list share their memory.


class Writer(NamedTuple):
    """A line that writes text files. One line, such as `trainer.fit()`, may write several sorts."""

    stack: Stack
    extension: str


@dataclass
class Output:
    """Something that the job reported, and what the job had done by then.

    That is a line that the job printed or wrote to a file, or a call of a logger such as wandb.
    """

    text: str
    destination: str  # This is "" for the terminal, or else a file's path or a logger's name.
    stack: Stack
    # The next four fields count from the start of the job.
    steps: int
    forwards: int
    backwards: int
    reductions: int
    # In a CSV file or a logger's call, each value has a name. This holds the (name, text) pairs.
    cells: tuple[tuple[str, str], ...] = ()
    # The line was drawn again and again, like a progress bar, with no optimizer step in between.
    is_progress_bar: bool = False
    writer: Writer | None = None  # Only a line of a text file has this.


@dataclass
class RankRecord:
    """Everything that the hooks observed in one process of one run."""

    # Training
    steps: list[StepRecord] = field(default_factory=list)  # A very long job keeps its first steps.
    step_calls: int = 0  # This counts all calls of optimizer.step(), even beyond `steps`.
    last_step_number: int = 0  # With several optimizers, this is less than `step_calls`.
    # There is one loss for each backward pass. It is NaN if the loss was not a scalar.
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    # The job divided its first loss by these Python numbers, as in `loss.sum() / 32`.
    loss_divisors: set[float] = field(default_factory=set)
    rates: set[float] = field(default_factory=set)  # These are all learning rates that were seen.
    rate_factor: float = 1  # The ranks' learning rate is this many times the reference run's.
    # For each line that draws random numbers with torch, this counts the steps in which it did.
    draw_sites: Counter[Stack] = field(default_factory=Counter)
    precision: Precision = "float64"  # This is the coarsest floating-point dtype that was seen.
    has_loaded_weights: bool = False  # The job has called load_state_dict() on a module.
    # If two ranks initialised their shards of a parameter with the same values, this holds the
    # parameter's shape, and the place where the optimizer was made.
    identical_shards: tuple[tuple[int, ...], Stack] | None = None
    # The same for a parameter that started from other values than on the ranks, although both runs
    # had drawn the same random numbers until then.
    unexplained_start: tuple[tuple[int, ...], Stack] | None = None
    # A sample of the last weights, if training went on beyond the tape. It measures the drift.
    final_weights: list[float] = field(default_factory=list)

    # Data
    # For each DataLoader, this holds the place where it was made, and its epochs.
    loaders: dict[LoaderKey, tuple[Stack, list[Epoch]]] = field(default_factory=dict)
    epoch_mismatch: EpochMismatch | None = None
    # In a reference run, each training batch adds True if it had the same values as the ranks'
    # batches, apart from padding, and otherwise False.
    batch_matches: set[bool] = field(default_factory=set)
    # In a reference run, these loaders gave random samples.
    random_loaders: set[LoaderKey] = field(default_factory=set)
    # In a reference run, these loaders got the ranks' order of samples in place of their own.
    reordered_loaders: set[LoaderKey] = field(default_factory=set)
    # These loaders got the ranks' random batches, and nothing shows that they had the same samples.
    unchecked_loaders: set[LoaderKey] = field(default_factory=set)
    # For each DataLoader, this holds its batch size and the lengths that it reported.
    loader_sizes: dict[LoaderKey, dict[str, set[int]]] = field(default_factory=dict)
    evaluations: list[Evaluation] = field(default_factory=list)
    forwards: int = 0
    # For each place that calls a model, this holds the values that its last layer's `training` had.
    modes: dict[ForwardSite, set[bool]] = field(default_factory=dict)
    has_dropout: bool = False  # The job asked for dropout, and ddplab switched it off.
    first_random_state: int | None = None  # a checksum of torch's generator at the first step

    # Results
    outputs: list[Output] = field(default_factory=list)
    lines_left_out: int = 0  # This many lines were dropped from the middle of a very long log.
    large_files: list[str] = field(default_factory=list)  # These text files were not read.
    # These lines wrote text files that the job read again afterwards.
    read_back: set[Writer] = field(default_factory=set)
    reductions: list[Reduction] = field(default_factory=list)
    # An empty output is recorded when the job ends. It tells what came before the return value.
    ending: Output | None = None

    # What ddplab changed in the job
    adjustments: list[str] = field(default_factory=list)  # Each completes "to compare, ddplab ...".
    batch_scale: float = 1  # The training batch size was multiplied by this factor.
    original_batch_size: int = 0

    # The run as a whole
    is_seeded: bool = True  # The job set torch's random seed itself.
    was_given_one_seed: bool = False  # It is our doing if the ranks' default generators agree.
    # For each default generator that the job used, this is a checksum of its state at the end.
    random_states: dict[str, int] = field(default_factory=dict)
    generator_uses: set[GeneratorUse] = field(default_factory=set)  # See capture/generators.py.
    libraries: dict[str, str] = field(default_factory=dict)  # See `preload.in_use`.

    # What went wrong for the comparison
    why_not_replayed: str = ""  # If the tape cannot be used for this job, this says why.
    has_run_out_of_space: bool = False  # Some batches or random numbers are not on the tape.
    # The job read this file here, although an earlier run had changed the file.
    stale_file: tuple[str, Stack] | None = None
    hook_error: str = ""  # One of ddplab's hooks raised this error, and the recording stopped.

    def note_adjustment(self, what: str) -> None:
        if what not in self.adjustments:
            self.adjustments.append(what)
