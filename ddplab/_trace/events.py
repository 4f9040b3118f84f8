"""The events that a rank records. Each rank appends them to its own file, one JSON line each.

Here "call" always means a communication call, such as all_reduce or send. A training loop makes the
same few calls many times, so each distinct call is described only once:

    Define(id=0, call=Call(op="all_reduce", ...))
    Begin(id=0, ...)    Done(...)       the rank's call with index 0
    Begin(id=0, ...)    Done(...)       the rank's call with index 1

Many other events have a field `calls`, which is how many calls the rank had made by then. That
field places the event between two calls.

Events are stored as arrays, tagged with the class name. Renaming a class or reordering its fields
would make existing recordings unreadable.
"""

import hashlib
import math
import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

MAIN_THREAD = 0


class Frame(Struct, frozen=True, omit_defaults=True):
    """A line of the user's program."""

    file: str
    line: int
    function: str = ""
    source: str = ""


Stack = tuple[Frame, ...]  # the user's frames only, innermost first


class Block(Struct, frozen=True, array_like=True):
    """A loop, or one arm of a branch, that encloses a call."""

    kind: Literal["loop", "branch"]
    line: int
    arm: int = 0  # which arm of the branch, such as the `if` or the `else`
    is_lone: bool = False  # an `if` without an `else`


class Error(Struct, frozen=True):
    """An exception, and where it was raised."""

    type: str
    message: str
    stack: Stack = ()

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


Origin = Literal[
    "user",  # The user's line called torch.distributed itself.
    "library",  # The user's line called a library, such as torchmetrics, which made the call.
    "ddp-constructor",
    "ddp-forward",
    "gradients",  # DDP or a gradient hook made the call during backward().
    "join",
    "fsdp",
    "pipeline",
]


class Call(Struct, frozen=True, omit_defaults=True):
    """Everything about a communication call except its time. All ranks here are global ranks."""

    op: str  # "all_reduce"
    group: str
    # Such as "gradient all_reduce in backward()". This is only for display: code that needs to know
    # who made the call uses `origin` and `via`.
    name: str = ""
    stack: Stack = ()
    # For each frame of the stack, the loops and branches around the call, outermost first.
    blocks: tuple[tuple[Block, ...], ...] = ()
    dtype: str = ""
    shape: tuple[int, ...] = ()
    peer: int | None = None  # the root, or the other end of a send or receive
    reduce: str = ""
    tag: int = 0
    # The number of elements sent to each rank of the group, if `shape` does not determine that.
    sends: tuple[int, ...] = ()
    expects: tuple[int, ...] = ()  # the same for the elements expected from each rank
    handling: Error | None = None  # the exception that the rank was handling when it made the call
    continues: bool = False  # This execution of the user's line has already made an earlier call.
    # The call has a timeout that the program set, and may be prepared to catch.
    bounded: bool = False
    # The call is matched with no other. Either torch rejected its arguments, or the peers' calls
    # were in a part of the recording that has been deleted.
    refused: bool = False
    # The call is asynchronous, and its handle was returned to the user's code.
    needs_wait: bool = False
    has_gaps: bool = False  # The call works in place on a view that skips memory, such as a column.
    origin: Origin = "user"
    via: str = ""  # the function that the user's line called: "all_gather_object", "backward"
    in_layer: bool = False  # The call was made inside a module's forward().
    in_thread: bool = False  # The call was made by a thread other than the main thread.
    framework: int = 0  # the checksum of the call's `WholeStack`, or 0 if it has none

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_p2p(self) -> bool:
        return self.op in ("send", "recv")

    @property
    def is_in_backward(self) -> bool:
        return self.via == "backward"

    @property
    def is_ddps(self) -> bool:
        """Whether DDP made the call in its constructor, forward() or join()."""
        return self.origin in ("ddp-constructor", "ddp-forward", "join")

    @property
    def creates_group(self) -> bool:
        return self.op in ("new_group", "init_process_group")


class _Event(Struct, array_like=True, tag=str.lower, gc=False):
    pass


class Header(_Event):
    """The first line of a file that `ddplab record` writes."""

    format: int
    rank: int
    world_size: int
    attempt: str  # identifies one start of the job, and is the same on all ranks
    restart: int
    time: float
    part: int = 0  # A long recording is split into numbered parts.


