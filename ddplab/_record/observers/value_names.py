"""The short strings in the frames that make a call: the `name` of `for name in metrics`.

Which variables say what a reduced value is, as `name` does in `all_reduce(totals[name])`.

The ranks must go through the values of such a label in the same order. Other variables may differ:
in `for file in files: all_reduce(loss)`, each rank may have files of its own.
"""

import ast
import ctypes
import dis
import functools
import inspect
import sys
from collections import Counter
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from ddplab._record.call_sites import HOOKS, PLAIN, Place, ancestors, span
from ddplab._record.observers import Made, Observer
from ddplab._record.operators import MIXING
from ddplab._record.recorder import Recorder
from ddplab._record.sources import printable
from ddplab._trace import events as ev


def labels(path: list[ast.AST], is_innermost: bool) -> set[str]:
    """`path` leads from a function of the user's to the call that is running in it."""
    statements = [node for node in path if isinstance(node, ast.stmt)]
    if not statements:  # a lambda
        return _names(path[:1])
    statement, call = statements[-1], path[-1]
    loops = [node for node in path if isinstance(node, ast.For | ast.While)]
    scope = loops[0] if loops else path[0]
    others = [node for node in ast.walk(scope) if isinstance(node, ast.stmt)]
    later = [node for node in others if node.lineno > (statement.end_lineno or 0)]

    # What is only handed to another function of the user's is judged in that function's frame.
    handed_on = set() if is_innermost else set(map(id, ast.walk(call)))
    header = next(
        node for node in path[path.index(statement) :] if not hasattr(node, "body") or node is call
    )
    in_statement = _names([header], without=handed_on)
    given = _names([call])
    # `for name, value in totals.items()`, and `value = totals[name]`, label `value`.
    paired = {name for pair in _pairs(scope) if pair & given for name in pair}
    labelled = _keys([scope]) | {name for pair in _pairs(scope) for name in pair}
    return in_statement | _keys([header, *later]) | paired | (labelled & _names(later))


def _names(nodes: Iterable[ast.AST], without: Iterable[int] = ()) -> set[str]:
    """The variables that are read."""
    every = (inner for node in nodes for inner in ast.walk(node) if id(inner) not in without)
    return {n.id for n in every if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _keys(nodes: Iterable[ast.AST]) -> set[str]:
    return _names(filter(None, (_key_of(inner) for node in nodes for inner in ast.walk(node))))


def _key_of(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.Subscript(slice=key):
            return key
        case ast.Call(func=ast.Name(id="getattr" | "setattr"), args=[_, key, *_]):
            return key
    return None


def _pairs(scope: ast.AST) -> list[set[str]]:
    found = []
    for node in ast.walk(scope):
        match node:
            case (
                ast.For(target=ast.Tuple(elts=parts))
                | ast.comprehension(target=ast.Tuple(elts=parts))
            ):
                found.append({part.id for part in parts if isinstance(part, ast.Name)})
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if key := _key_of(value):
                found.append({name} | _names([key]))
    return found


_LONGEST = 80
# Each place is sampled: its first _FIRST calls, and then _ROW in a row out of every _EVERY.
_FIRST, _ROW, _EVERY = 256, 64, 8192


class Names(Observer):
    sees = "the order of names"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._disguise = ev.hashed if recorder.is_standalone else printable
        self._counts: Counter[int] = Counter()
        self._variables: dict[int, list[tuple[str, ...]]] = {}

    def on_call(self, call: Made) -> None:
        is_mixing = call.op in MIXING and not (call.in_backward or call.place.waited_in_cpp)
        if is_mixing and (values := self._read(call.place, call.frame)):
            self._recorder.write(ev.Names(call.number, values))

    def _read(self, place: Place, frame: FrameType | None) -> dict[str, str] | None:
        count = self._counts[place.number] = self._counts[place.number] + 1
        if count > _FIRST and (count - 1) % _EVERY >= _ROW:
            return None
        frames = []
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        if place.number not in self._variables:
            self._variables[place.number] = self._choose(frames)
        values: dict[str, str] = {}
        for frame, variables in zip(frames, self._variables[place.number], strict=False):
            if not variables:
                continue
            for variable, text in _strings(frame, variables):
                values.setdefault(f"{frame.f_code.co_name}:{variable}", self._disguise(text))
        return values

    def _choose(self, frames: list[FrameType]) -> list[tuple[str, ...]]:
        """For each frame, the variables to read."""
        chosen, is_innermost = [], True
        for frame in frames:
            variables = _candidates(frame.f_code)
            if self._recorder.sources.is_users(frame.f_code.co_filename):
                wanted = labels(ancestors(*span(frame)), is_innermost)
                variables, is_innermost = tuple(v for v in variables if v in wanted), False
            chosen.append(variables)
        return chosen


@functools.lru_cache(maxsize=4096)
def _candidates(code: CodeType) -> tuple[str, ...]:
    """The function's parameters, loop variables and subscript keys.

    Other strings, such as a rank's role, may rightly come in a different order on each rank.
    """
    if code.co_filename.startswith((*HOOKS, "<frozen ")) or code.co_filename.endswith(PLAIN):
        return ()
    found = list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    is_target, loaded = False, ()
    for instruction in dis.get_instructions(code):
        op, value = instruction.opname, instruction.argval
        names: Any = value if isinstance(value, tuple) else (value,)
        if is_target and op.startswith("STORE_"):
            found += names
        if op.endswith("_SUBSCR") or instruction.argrepr == "[]":
            found += loaded[-1:]
        loaded = names if op.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_DEREF")) else ()
        is_target = op == "FOR_ITER" or (is_target and op.startswith(("STORE_", "UNPACK", "EXT")))
    return tuple(dict.fromkeys(found))


def _strings(frame: FrameType, variables: tuple[str, ...]) -> list[tuple[str, str]]:
    values = frame.f_locals
    found = [(v, s) for v in variables if type(s := values.get(v)) is str and len(s) <= _LONGEST]
    # Before Python 3.13, that left a copy of a function's variables in its frame, which would keep
    # their tensors alive. We empty it, unless the program holds it too, from locals().
    code = frame.f_code
    is_copy = type(values) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(values) <= 3:
        # A traced frame would fill the copy again on its next line. This tells it not to.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        for variable in code.co_varnames + code.co_cellvars + code.co_freevars:
            values.pop(variable, None)
    return found
