"""Finds the statement that put the ranks' calls out of step.

Ranks are in step at a visit that all made, after equally many calls. Most branches that differ do
no harm, as `if rank == 0: print(loss)` does none: the ranks are in step again after it. So are two
ranks that each skip another batch. We therefore look for the *last* visit at which they were in
step. The call that comes first after it, in the program's order, is the one that some ranks made
and the others passed by. The branch or loop that led there is the line to change.

What a finding holds of a parting: its line and step, and the source with what each rank ran.
"""

import itertools
import textwrap
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from ddplab._diagnose.divergence.paths import Path, Program, Visit
from ddplab._diagnose.rank_state import rank_state
from ddplab._trace import words
from ddplab._trace.events import Call
from ddplab._trace.findings import Excerpt, Mark, Parted, Quoted
from ddplab._trace.trace import Stream, Trace

_MOST_KEPT = 2000  # visits after the parting, for the excerpt
_MOST_BRANCHES = 64
Visits = dict[int, list[Visit]]  # by rank


@dataclass
class Parting:
    """One visit that all ranks made, and what each did from there."""

    how: Literal["branch", "loop", "inline", "exception"]
    visits: dict[int, Visit]
    after: Visits

    @property
    def visit(self) -> Visit:
        return self.visits[min(self.visits)]

    @property
    def takers(self) -> list[int]:
        """The ranks that took the branch, went round the loop or raised. Empty if not seen."""
        if self.how == "exception":
            return [rank for rank, visit in self.visits.items() if visit.has_raised]
        body = self.visit.statement.body
        inside = [rank for rank, visit in self.visits.items() if (visit.next_line or 0) in body]
        return inside if len(inside) < len(self.visits) else []


@dataclass
class Divergence:
    """The first call that some ranks made, after the last visit at which all were in step."""

    position: int  # in the stream
    made: dict[int, int]  # by the ranks that came to it, its number
    instead: dict[int, int | None]  # by each other rank, its call at that position
    where: Visit  # the statement that was running on all ranks when they parted
    cause: Parting | None = None  # the branch or loop on which the call depends
    clue: Parting | None = None  # without one: a branch that differed earlier in this pass
    raised_first: bool = False  # a rank left the call behind by way of an exception


@dataclass
class _InStep:
    """The last stretch between two calls in which the ranks were in step."""

    position: int
    visits: Visits
    points: set[tuple[int, int]]  # those that all share
    now: dict[int, Visit | None]  # where each was when it made its call
    branches: list[tuple[Parting, bool]]  # that differed lately, and whether each had ever agreed
    later: Visits = field(default_factory=dict)


def find(trace: Trace, stream: Stream, position: int, ranks: Collection[int]) -> Divergence | None:
    """`position` is where the trouble shows. None if the lines do not tell."""
    sequences = {rank: trace.sequence(stream, rank) for rank in sorted(ranks)}
    ids = {trace.ranks[r].ids[index] for r, calls in sequences.items() for index in calls}
    if any(trace.calls[i].in_thread for i in ids) or not all(trace.lines[r].ran for r in ranks):
        return None
    program = Program(trace)
    paths = {rank: Path(trace, program, rank, calls) for rank, calls in sequences.items()}
    last = _last_in_step(paths, position)
    if last is None or any(paths[r].gaps > _last_shared(last, r)[0].gaps for r in ranks):
        return None
    calls = {
        rank: sequence[last.position] if last.position < len(sequence) else None
        for rank, sequence in sequences.items()
    }
    found = _diverge(trace, last, calls, with_cleanup=True)
    # After `continue` in a `with` block, all ranks leave the block, and only then differ.
    if found and not found.cause:
        again = _diverge(trace, last, calls, with_cleanup=False)
        return again if again and again.cause else found
    return found


def _last_in_step(paths: dict[int, Path], end: int) -> _InStep | None:
    last: _InStep | None = None
    differed: deque[tuple[Parting, bool]] = deque(maxlen=_MOST_BRANCHES)
    agreed: set[object] = set()
    for position in range(end + 1):
        # One statement may make several calls, so the last visit still counts after the first.
        before = {rank: [path.last] if path.last else [] for rank, path in paths.items()}
        new = {rank: path.up_to_call(position) for rank, path in paths.items()}
        visits = {rank: before[rank] + new[rank] for rank in paths}
        points = set.intersection(*({visit.point for visit in v} for v in visits.values()))
        if points:
            _compare_branches(new, points, differed, agreed)
            now = {rank: path.now for rank, path in paths.items()}
            last = _InStep(position, visits, points, now, list(differed))
        elif last:
            for rank, more in new.items():
                kept = last.later.setdefault(rank, [])
                kept += more[: _MOST_KEPT - len(kept)]
    return last


