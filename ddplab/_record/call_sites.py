"""Where a call came from: the user's frames, and a name for what lies between them and torch.

Who made a call, as told by the frames between the user's line and torch's dispatcher.

What the source says about a call: the loops, branches and handlers around it.
"""

import ast
import functools
import itertools
import linecache
import os
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from ddplab._record.sources import Sources
from ddplab._trace.events import Block, Origin, Stack
from ddplab._trace.user_files import PACKAGE


def _torch(*parts: str) -> str:
    return os.path.join(os.sep + "torch", *parts)


HOOKS = (PACKAGE + "_",)  # the private packages, whose frames are never part of a call site
_C10D = _torch("distributed", "distributed_c10d.py")
# A call passes the last of these on its way into a mode, such as that of the pretend GPUs.
PLAIN = (_C10D, _torch("distributed", "c10d_logger.py"), _torch("overrides.py"))
_DDP = (_torch("nn", "parallel", "distributed.py"), _torch("distributed", "utils.py"))
_PACKAGES: dict[str, Origin] = {
    _torch("distributed", "fsdp", ""): "fsdp",
    _torch("distributed", "pipelining", ""): "pipeline",
}
# DDP makes these calls from C++ and waits for them there, where no hook sees the wait.
# They are known by the Python function that was running, which is private to torch.
_DDPS_OWN: dict[str, tuple[Origin, str]] = {
    "_verify_param_shape_across_processes": ("ddp-constructor", "parameter check"),
    "_sync_params_and_buffers": ("ddp-constructor", "parameter"),
    "_distributed_broadcast_coalesced": ("ddp-forward", "buffer"),
    "_pre_forward": ("ddp-forward", "bucket order"),
}
_WRAPPERS = ("__call__", "_call_impl", "_wrapped_call_impl", "__enter__", "__exit__", "__next__")


def origin_of(between: list[CodeType], method: Callable[[], str]) -> tuple[Origin, str]:
    """Return a call's origin and `via`. `between` lists the frames from torch out to the user's.

    `method` gives the name of the method that the user's line calls, as its source spells it.
    """
    if between and between[0].co_filename.endswith(_DDP) and between[0].co_name in _DDPS_OWN:
        return _DDPS_OWN[between[0].co_name]
    if any(code.co_qualname.startswith("Join.") for code in between):
        return "join", ""
    entry = next((code for code in reversed(between) if not _is_wrapper(code)), None)
    if entry and entry.co_filename.endswith(_C10D):
        return "user", entry.co_name

    via = entry.co_qualname.removesuffix(".__init__") if entry else ""
    if entry and entry.co_name == "backward":
        via = "backward"
    elif entry and "<" in between[-1].co_qualname and method() not in ("", entry.co_name):
        via = method()  # hidden by a decorator, as torchmetrics' compute is
    for folder, origin in _PACKAGES.items():
        if any(folder in code.co_filename for code in between):
            return origin, via
    return "library", via


def _is_wrapper(code: CodeType) -> bool:
    return "<" in code.co_qualname or code.co_name in _WRAPPERS


def is_in_a_layer(every: list[CodeType]) -> bool:
    """Whether a module was called and its forward() is running. `every` runs from the inside out.

    Lightning runs a whole training step inside DDP's forward(), so that one does not count.
    """
    undecorated = [c for c in every if c.co_name == "forward" or "<" not in c.co_qualname]
    return any(
        code.co_name == "forward"
        and caller.co_name == "_call_impl"
        and not code.co_filename.endswith(_DDP)
        for code, caller in itertools.pairwise(undecorated)
    )


Position = tuple[int, int]  # line, column
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def ancestors(file: str, start: Position, end: Position) -> list[ast.AST]:
    """The nodes around a piece of source, from its function or module down to itself."""
    path: list[ast.AST] = []
    node: ast.AST | None = _parse(file)
    while node:
        path = [node] if isinstance(node, _FUNCTIONS) else [*path, node]
        node = next((c for c in ast.iter_child_nodes(node) if _contains(c, start, end)), None)
    return path


def blocks(file: str, start: Position, end: Position) -> tuple[Block, ...]:
    """The loops and branches around a piece of source, within its function, outermost first.

    A trace alone cannot tell a rank that left a loop early from one that took an extra
    branch inside it: both make A, A, B while their peer makes A, A, A. The source can.
    """
    found: list[Block] = []
    for parent, node in itertools.pairwise(ancestors(file, start, end)):
        found += next(around for child, around in _children(parent) if child is node)
    return tuple(found)


