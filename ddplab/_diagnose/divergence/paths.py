"""A rank's way through the program, as visits to statements.

A visit has an address that does not depend on what else the rank did: its caller's visit, its
function, the pass of each loop around it, and its line. Here both ranks visit line 4 at the
address "pass 1 of loop 1, line 4", although only rank 0 visited line 3 before:

    1  for batch in loader:
    2      if rank == 0:
    3          print(batch)
    4      step(batch)

Within one call of a function, addresses only grow. So of two ranks, we can tell which is ahead.

The statement that each line of a file belongs to.
"""

import ast
import bisect
import functools
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ddplab._trace import events as ev
from ddplab._trace.trace import Ints, Trace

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


@dataclass(slots=True, eq=False)
class Visit:
    code: ev.Code
    statement: Statement
    caller: "Visit | None"
    frame: int  # a hash of the caller's address, the function, and which call of it this is
    position: tuple[float, ...]  # each loop's line and pass, from 0, and then the statement's line
    address: int  # a hash of the two
    calls: int  # how many the rank had made in the stream that we follow
    totals: tuple[int | None, ...]  # for each loop, this pass's number over the whole run, from 1
    is_cleanup: bool  # in `finally`, or on the way out of a `with`
    gaps: int  # how often lines had been missed
    has_raised: bool = False
    next_line: int | None = None  # of the next visit in its frame

    @property
    def point(self) -> tuple[int, int]:
        """Ranks that share a point were in step there."""
        return self.address, self.calls

    @property
    def is_in_forward(self) -> bool:
        """Whether the statement runs in a function named `forward`, or in one called from it."""
        return any(visit.code.function == "forward" for visit in self.stack())

    def stack(self) -> list["Visit"]:
        """Outermost first, and itself last."""
        return [*self.caller.stack(), self] if self.caller else [self]


@dataclass
class _Frame:
    code: ev.Code | None
    statements: dict[int, Statement]
    caller: Visit | None
    key: int
    visit: Visit | None = None
    passes: dict[int, int] = field(default_factory=dict)  # by loop; negative if not known
    totals: dict[int, int | None] = field(default_factory=dict)
    callees: Counter[object] = field(default_factory=Counter)  # of the present visit


class Program:
    """The statements of a trace's files, each read once."""

    def __init__(self, trace: Trace) -> None:
        self.statements = functools.cache(lambda file: statements(trace.sources.get(file, [])))


class Path:
    """Reads a rank's lines, one call of a stream at a time."""

    def __init__(self, trace: Trace, program: Program, rank: int, sequence: Ints) -> None:
        self.last: Visit | None = None
        self.gaps = 0
        self._rank, self._program, self._lines = rank, program, trace.lines[rank]
        self._sequence = sequence
        self._frames = [_Frame(None, {}, None, 0)]
        self._totals: Counter[object] = Counter()
        self._is_catching_up = False  # After a gap, a stretch ends with the stack of the moment.
        self._next = 0  # of the rank's stretches

    @property
    def now(self) -> Visit | None:
        """The innermost statement that is running. A function that it called may have ended."""
        return self._frames[-1].visit

    def up_to_call(self, position: int) -> list[Visit]:
        """The visits since the stream's last call, up to this one or to the end of the record."""
        lines, visits = self._lines, list[Visit]()
        end = len(lines.ran)
        if position < len(self._sequence):
            end = bisect.bisect_right(lines.ran_after, self._sequence[position], self._next)
        for stretch in lines.ran[self._next : end]:
            visits += self._follow(lines.stretches[stretch], position)
        self._next = end
        self.last = visits[-1] if visits else self.last
        return visits

    def _follow(self, entries: Ints, calls: int) -> Iterator[Visit]:
        frames, self._is_catching_up = self._frames, False
        for entry in entries:
            frame = frames[-1]
            if entry > 0:
                if frame.code and (visit := self._visit(frame, frame.code, entry, calls)):
                    yield visit
            elif entry <= ev.ENTERED:
                frames.append(self._enter(frame, self._lines.codes[ev.ENTERED - entry]))
            elif entry == ev.UNSEEN:
                self.gaps, self._is_catching_up = self.gaps + 1, True
                frames[:] = [_Frame(None, {}, None, 0)]
            elif entry == ev.LEFT and frame.code:
                frames.pop()
            elif entry == ev.RAISED and frame.visit:
                frame.visit.has_raised = True

    def _enter(self, outer: _Frame, code: ev.Code) -> _Frame:
        function, caller = (code.file, code.line, code.function), outer.visit or outer.caller
        outer.callees[function] += 1
        key = hash((caller and caller.address, function, outer.callees[function]))
        return _Frame(code, self._program.statements(code.file), caller, key)

    def _visit(self, frame: _Frame, code: ev.Code, line: int, calls: int) -> Visit | None:
        statement, before = frame.statements.get(line) or Statement(line), frame.visit
        if before and before.statement.line == statement.line:  # It spans several lines.
            return None
        place: float = statement.line
        # Python visits a `with` once more on the way out.
        is_leaving = statement.kind == "with" and before and before.position[-1] > statement.line
        if is_leaving and before and before.position[-1] <= statement.end + 0.5:
            place = statement.end + 0.5
        self._count_passes(frame, code, statement)
        if before:
            before.next_line = statement.line

        rounds = (number for loop in statement.loops for number in (loop, frame.passes[loop]))
        position = (*rounds, place)
        is_cleanup = statement.is_cleanup or place != statement.line
        frame.visit = Visit(
            code=code,
            statement=statement,
            caller=frame.caller,
            frame=frame.key,
            position=position,
            address=hash((frame.key, position)),
            calls=calls,
            totals=tuple(frame.totals[loop] for loop in statement.loops),
            is_cleanup=is_cleanup or bool(frame.caller and frame.caller.is_cleanup),
            gaps=self.gaps,
        )
        if frame.callees:
            frame.callees.clear()
        return frame.visit

    def _count_passes(self, frame: _Frame, code: ev.Code, statement: Statement) -> None:
        before = frame.visit.statement if frame.visit else None
        if before and before.kind == "loop" and before.line in statement.loops:
            self._totals[code.file, before.line] += 1  # Its body has begun.
        if before is None and statement.loops:
            # The frame may be under way already: a generator resumes, or lines were missed. After
            # missed lines the pass is unknown, so each rank gets a different negative count, and
            # no two ranks are taken to be in the same pass.
            is_lost = self._is_catching_up
            for loop in statement.loops:
                frame.passes[loop] = -2 - self._rank if is_lost else 0
                frame.totals[loop] = None
            if is_lost or statement.loops != (statement.line,):
                return
        if statement.kind == "loop":
            loop = statement.line
            is_again = before is not None and loop in before.loops
            if not is_again or frame.passes[loop] >= 0:
                frame.passes[loop] = frame.passes[loop] + 1 if is_again else 0
                frame.totals[loop] = self._totals[code.file, loop] + 1