class Resumed(_Event):
    """The second line of any part but the first. It counts the calls in all earlier parts."""

    calls: int
    streams: list[tuple[tuple[Any, ...], int]]  # the same count for each `trace.Stream`


class Started(_Event):
    """The user's code is about to load or to run."""

    time: float


class Group(_Event):
    """A process group, with its members as global ranks."""

    name: str
    ranks: tuple[int, ...]
    parent: str = ""  # the group whose ranks must all take part in creating this one
    backend: str = ""

    @property
    def is_gloo(self) -> bool:
        """A group with two backends counts too, since its GPU calls get their own `Group`."""
        return "gloo" in self.backend or self.backend == "undefined"


class Closed(_Event):
    """The rank is about to destroy a process group. On NCCL, that call may block for ever."""

    group: str
    handling: Error | None = None  # The rank is in an `except` or `finally` block for this error.
    time: float = 0.0


class Define(_Event):
    """Describes a distinct call. Later `Begin` events refer to the call by `id`."""

    id: int
    call: Call


class WholeStack(_Event):
    """The stack of a call that a framework made, outermost first, without torch's own frames.

    Each frame has its library's name in place of a file, or "" if it is the user's.
    """

    checksum: int
    frames: tuple[Frame, ...]


class Begin(_Event):
    """Written before a call starts, so that there is a record even if the call never returns."""

    id: int
    time: float
    thread: int
    blocking: bool


class Wait(_Event):
    """A thread starts to wait for asynchronous calls."""

    calls: tuple[int, ...]
    time: float
    thread: int
    bounded: bool = False


class Done(_Event):
    """The thread's blocking call, or its wait for asynchronous calls, has returned or raised."""

    time: float
    thread: int
    failed: bool = False
    source: int | None = None  # the rank that sent the message, for a receive from any rank


class Claimed(_Event):
    """The program took a call's future, or saw that it had completed. That counts as waiting."""

    call: int


class Refused(_Event):
    """torch rejected a call's arguments, so no peer saw the call."""

    call: int
    thread: int


class Threads(_Event):
    """The other threads that are alive in the rank. Any of them might still make a call."""

    helpers: tuple[int, ...]  # the threads that are not daemons
    daemons: tuple[int, ...]


class Raised(_Event):
    """An uncaught exception has ended the rank's program."""

    time: float
    error: Error


class Finished(_Event):
    """The program has ended, including its threads and its atexit handlers."""

    time: float


class Names(_Event):
    """The short strings that were in loop variables, keys and arguments when a call was made.

    They reveal that rank 0 is reducing "loss" while rank 1 is reducing "accuracy" on the same line.
    """

    call: int
    values: dict[str, str]  # by "function:variable"


class Model(_Event):
    """A model has been wrapped in DDP."""

    group: str


class BeforeStep(Struct, frozen=True, array_like=True):
    """How things stood when `optimizer.step()` began. They show why replicas diverged in a step."""

    # The next three fields are checksums, or None if there was nothing to take one of.
    weights: int | None = None
    gradients: int | None = None
    optimizer_state: int | None = None
    loss_scale: int | None = None  # a checksum of the scale of the GradScaler that took the step
    is_synced: bool = True  # The last forward pass was outside no_sync().
    unused: str = ""  # the name of a parameter that has no gradient, if there is one
    loaded_at: Stack = ()  # The model's load_state_dict() has been called here since the last step.


class Step(_Event):
    """Checksums of a DDP model after an optimizer step. Only some steps are recorded like this."""

    time: float
    calls: int  # how many calls the rank had made by then
    group: str
    model: int  # which of the process group's DDP models this is
    number: int  # the step's number, from 1
    place: int  # how many earlier steps the model has taken since the group's last collective
    stack: Stack
    parameters: dict[str, int]  # a checksum for each parameter, by name
    settings: int  # a checksum of the optimizer's settings, such as the learning rate
    forwards: int  # forward passes through the DDP wrapper, with gradients, since the last step
    synced: int  # how many of those forward passes were outside no_sync()
    forward: Stack  # where the forward pass was called
    # A checksum of the model's inputs. None if they are constant, or of a type that we cannot read.
    batch: int | None
    gradient: int | None  # a checksum of this rank's gradient, before DDP averaged it
    steps: int = 0  # the steps that all of the rank's optimizers have taken, including this one
    strangers: tuple[str, ...] = ()  # parameters that the model did not have when it was wrapped
    before: BeforeStep = BeforeStep()
    thawed: tuple[str, ...] = ()  # parameters that were frozen when the model was wrapped


