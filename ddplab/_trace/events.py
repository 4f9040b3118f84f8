"""What a rank writes down: one JSON line an event, in a file of its own.

A rank describes each distinct call once (`Define`). After that, making the call costs two
short lines (`Begin`, `Done`). Calls are numbered by the order of their `Begin` lines.

Who made a call. Rules go by `Call.origin` and `Call.via`, and `Call.name` is made from them.
"""

import hashlib
import math
import re
from typing import Literal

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
    arm: int = 0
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
    "library",  # It called a library, such as torchmetrics, which did.
    "ddp-constructor",
    "ddp-forward",
    "gradients",  # DDP, or a hook, in backward()
    "join",
    "fsdp",
    "pipeline",
]


class Call(Struct, frozen=True, omit_defaults=True):
    """All that we know of a call, except when it was made. Ranks are global ranks."""

    op: str  # "all_reduce"
    group: str
    name: str = ""  # "gradient all_reduce in backward()". Only for display.
    stack: Stack = ()
    blocks: tuple[tuple[Block, ...], ...] = ()  # for each frame, outermost block first
    dtype: str = ""
    shape: tuple[int, ...] = ()
    peer: int | None = None  # the root, or the other end of a send or receive
    reduce: str = ""
    tag: int = 0
    sends: tuple[int, ...] = ()  # elements for each member, where the shape does not say
    expects: tuple[int, ...] = ()  # elements from each member, likewise
    handling: Error | None = None  # the exception that was propagating
    continues: bool = False  # not the first call of this pass through the user's line
    bounded: bool = False  # it has a timeout of its own, which the program may handle
    refused: bool = False  # torch rejected the arguments, so no peer saw the call
    needs_wait: bool = False  # the user's own line was given the handle
    has_gaps: bool = False  # it works in place, on a strided view such as a column
    origin: Origin = "user"
    via: str = ""  # the function that the user's line called: "all_gather_object", "backward"
    in_layer: bool = False  # a module's forward() is running
    in_thread: bool = False  # not made by the main thread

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
        """DDP made it in its constructor, forward() or join(), and not to average gradients."""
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
    attempt: str  # the same for the ranks that ran together
    restart: int
    time: float


class Started(_Event):
    """The user's code is about to load or to run."""

    time: float


class Group(_Event):
    name: str
    ranks: tuple[int, ...]
    parent: str = ""  # the group whose ranks must all take part in creating this one
    backend: str = ""


class Closed(_Event):
    """The rank has destroyed its end of a group."""

    group: str


class Define(_Event):
    id: int
    call: Call


class Begin(_Event):
    """Written before the call starts, so that it survives a rank that never comes back."""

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
    """The thread's wait is over."""

    time: float
    thread: int
    failed: bool = False
    source: int | None = None  # who sent, for a receive from any rank


class Claimed(_Event):
    """The program took a call's future, or saw that it had completed. That counts as waiting."""

    call: int


class Refused(_Event):
    """torch rejected a call's arguments, so no peer saw the call."""

    call: int
    thread: int


class Threads(_Event):
    """The living threads, beside the main one, that may yet make a call."""

    helpers: tuple[int, ...]
    daemons: tuple[int, ...]


class Raised(_Event):
    time: float
    error: Error


class Finished(_Event):
    """The program is over, its threads and atexit handlers too."""

    time: float


class Names(_Event):
    """The short strings in loop variables, keys and parameters of the frames that made a call."""

    call: int
    values: dict[str, str]  # by "function:variable"


class Model(_Event):
    """A model has been wrapped in DDP."""

    group: str


class Step(_Event):
    """Checksums of a DDP model after an optimizer step. Only some steps have one."""

    time: float
    calls: int  # how many the rank had made by then
    group: str
    model: int  # counted within the group
    number: int  # from 1
    place: int  # how many steps before it, with none of the group's collectives in between
    stack: Stack
    parameters: dict[str, int]
    settings: int  # the optimizer's, such as the learning rate
    forwards: int  # through the wrapper and with gradients, since the last step
    synced: int  # those of them that were not under no_sync()
    forward: Stack
    batch: int | None  # None if the inputs are constant, or of a type that we cannot read
    gradient: int | None  # this rank's own, before it was averaged
    steps: int = 0  # of all the rank's optimizers so far, this one included
    strangers: tuple[str, ...] = ()  # parameters that the model did not have when it was wrapped


class Fed(_Event):
    """A batch goes into a model under FSDP. Only some steps have one."""

    time: float
    calls: int
    steps: int  # optimizer steps so far
    forward: Stack
    batch: int | None  # as in Step