def _compare_branches(
    visits: Visits,
    points: set[tuple[int, int]],
    differed: deque[tuple[Parting, bool]],
    agreed: set[object],
) -> None:
    shared = {
        rank: [
            (n, v) for n, v in enumerate(mine) if v.statement.kind == "branch" and v.point in points
        ]
        for rank, mine in visits.items()
    }
    for row in zip(*shared.values(), strict=False):
        first = row[0][1]
        branch = first.code.file, first.statement.line
        if len({visit.next_line for _, visit in row}) == 1:
            agreed.add(branch)
        elif not first.statement.only_calls and len({visit.point for _, visit in row}) == 1:
            places = dict(zip(visits, row, strict=True))
            after = {r: visits[r][n + 1 : n + _MOST_KEPT] for r, (n, _) in places.items()}
            parting = Parting("branch", {r: visit for r, (_, visit) in places.items()}, after)
            differed.append((parting, branch in agreed))


def _last_shared(last: _InStep, rank: int, with_cleanup: bool = True) -> list[Visit]:
    """The rank's visits from the last one that all share. Empty if there is none."""
    visits = last.visits[rank]
    for number in reversed(range(len(visits))):
        if visits[number].point in last.points and (with_cleanup or not visits[number].is_cleanup):
            return visits[number:]
    return []


def _diverge(
    trace: Trace, last: _InStep, calls: dict[int, int | None], with_cleanup: bool
) -> Divergence | None:
    tails = {rank: _last_shared(last, rank, with_cleanup) for rank in calls}
    if not all(tails.values()) or len({tail[0].point for tail in tails.values()}) > 1:
        return None
    stacks = {rank: tail[0].stack() for rank, tail in tails.items()}

    def progress(rank: int) -> tuple[object, ...]:
        """The smaller, the earlier in the program the rank made its call, or stands."""
        if calls[rank] is None and trace.ranks[rank].is_over:
            return (1,)
        frames = _still_running(stacks[rank], last.now[rank])
        # If a library made both calls, the rank that ran less of the user's code made it sooner.
        lately = _still_running(stacks[rank], tails[rank][-1])
        return -len(frames), frames[-1].position if frames else (), -len(lately)

    earliest = min(map(progress, calls))
    first = [rank for rank in calls if progress(rank) == earliest]
    made = {rank: index for rank in first if (index := calls[rank]) is not None}
    running = _still_running(stacks[first[0]], last.now[first[0]])
    if len(made) < len(first):
        return None
    instead = {rank: index for rank, index in calls.items() if rank not in made}
    where = stacks[first[0]][max(len(running), 1) - 1]
    found = Divergence(last.position, made, instead, where)

    if running and instead:
        after = {rank: tail[1:] + last.later.get(rank, []) for rank, tail in tails.items()}
        call = trace.call(first[0], made[first[0]])
        found.cause = _decider(stacks, after, running, call, list(instead))
        found.raised_first = any(
            _raised_before(tails[rank], running[-1], stacks[rank]) for rank in instead
        )
    if found.cause is None:
        found.clue = _clue(last, tails[first[0]][0])
    return found


def _still_running(stack: list[Visit], visit: Visit | None) -> list[Visit]:
    """Of a later visit's stack, the part that lies in the same frames."""
    pairs = zip(stack, visit.stack() if visit else [], strict=False)
    return [new for _, new in itertools.takewhile(lambda p: p[0].frame == p[1].frame, pairs)]


def _decider(
    stacks: Visits, after: Visits, running: list[Visit], call: Call, others: list[int]
) -> Parting | None:
    """`running` is the stack of the call, as far as it lies in frames that all ranks entered."""
    depth = len(running) - 1

    def parting(how: Literal["branch", "loop", "inline", "exception"], level: int) -> Parting:
        return Parting(how, {rank: stack[level] for rank, stack in stacks.items()}, after)

    innermost = parting("branch", -1)
    visit = parting("branch", depth).visit
    statement, has_moved_on = visit.statement, running[-1].address != visit.address
    if all(stacks[rank][depth].has_raised for rank in others) and has_moved_on:
        # `if bad: raise`, in a function that the statement called, is the better line.
        is_a_branch = innermost.visit.statement.kind == "branch" and innermost.takers
        return innermost if is_a_branch else parting("exception", depth)
    if has_moved_on and statement.kind in ("branch", "loop"):
        return parting("loop" if statement.kind == "loop" else "branch", depth)
    if not has_moved_on and _is_conditional(call, visit):
        return parting("inline", depth)
    return None


def _is_conditional(call: Call, visit: Visit) -> bool:
    """As in `x = mean(y) if rank == 0 else None`, or in `for x in xs: mean(x)` on one line."""
    statement = visit.statement
    for frame, blocks in zip(call.stack, call.blocks, strict=True):
        if frame.file == visit.code.file and frame.line in statement.header:
            own = [block for block in blocks if block.line in statement.header]
            # A call in `for x in gather(xs):` counts as inside that loop, and is made in any case.
            is_loop_header = statement.kind == "loop" and bool(statement.body)
            if len(own) > (1 if is_loop_header else 0):
                return True
    return False


def _raised_before(tail: list[Visit], call: Visit, stack: list[Visit]) -> bool:
    """Whether a rank raised before it had passed the place where others made their call."""
    for visit in [*stack, *tail]:
        level = next((v for v in visit.stack() if v.frame == call.frame), None)
        if visit.has_raised and level and level.position <= call.position:
            return True
    return False