class Rechecked(_Event):
    """A second checksum of a `Step`'s weights, taken because the rank then exchanged some tensors.

    An optimizer that is sharded by hand leaves the ranks with different weights, and each rank then
    broadcasts its share.
    """

    group: str
    model: int
    number: int
    weights: int | None


class RandomStates(_Event):
    """Checksums of the states of the default random generators, by the name of their library."""

    step: int  # They are from after this optimizer step. 0 means from a DataLoader's first worker.
    states: dict[str, int]


class Fed(_Event):
    """A batch was passed to an FSDP model. Only some steps are recorded like this."""

    time: float
    calls: int
    steps: int  # optimizer steps so far
    forward: Stack
    batch: int | None  # a checksum of the inputs, like `Step.batch`


class Unwrapped(_Event):
    """Checksums of the parameters that an optimizer trains, but that are in no DDP model.

    They are recorded before the optimizer's first step, and after some of its steps.
    """

    time: float
    calls: int
    steps: int  # the steps that all of the rank's optimizers have taken
    optimizer: int
    number: int  # the steps that this optimizer has taken
    stack: Stack
    # The parameters' shapes, recorded only before the first step.
    shapes: tuple[tuple[int, ...], ...]
    parameters: tuple[int, ...]
    settings: int
    rows: tuple[int, ...]  # a checksum for each of the batch's first samples, if they were read
    was_reset: bool = False  # Between the last two steps, the program replaced all those values.


Activity = Literal["data loading", "forward", "backward", "step"]


class Did(_Event):
    """The rank has loaded a batch, run a DDP model or a backward pass, or stepped an optimizer."""

    what: Activity
    calls: int  # how many calls the rank had made by then
    seconds: float = 0.0  # the duration, without any time spent waiting for other ranks
    # Which optimizer stepped. They are numbered in the order of their first steps.
    optimizer: int = 0


# The next four events record which of the user's lines the main thread ran. A `Stretch` lists the
# lines between two calls. A positive entry is a line number. LEFT means that a function returned,
# RAISED that a line raised, and UNSEEN that some lines were not recorded. The entry ENTERED - n
# means that the function described by the n-th `Code` event was entered.
LEFT, RAISED, UNSEEN, ENTERED = 0, -1, -2, -3


class Source(_Event):
    file: str
    lines: list[str]


class Code(_Event):
    file: str
    line: int
    function: str


class Stretch(_Event):
    """A distinct sequence of lines. It is written once, however often the rank runs it."""

    entries: list[int]


class Ran(_Event):
    """The rank has run the lines of one `Stretch`."""

    stretch: int  # the index of the `Stretch` among those that the rank has written
    calls: int  # how many calls the rank had made before these lines
    # The variables of a condition, by the position of its line among the stretch's entries.
    values: dict[int, str] = {}


class Pass(_Event):
    """A loop over a DistributedSampler has started. This is usually the start of an epoch."""

    time: float
    calls: int
    steps: int  # optimizer steps so far
    stack: Stack
    # Identifies the sampler. Samplers with the same length and seed count as one, until a new model
    # or optimizer is created.
    sampler: str
    length: int  # the length of the dataset
    epoch: int
    order: int | None  # a checksum of the indices, if they are shuffled
    repeats: tuple[int, ...]  # the indices that this rank got as padding
    is_prefetched: bool  # DataLoader workers read ahead, so the sampler ends before the loop does.
    shard: int = 0
    shards: int = 0  # Files of format 1 lack the fields from `shard` on.
    seed: int = 0  # a checksum of the sampler's seed
    whole: int = 0  # the length of the dataset behind any Subsets
    # We follow about 256 evenly spread samples of the whole dataset. `pool` holds those that are in
    # the sampler's dataset, which may be a Subset.
    pool: tuple[int, ...] = ()
    taken: tuple[int, ...] = ()  # the followed samples that this rank got, without padding
    subset_at: Stack = ()  # where the Subset was created


class PassEnd(_Event):
    """A DistributedSampler has given out its last index."""

    number: int  # the index of the matching `Pass` event, from 0
    calls: int
    steps: int
    without_grad: bool
    backwards: int = 0  # the backward passes since the `Pass` began


class Counted(_Event):
    """A sum over the ranks equalled the dataset's length, so the program did not count padding."""

    call: int


