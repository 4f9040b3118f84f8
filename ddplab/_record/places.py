"""Where a call came from: the user's frames, and a name for what lies between them and torch."""

import itertools
import os
from types import CodeType, FrameType
from typing import NamedTuple

from ddplab._record.sources import PACKAGE, Position, Sources, blocks, called
from ddplab._trace.events import Block, Stack

# DDP makes these calls from C++ and waits for them there, where no hook sees the wait.
# They are known by the Python function that was running, which is private to torch.
_WAITED_IN_CPP = {
    "_verify_param_shape_across_processes": "parameter check ({op}) in DDP()",
    "_sync_params_and_buffers": "parameter {op} in DDP()",
    "_distributed_broadcast_coalesced": "buffer {op} in DDP's forward()",
    "_pre_forward": "bucket order {op} in DDP's forward()",
}
_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
PLAIN = (_C10D, os.path.join("torch", "distributed", "c10d_logger.py"))
_DDP = tuple(
    os.path.join("torch", *parts)
    for parts in (("nn", "parallel", "distributed.py"), ("distributed", "utils.py"))
)
HOOKS = (PACKAGE + "_record", PACKAGE + "_launcher")
_WRAPPERS = ("__call__", "_call_impl", "_wrapped_call_impl", "__enter__", "__exit__", "__next__")


class Place(NamedTuple):
    number: int
    stack: Stack
    blocks: tuple[tuple[Block, ...], ...]
    name: str  # a template with {op} in it
    waited_in_cpp: bool
    is_autograds: bool  # made by the engine itself, as DDP's gradient calls are: no Python between
    is_direct: bool  # the user's line called torch.distributed itself
    entry: int  # how far out the frame lies that the user's line called, or -1
    codes: list[CodeType]  # kept alive, since the cache knows them by their id()


class Places:
    """Walking the stack is cheap. The rest is done once for each distinct stack."""

    def __init__(self, sources: Sources) -> None:
        self.outermost: FrameType | None = None  # the launcher's, where the walk may stop
        self._sources = sources
        self._known: dict[tuple[int, ...], Place] = {}
        self._numbers = itertools.count()

    def find(self, innermost: FrameType | None) -> tuple[Place, list[FrameType]]:
        frames, frame, outermost = [], innermost, self.outermost
        while frame is not outermost and frame is not None:
            frames.append(frame)
            frame = frame.f_back
        key = tuple([id(f.f_code) + f.f_lasti for f in frames])  # the instructions' addresses
        place = self._known.get(key)
        if place is None:
            place = self._known[key] = self._describe(frames)
        return place, frames

    def _describe(self, frames: list[FrameType]) -> Place:
        codes = [frame.f_code for frame in frames]
        is_users = [self._sources.is_users(code.co_filename) for code in codes]
        users = list(itertools.compress(frames, is_users))
        depth = is_users.index(True) if users else len(frames)
        between = [code for code in codes[:depth] if not code.co_filename.startswith(HOOKS)]
        in_ddp = bool(between) and between[0].co_filename.endswith(_DDP)
        hidden = _WAITED_IN_CPP.get(between[0].co_name) if in_ddp else None
        return Place(
            number=next(self._numbers),
            stack=self._sources.stack(
                (f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in users
            ),
            blocks=tuple(blocks(*_span(frame)) for frame in users),
            name=hidden or _name(between, users[0] if users else None),
            waited_in_cpp=hidden is not None,
            is_autograds=bool(codes) and codes[0].co_name == "_engine_run_backward",
            is_direct=bool(users) and all(code.co_filename.endswith(PLAIN) for code in between),
            entry=depth - 1 if users else -1,
            codes=codes,
        )


def _span(frame: FrameType) -> tuple[str, Position, Position]:
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    line, last_line, column, last_column = next(positions, (None,) * 4)
    if line is None or last_line is None or column is None or last_column is None:
        return "", (0, 0), (0, 0)
    return frame.f_code.co_filename, (line, column), (last_line, last_column)


def _name(between: list[CodeType], caller: FrameType | None) -> str:
    """Name a call after the library function that the user's line called."""
    if any(code.co_qualname.startswith("Join.") for code in between):
        return "{op} in DDP's Join"
    for code in reversed(between):
        if "<" in code.co_qualname or code.co_name in _WRAPPERS:
            continue
        if code.co_filename.endswith(_C10D):
            return code.co_name
        if code.co_name == "backward":
            return "{op} in backward()"
        method = called(*_span(caller)) if caller and "<" in between[-1].co_qualname else ""
        if method and method != code.co_name:
            return f"{{op}} in {method}()"  # hidden by a decorator, as torchmetrics' compute is
        return f"{{op}} in {code.co_qualname.removesuffix('.__init__')}()"
    return "{op}"
