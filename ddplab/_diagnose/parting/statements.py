"""The statement that each line of a file belongs to."""

import ast
import warnings
from typing import Literal, NamedTuple

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Kind = Literal["branch", "loop", "with", "plain"]


class Statement(NamedTuple):
    line: int
    kind: Kind = "plain"
    header: range = range(0)  # its own lines, without those of the statements inside it
    body: range = range(0)  # of a branch, the first arm. Empty if that shares the header's line.
    end: int = 0
    loops: tuple[int, ...] = ()  # those around it in its function, outermost first, and itself
    is_cleanup: bool = False  # in a `finally` block
    is_while: bool = False
    leaves_the_pass: bool = False  # an arm ends in `continue` or `break`
    only_calls: bool = False  # each arm is like `print(loss)`: it assigns and returns nothing


def statements(source: list[str]) -> dict[int, Statement]:
    """By line. Empty if the source is not there, or is no Python."""
    found: dict[int, Statement] = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            _collect(ast.parse("".join(source)).body, (), False, found)
    except (SyntaxError, ValueError):
        return {}
    return found


def _collect(
    block: list[ast.stmt] | list[ast.ExceptHandler],
    loops: tuple[int, ...],
    is_cleanup: bool,
    found: dict[int, Statement],
) -> None:
    for node in block:
        statement = _describe(node, loops, is_cleanup)
        for line in statement.header:
            found.setdefault(line, statement)  # In `if bad: continue`, the line is the `if`.
        if isinstance(node, _FUNCTIONS):
            _collect(node.body, (), False, found)
            continue
        _collect(getattr(node, "body", []), statement.loops, is_cleanup, found)
        _collect(getattr(node, "handlers", []), loops, is_cleanup, found)
        _collect(getattr(node, "orelse", []), loops, is_cleanup, found)
        _collect(getattr(node, "finalbody", []), loops, True, found)
        for case in getattr(node, "cases", []):
            for line in range(case.pattern.lineno, case.body[0].lineno):
                found.setdefault(line, statement)
            _collect(case.body, loops, is_cleanup, found)


def _describe(
    node: ast.stmt | ast.ExceptHandler, loops: tuple[int, ...], is_cleanup: bool
) -> Statement:
    start, end = _start(node), node.end_lineno or node.lineno
    inner = getattr(node, "body", None) or [c.pattern for c in getattr(node, "cases", [])]
    header = range(start, max(_start(inner[0]), node.lineno + 1) if inner else end + 1)
    body = range(header.stop, (inner[-1].end_lineno or 0) + 1) if inner else range(0)
    statement = Statement(node.lineno, "plain", header, body, end, loops, is_cleanup)
    match node:
        case ast.For() | ast.AsyncFor() | ast.While():
            is_while = isinstance(node, ast.While)
            return statement._replace(kind="loop", loops=(*loops, node.lineno), is_while=is_while)
        case ast.With() | ast.AsyncWith():
            return statement._replace(kind="with")
        case ast.Match():
            return statement._replace(kind="branch", body=range(0))
        case ast.If(body=first, orelse=second):
            arms = [*first, *second]
            return statement._replace(
                kind="branch",
                leaves_the_pass=any(isinstance(s, ast.Continue | ast.Break) for s in arms),
                only_calls=all(isinstance(s, ast.Expr | ast.Pass) for s in arms),
            )
    return statement


def _start(node: ast.stmt | ast.ExceptHandler | ast.pattern) -> int:
    return min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", []))])