def _clue(last: _InStep, where: Visit) -> Parting | None:
    """The last branch in this pass on which the ranks differed, although they had agreed before.

    A branch on which they never agreed, such as `if rank == 0`, counts only inside forward().
    """
    in_a_loop = next((visit for visit in reversed(where.stack()) if visit.statement.loops), None)

    def is_in_this_pass(visit: Visit) -> bool:
        if in_a_loop is None:
            return visit.calls == last.position
        this_pass = in_a_loop.position[:-1]
        levels = (v for v in visit.stack() if v.frame == in_a_loop.frame)
        return any(v.position[: len(this_pass)] == this_pass for v in levels)

    recent = [pair for pair in reversed(last.branches) if is_in_this_pass(pair[0].visit)]
    # What a model does decides which parameters get a gradient, from the first step on.
    in_the_model = [parting for parting, _ in recent if parting.visit.is_in_forward]
    candidates = [parting for parting, had_agreed in recent if had_agreed] + in_the_model
    return candidates[0] if candidates else None


_MOST_LINES = 12
_MOST_SIDES = 4


def parted(trace: Trace, parting: Parting, makers: list[int]) -> Parted:
    visit = parting.visit
    step = training_step(trace, visit) or next(reversed(loops_around(visit).values()), None)
    return Parted(visit.code.file, visit.statement.line, parting.takers or makers, step)


def loops_around(visit: Visit) -> dict[tuple[str, int], int | None]:
    """By each loop's file and line, outermost first: which of all its passes this is."""
    return {
        (level.code.file, line): total
        for level in visit.stack()
        for line, total in zip(level.statement.loops, level.totals, strict=True)
    }


def training_step(trace: Trace, visit: Visit) -> int | None:
    """The pass of the loop around the visit in which backward() is called, if there is one."""
    training = set()
    for call in (call for call in trace.calls if call.is_in_backward):
        loops = (
            (frame.file, block.line)
            for frame, blocks in zip(call.stack, call.blocks, strict=True)
            for block in reversed(blocks)
            if block.kind == "loop"
        )
        training.add(next(loops, None))
    passes = [total for loop, total in loops_around(visit).items() if loop in training]
    return passes[-1] if passes else None


def excerpt(trace: Trace, parting: Parting) -> Excerpt | None:
    code, statement = parting.visit.code, parting.visit.statement
    source = trace.sources.get(code.file, [])
    ran = {rank: _ran(visit, parting.after[rank]) for rank, visit in parting.visits.items()}
    here = {rank: _stands(trace, rank, parting.visit) for rank in ran}
    sides = words.group_by(ran, lambda rank: (frozenset(ran[rank]), here[rank]))
    sides = dict(list(sides.items())[:_MOST_SIDES])

    # From the line down to where the ranks' ways have met again, and then where each stands.
    apart = set.union(*ran.values()) - set.intersection(*ran.values())
    at_least = statement.body.start if statement.body else statement.header.stop - 1
    end = min(max(at_least, statement.line, *apart), statement.line + _MOST_LINES - 1)
    numbers = {*range(statement.line, end + 1), *(line for _, line in sides if line)}
    shown = [n for n in sorted(numbers) if 0 < n <= len(source) and source[n - 1].strip()]
    if not shown:
        return None
    text = textwrap.dedent("\n".join(source[n - 1].rstrip().expandtabs() for n in shown))

    def mark(number: int, lines: frozenset[int], stands: int | None) -> Mark:
        if number == stands and _awaits_a_handle(trace, sides[lines, stands][0]):
            return "awaited"
        if number == stands:
            return "later" if number not in lines and loops_around(parting.visit) else "here"
        return "ran" if number in lines else ""

    quoted = [
        Quoted(number, line[:200], [mark(number, *side) for side in sides])
        for number, line in zip(shown, text.split("\n"), strict=True)
    ]
    return Excerpt(list(sides.values()), quoted)


def _ran(start: Visit, after: list[Visit]) -> set[int]:
    """The lines of its frame that a rank ran, until the loop around them began its next pass."""
    lines = set(start.statement.header)
    this_pass, loops = start.position[:-1], start.statement.loops
    for visit in (visit for visit in after if visit.frame == start.frame):
        is_in_the_loop = visit.statement.loops[: len(loops)] == loops
        if is_in_the_loop and visit.position[: len(this_pass)] != this_pass:
            break
        lines.update(visit.statement.header)
    return lines


def _awaits_a_handle(trace: Trace, rank: int) -> bool:
    index = rank_state(trace, rank).call
    return index is not None and trace.call(rank, index).needs_wait


def _stands(trace: Trace, rank: int, visit: Visit) -> int | None:
    """The line of the visit's function on which the rank is now, or made the call it waits for."""
    for frame in rank_state(trace, rank).stack:
        if (frame.file, frame.function) == (visit.code.file, visit.code.function):
            return frame.line
    return None