class Unwrapped(_Event):
    """Checksums of an optimizer's parameters outside DDP: before its first step, and after some."""

    time: float
    calls: int
    steps: int  # of all the rank's optimizers so far
    optimizer: int
    number: int  # of this optimizer's steps so far
    stack: Stack
    shapes: tuple[tuple[int, ...], ...]  # only before the first step
    parameters: tuple[int, ...]
    settings: int
    rows: tuple[int, ...]  # a checksum for each of the batch's first samples, if they were read


Activity = Literal["data loading", "forward", "backward", "step"]


class Did(_Event):
    """The rank has loaded a batch, run a DDP model or a backward pass, or stepped an optimizer."""

    what: Activity
    calls: int  # how many it had made by then
    seconds: float = 0.0  # without those in which it waited for other ranks
    optimizer: int = 0  # counted in the order of their first steps


# The user's lines that the main thread ran. A stretch holds those between two calls. A positive
# entry is a line number. The others say that a function was LEFT, that a line RAISED, that lines
# went UNSEEN, or, as ENTERED - n, that the function of the n-th `Code` was entered.
LEFT, RAISED, UNSEEN, ENTERED = 0, -1, -2, -3


class Source(_Event):
    file: str
    lines: list[str]


class Code(_Event):
    file: str
    line: int
    function: str


class Stretch(_Event):
    entries: list[int]


class Ran(_Event):
    stretch: int  # the n-th that was written
    calls: int  # how many the rank had made before it


class Pass(_Event):
    """A DistributedSampler starts to give out indices."""

    time: float
    calls: int
    steps: int  # optimizer steps so far
    stack: Stack
    sampler: str  # the same for the same length and seed, while no new model is made
    length: int  # of the dataset
    epoch: int
    order: int | None  # a checksum of the indices, if they are shuffled
    repeats: tuple[int, ...]  # the indices that this rank got as padding
    is_prefetched: bool  # by workers, so the loop ends some time after the sampler
    shard: int = 0
    shards: int = 0  # Files of format 1 lack the fields from `shard` on.
    seed: int = 0  # a checksum
    whole: int = 0  # the length of the dataset behind any Subsets
    # Of about 256 evenly spread samples of the whole, those in the dataset, and in this shard:
    pool: tuple[int, ...] = ()
    taken: tuple[int, ...] = ()  # without padding
    subset_at: Stack = ()


class PassEnd(_Event):
    number: int  # of the Pass, from 0
    calls: int
    steps: int
    without_grad: bool
    backwards: int = 0  # passes since it began


class Counted(_Event):
    """A sum over the ranks came to the dataset's true length, so padding was allowed for."""

    call: int


class Lost(_Event):
    """A hook could not be installed, or an observer raised and was switched off."""

    what: str
    reason: str
    missed_calls: bool = False  # so the ranks' calls cannot be paired up


class Injected(_Event):
    """The rank is about to be delayed or killed, on purpose."""

    calls: int  # how many it had made by then
    number: int  # of the call that is due, as a fault counts them
    op: str
    stack: Stack
    seconds: float | None  # None for a kill


class Pretended(_Event):
    """The rank has pretend GPUs."""


Misuse = Literal["nccl", "mixture", "two GPUs", "indices", "lengths", "generator", "numpy", "model"]


class Misplaced(_Event):
    """A rank with pretend GPUs has failed because a tensor was on the wrong device."""

    how: Misuse
    op: str
    stack: Stack
    made: Stack  # where the tensor came to be on the CPU


Fact = (Names | Model | Step | Fed | Unwrapped | Pass | PassEnd | Counted) | (
    Lost | Injected | Pretended | Misplaced
)
Event = (
    (Header | Started | Group | Closed | Did | Threads | Raised | Finished)
    | (Define | Begin | Wait | Done | Claimed | Refused)
    | (Source | Code | Stretch | Ran)
    | Fact
)


def hashed(text: str) -> str:
    """What a file holds in place of a variable's string."""
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


# For DDP's own calls, `via` says what the call is for: "parameter check", "buffer".
_DDP_PLACES = {"ddp-constructor": "DDP()", "ddp-forward": "DDP's forward()"}
_OLD_NAME = re.compile(r"(?P<purpose>.*?) ?\(?\w+\)? in (?P<where>.+)")


def name_of(op: str, origin: Origin, via: str) -> str:
    """What a reader calls it: "all_gather_object", "gradient all_reduce in backward()"."""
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
    """A call of format 1 has only a name. Read its origin back from that."""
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