def called(file: str, start: Position, end: Position) -> str:
    """The name of the method, if this piece of source is a call of one."""
    for node in reversed(ancestors(file, start, end)):
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == end:
            return getattr(node.func, "attr", "")
    return ""


def is_caught(file: str, start: Position, end: Position) -> bool:
    """Whether an `except` or a `with suppress(...)` in its function could take an exception."""
    for parent, node in itertools.pairwise(ancestors(file, start, end)):
        if isinstance(parent, ast.Try) and parent.handlers and node in parent.body:
            return True
        if isinstance(parent, ast.With) and "suppress(" in ast.unparse(parent.items[0]):
            return True
    return False


@functools.lru_cache(maxsize=64)
def _parse(file: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None


def _contains(node: ast.AST, start: Position, end: Position) -> bool:
    if not isinstance(node, ast.stmt | ast.expr | ast.excepthandler):
        return any(_contains(child, start, end) for child in ast.iter_child_nodes(node))
    last = (node.end_lineno or node.lineno, node.end_col_offset or 0)
    return (node.lineno, node.col_offset) <= start and end <= last


def _children(node: ast.AST) -> Iterator[tuple[ast.AST, list[Block]]]:
    """Each child, with the blocks that it lies in and `node` does not."""
    for name, value in ast.iter_fields(node):
        skippable: list[Block] = []
        for number, child in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(child, ast.AST):
                yield child, _opened(node, name, number) + skippable
                # What follows `if ...: continue` is that branch's other arm in all but name.
                if isinstance(child, ast.If) and _leaves(child):
                    skippable = [*skippable, Block("branch", child.lineno, 1)]


def _leaves(branch: ast.If) -> bool:
    return isinstance(branch.body[-1], ast.Return | ast.Continue | ast.Break)


def _opened(node: ast.AST, part: str, number: int) -> list[Block]:
    match node, part:
        case (ast.For() | ast.While() as loop, "body" | "test" | "iter"):
            return [Block("loop", loop.lineno)]
        case (ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp() as loop, _):
            return [Block("loop", loop.lineno)]
        case (ast.If(orelse=[]) as guard, "body") if not _leaves(guard):
            return [Block("branch", guard.lineno, is_lone=True)]
        case (ast.If() | ast.IfExp() as branch, "body" | "orelse"):
            return [Block("branch", branch.lineno, int(part == "orelse"))]
        case (ast.Match() | ast.Try() as choice, "cases" | "handlers"):
            return [Block("branch", choice.lineno, number)]
        case (ast.BoolOp() as shortcut, "values") if number:
            return [Block("branch", shortcut.lineno, number)]
    return []


class Place(NamedTuple):
    number: int
    stack: Stack
    blocks: tuple[tuple[Block, ...], ...]
    origin: Origin
    via: str
    in_layer: bool
    waited_in_cpp: bool  # DDP waits for it where no hook sees that
    is_autograds: bool  # made by the engine itself, as DDP's gradient calls are: no Python between
    is_caught: bool  # an exception from it could be handled by the user
    is_direct: bool  # the user's line called torch.distributed itself
    entry: int  # the index, from the innermost, of the frame that the user's line called, or -1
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
        origin, via = origin_of(between, lambda: called(*span(users[0])) if users else "")
        return Place(
            number=next(self._numbers),
            stack=self._sources.stack(
                (f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in users
            ),
            blocks=tuple(blocks(*span(frame)) for frame in users),
            origin=origin,
            via=via,
            in_layer=is_in_a_layer(codes),
            waited_in_cpp=origin in ("ddp-constructor", "ddp-forward"),
            is_autograds=bool(codes) and codes[0].co_name == "_engine_run_backward",
            is_caught=any(is_caught(*span(frame)) for frame in users),
            is_direct=bool(users) and all(code.co_filename.endswith(PLAIN) for code in between),
            entry=depth - 1 if users else -1,
            codes=codes,
        )


def span(frame: FrameType) -> tuple[str, Position, Position]:
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    line, last_line, column, last_column = next(positions, (None,) * 4)
    if line is None or last_line is None or column is None or last_column is None:
        return "", (0, 0), (0, 0)
    return frame.f_code.co_filename, (line, column), (last_line, last_column)
