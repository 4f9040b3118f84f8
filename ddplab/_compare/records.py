"""The data that passes between the driver and the processes of a comparison.

The driver gives each run a `RunConfig`. When a rank ends, it pickles a `RankRecord` into the
comparison's temporary folder, and the verdict is worked out from those records.

This module does not import torch, because the verdict and the launcher's agent must work without.
"""

from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ddplab._compare.backups import Backups
from ddplab._trace.events import Stack

Precision = Literal["float64", "float32", "float16", "bfloat16"]
FINE_TO_COARSE: tuple[Precision, ...] = ("float64", "float32", "float16", "bfloat16")
# Identifies a DataLoader across runs. (1, 0) means the second dataset that was given to any loader,
# and the first line of the job that made a loader for that dataset.
LoaderKey = tuple[int, int]
Batches = list[list[int]]  # Each inner list holds the dataset indices of one batch.


# What a run is told


@dataclass
class Epoch:
    """One pass through a DataLoader."""

    # This is None if the batches hold no real indices, as for an IterableDataset.
    dataset_length: int | None
    batches: Batches = field(default_factory=list)
    is_complete: bool = False  # The job drew all of the epoch's batches, and all were recorded.
    was_trained_on: bool = False  # A backward pass followed one of the epoch's batches.


@dataclass
class BatchPlan:
    """The batches that all ranks together drew from a DataLoader, for the reference run to repeat.

    If rank 0 drew the indices [0, 2] and rank 1 drew [1, 3], the plan's batch is [0, 1, 2, 3].
    """

    global_batch_size: int | None  # This is None if all ranks drew the same batches.
    epochs: list[Epoch]


@dataclass
class DistortedClocks:
    """Makes `time.time()` and similar clocks run slowly for the user's code, and jump ahead.

    While the number of optimizer steps taken so far is in `jump_at_steps`, the clocks jump ahead
    by `jump_seconds` each time that they are read.
    """

    jump_seconds: float = 0.0
    jump_at_steps: frozenset[int] = frozenset()


@dataclass
class Rerun:
    """What to change when the reference run is repeated, to learn which numbers depend on it."""

    # Noise is added to the layers' outputs in the forward passes that have these numbers.
    noisy_forwards: frozenset[int] = frozenset()
    # Extra random numbers are drawn during training, so that the job gets different ones later.
    shifts_random_state: bool = False
    clocks: DistortedClocks | None = None
    # After each step that is not on the tape, a rounding error is added to the weights.
    adds_rounding_error: bool = False
    # After each step, the model's buffers are overwritten with rank 0's buffers from the tape.
    copies_buffers: bool = False
    # To save time, the process exits once it has taken more optimizer steps than this.
    stop_after: int | None = None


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
    batch_plans: dict[LoaderKey, BatchPlan] = field(default_factory=dict)
    # The reference run cuts each global training batch into this many smaller batches.
    micro_batches: int = 1
    rerun: Rerun = field(default_factory=Rerun)

    @property
    def is_capture(self) -> bool:
        """True in the distributed run, and False in a reference run, which replays the tape."""
        return self.run_name == self.capture_name

    def record_path(self, rank: int) -> Path:
        return self.folder / f"{self.run_name}.{rank}.record"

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
    # Random numbers were drawn between the start of the forward pass and the backward pass.
    drew_random_numbers: bool = False
    # If BatchNorm normalised with the statistics of this batch, it first did so here.
    batchnorm_stack: Stack | None = None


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
    stack: Stack
    backward_stack: Stack
    inputs: ModelInputs
    # The sum of squares of a few parameters after the step shows whether all ranks have the same
    # weights. It is None if those parameters are sharded.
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


@dataclass
class PrintedLine:
    """A line that the job printed, and what the job had done by then."""

    text: str
    stack: Stack
    # The next three fields count from the start of the job.
    steps: int
    forwards: int
    backwards: int
    # Since the last optimizer step, a model was called without a backward pass through it.
    has_evaluated: bool = False
    # This is a checksum of the results of all reductions and gathers since the last optimizer step,
    # or None if there were none. DDP's averaging of the gradients does not count.
    reductions_checksum: int | None = None
    # These are the latest values that reductions of small tensors returned, in any step so far.
    reduced_values: tuple[float, ...] = ()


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
    # A backward pass went through the forward passes that have these numbers.
    trained_forwards: set[int] = field(default_factory=set)
    precision: Precision = "float64"  # This is the coarsest floating-point dtype that was seen.
    has_changing_buffers: bool = False
    has_loaded_weights: bool = False  # The job has called load_state_dict() on a module.
    # If two ranks initialised their shards of a parameter with the same values, this holds the
    # parameter's shape, and the place where the optimizer was made.
    identical_shards: tuple[tuple[int, ...], Stack] | None = None
    # A sample of the last weights, if training went on beyond the tape. It measures the drift.
    final_weights: list[float] = field(default_factory=list)

    # Data
    # For each DataLoader, this holds the place where it was made, and its epochs.
    loaders: dict[LoaderKey, tuple[Stack, list[Epoch]]] = field(default_factory=dict)
    epoch_mismatch: EpochMismatch | None = None
    # These are checksums of the samples that went into a model without being trained on.
    evaluated_samples: "array[int]" = field(default_factory=lambda: array("I"))

    # Output
    printed: list[PrintedLine] = field(default_factory=list)
    lines_left_out: int = 0  # This many lines were dropped from the middle of a very long log.
    # An empty line is recorded when the job ends. It tells what came before the return value.
    ending: PrintedLine | None = None

    # What ddplab changed in the job
    adjustments: list[str] = field(default_factory=list)  # Each completes "to compare, ddplab ...".
    batch_scale: float = 1  # The training batch size was multiplied by this factor.
    original_batch_size: int = 0
    has_scaled_rate: bool = False  # The learning rate was scaled up to go with the larger batch.
    saw_clock_jump: bool = False

    # The run as a whole
    is_seeded: bool = True  # The job set torch's random seed itself.
    random_state: int = 0  # This is a checksum of the random generators when the job ended.
    seconds: float = 0.0

    # What went wrong for the comparison
    why_not_replayed: str = ""  # If the tape cannot be used for this job, this says why.
    # The job read this file here, although an earlier run had changed the file.
    stale_file: tuple[str, Stack] | None = None
    hook_error: str = ""  # One of ddplab's hooks raised this error, and the recording stopped.

    def note_adjustment(self, what: str) -> None:
        if what not in self.adjustments:
            self.adjustments.append(what)