class Unrelated(_Event):
    """The source shows that this call sums only constants and durations, and so no metric."""

    call: int


class OddGather(_Event):
    """A gather's output list held one tensor in every slot, or its input required a gradient."""

    call: int
    how: Literal["one slot", "detached"]


EXIT_STATUS = "the exit status"  # `Lost.what` for a recorded rank that ran `raise SystemExit`


class Lost(_Event):
    """ddplab could not record something, because one of its hooks or observers failed."""

    what: str
    reason: str
    missed_calls: bool = False  # If calls were missed, the ranks' calls cannot be matched by order.


class Injected(_Event):
    """The rank is about to be delayed or killed, on purpose."""

    calls: int  # how many calls the rank had made by then
    number: int  # the number of the next call, counted as in `Delay.at`
    op: str
    stack: Stack
    seconds: float | None  # None for a kill


class Stopped(_Event):
    """ddplab ended the rank's program after this many optimizer steps, as the user had asked."""

    steps: int


class Prompt(_Event):
    """The rank has stopped in a debugger, and waits for a command. It is never saved."""

    number: int  # This counts the rank's prompts, from 1.
    text: str  # The debugger has printed this. Its last line is the prompt itself.


# A rank raises BdbQuit with this message if no user is there to type a command.
NOBODY_ANSWERED = "nobody could answer the debugger's prompt"


class OnSimulatedGpus(_Event, tag="pretended"):
    """The rank runs on simulated GPUs."""


class NotSimulated(_Event):
    """A rank has failed on something that CUDA or NCCL allows, but the simulated GPUs cannot do."""

    what: str
    stack: Stack


Misuse = Literal[
    "nccl", "mixture", "two GPUs", "indices", "lengths", "generator", "numpy", "model", "shared GPU"
]


class Misplaced(_Event):
    """A rank on simulated GPUs has failed because a tensor was on the wrong device."""

    how: Misuse
    op: str
    stack: Stack
    made: Stack  # the line that created the tensor on the CPU, or moved it there
    role: str = ""  # what the tensor is, such as "the optimizer's state", if we know


Fact = (
    (Names | Model | Step | Rechecked | RandomStates | Fed | Unwrapped)
    | (Pass | PassEnd | Counted | Unrelated | OddGather)
    | (Lost | WholeStack | Injected | Stopped | OnSimulatedGpus | NotSimulated | Misplaced)
)
Event = (
    (Header | Resumed | Started | Group | Closed | Did | Threads | Raised | Finished)
    | (Define | Begin | Wait | Done | Claimed | Refused)
    | (Source | Code | Stretch | Ran | Prompt)
    | Fact
)


def hashed(text: str) -> str:
    """Hash a variable's string, so that files which users share do not reveal their data."""
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


# For DDP's own calls, `via` says what the call is for: "parameter check", "buffer".
_DDP_PLACES = {"ddp-constructor": "DDP()", "ddp-forward": "DDP's forward()"}
_OLD_NAME = re.compile(r"(?P<purpose>.*?) ?\(?\w+\)? in (?P<where>.+)")


def name_of(op: str, origin: Origin, via: str) -> str:
    """The name that reports give a call, such as "gradient all_reduce in backward()"."""
    if origin == "user":
        return via or op
    if origin == "gradients":
        return f"gradient {op} in backward()"
    if origin == "join":
        return f"{op} in DDP's Join"
    if origin in _DDP_PLACES:
        what = f"{via} ({op})" if via == "parameter check" else f"{via} {op}"
        return f"{what} in {_DDP_PLACES[origin]}"
    return f"{op} in {via}()" if via else op


def with_origin(call: Call) -> Call:
    """Fill in `origin` and `via` from the call's name. Files of format 1 stored only the name."""
    parts = _OLD_NAME.fullmatch(call.name)
    if parts is None:
        return replace(call, via=call.name)
    purpose, where = parts["purpose"], parts["where"]
    origins: dict[str, Origin] = {"DDP()": "ddp-constructor", "DDP's forward()": "ddp-forward"}
    if where in origins:
        return replace(call, origin=origins[where], via=purpose)
    if where == "DDP's Join":
        return replace(call, origin="join")
    origin: Origin = "gradients" if purpose == "gradient" else "library"
    return replace(call, origin=origin, via=where.removesuffix("()"))
