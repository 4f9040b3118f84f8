"""What the source says about a call: the loops, branches and handlers around it."""

import ast
import functools
import itertools
import linecache
import warnings
from collections.abc import Iterator

from ddplab._trace.events import Block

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
