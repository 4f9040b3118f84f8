"""The user's source code: which files are theirs, and which loops and branches enclose a call."""

import ast
import functools
import linecache
import traceback
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ddplab._trace.events import Block, Error, Frame, Stack
from ddplab._trace.user_files import is_user_file

Position = tuple[int, int]  # line, column


@dataclass
class Sources:
    """What the launching process knows of the source, and a rank could not find out."""

    cells: dict[str, list[str]] = field(default_factory=dict)  # the lines of files not on disk
    names: dict[str, str] = field(default_factory=dict)  # "In[3]" for a cell's made-up path
    own: tuple[str, ...] = ()  # paths that are the user's even if they are installed

    def install(self) -> None:
        """Let tracebacks, warnings and `inspect` find the cells."""
        for file, lines in self.cells.items():
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)

    def is_users(self, file: str) -> bool:
        return is_user_file(file, self.own)

    def stack(self, places: Iterable[tuple[str, int, str]]) -> Stack:
        """The user's frames among (file, line, function)."""
        return tuple(
            Frame(
                printable(self.names.get(file, file)),
                line,
                function,
                linecache.getline(file, line).strip()[:200],
            )
            for file, line, function in places
            if self.is_users(file)
        )

    def error(self, error: BaseException) -> Error:
        walk = reversed(list(traceback.walk_tb(error.__traceback__)))
        stack = self.stack((f.f_code.co_filename, line, f.f_code.co_name) for f, line in walk)
        try:
            message = printable(str(error).strip()[:4000])
        except Exception:
            message = ""
        return Error(type(error).__name__, message, stack)


def printable(text: str) -> str:
    """Without the lone surrogates of undecodable file names, which JSON cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def blocks(file: str, start: Position, end: Position) -> tuple[Block, ...]:
    """The loops and branches around a piece of source, within its function, outermost first.

    A trace alone cannot tell a rank that left a loop early from one that took an extra
    branch inside it: both make A, A, B while their peer makes A, A, A. The source can.
    """
    found: list[Block] = []
    node: ast.AST | None = _parse(file)
    while node:
        parent, node = node, None
        for child, around in _children(parent):
            if _contains(child, start, end):
                if isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
                    found.clear()
                found += around
                node = child
                break
    return tuple(found)


def called(file: str, start: Position, end: Position) -> str:
    """The name of the method, if this piece of source is a call of one."""
    for node in ast.walk(_parse(file) or ast.Pass()):
        is_method = isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == end
        if is_method and _contains(node, start, end):
            return getattr(getattr(node, "func", None), "attr", "")
    return ""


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
