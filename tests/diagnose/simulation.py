"""A model of ranks that run generated programs, and write the events that real ones would.

It shares no code with the diagnosis: a call ends when all of its partners have been posted.
"""

import itertools
import random
from dataclasses import dataclass, field

from hypothesis import strategies as st

from ddplab._trace import events as ev
from ddplab._trace.trace import Trace

SYMMETRIC = ["all_reduce", "all_gather", "barrier"]


def call(op, line, blocks=(), group="world", **arguments):
    if op != "barrier":
        arguments = {"dtype": "float32", "shape": (2,), **arguments}
    stack = (ev.Frame("model.py", line, "main"),)
    return ev.Call(op, group, op, stack, (tuple(blocks),), **arguments)


def _sketch(made):
    return f"{made.stack[0].line}:{made.op}{list(made.shape)}@{made.group}"


@dataclass(repr=False)
class Program:
    size: int
    groups: dict
    segments: list = field(default_factory=list)  # each holds a list of calls for each rank

    def __repr__(self):
        """Short enough to read when a property fails."""
        ranks = (map(_sketch, self.calls(rank)) for rank in range(self.size))
        return "\n".join([str(self.groups), *map(" ".join, ranks)])

    def calls(self, rank):
        return [made for segment in self.segments for made in segment[rank]]


@st.composite
def correct_programs(draw):
    size = draw(st.integers(2, 5))
    part = draw(st.lists(st.integers(0, size - 1), min_size=2, unique=True))
    program = Program(size, {"world": tuple(range(size)), "part": tuple(sorted(part))})
    lines = itertools.count(10, 10)

    def statement(around):
        line, kind = next(lines), draw(st.sampled_from(["plain", "plain", "arms", "message"]))
        if kind == "message":
            source, target = draw(st.permutations(range(size)))[:2]
            arms = [[*around, ev.Block("branch", line, arm)] for arm in (0, 1)]
            ends = {
                source: call("send", line + 1, arms[0], peer=target),
                target: call("recv", line + 3, arms[1], peer=source),
            }
            return [[ends[rank]] if rank in ends else [] for rank in range(size)]
        group = draw(st.sampled_from(["world", "world", "part"]))
        members, op = program.groups[group], draw(st.sampled_from([*SYMMETRIC, "broadcast"]))
        arguments = {"peer": draw(st.sampled_from(members))} if op == "broadcast" else {}
        arguments |= {} if op == "barrier" else {"shape": (draw(st.integers(1, 2)),)}
        odd = draw(st.sampled_from(members))

        def made_by(rank):
            if kind == "plain":
                return call(op, line, around, group, **arguments)
            arm = int(rank == odd)
            blocks = [*around, ev.Block("branch", line, arm)]
            return call(op, line + 1 + 2 * arm, blocks, group, **arguments)

        return [[made_by(rank)] if rank in members else [] for rank in range(size)]

    for _ in range(draw(st.integers(1, 5))):
        rounds = draw(st.integers(1, 4))
        around = [ev.Block("loop", next(lines))] if rounds > 1 else []
        body = [statement(around) for _ in range(draw(st.integers(1, 3)))]
        program.segments.append([[c for s in body for c in s[r]] * rounds for r in range(size)])
    return program


def simulate(program, seed, after_each_step=lambda trace: None, most_steps=None, crash=None):
    """Run ranks in a random order until none can move. `crash` is a rank and a call number."""
    order, clock = random.Random(seed), itertools.count(1.0)
    trace, todo = Trace(program.size), [program.calls(rank) for rank in range(program.size)]
    posted, waiting, over = {}, {}, set()
    for rank in range(program.size):
        groups = [ev.Group(name, ranks) for name, ranks in program.groups.items()]
        trace.add(rank, [ev.Started(0.5), *groups])

    def channel(rank, made):
        if made.op in ("send", "recv"):
            ends = (rank, made.peer) if made.op == "send" else (made.peer, rank)
            return ends, ends
        return made.group, program.groups[made.group]

    def can_move(rank):
        if rank not in waiting:
            return rank not in over
        name, members = channel(rank, waiting[rank])
        position = len(posted[name, rank])
        met = [posted.get((name, member), [])[position - 1 : position] for member in members]
        wires = {
            (c.op, c.peer, c.shape) if isinstance(name, str) else c.shape for m in met for c in m
        }
        return all(met) and len(wires) == 1

    for _ in range(most_steps if most_steps is not None else 10**6):
        movable = list(filter(can_move, range(program.size)))
        if not movable:
            break
        rank, now = order.choice(movable), next(clock)
        number = len(trace.ranks[rank].ids)
        if waiting.pop(rank, None):
            trace.add(rank, [ev.Done(now, 0)])
        elif crash == (rank, number):
            error = ev.Error("ValueError", "injected", (ev.Frame("model.py", 1),))
            trace.add(rank, [ev.Raised(now, error), ev.Finished(now)])
            over.add(rank)
        elif number == len(todo[rank]):
            trace.add(rank, [ev.Finished(now)])
            over.add(rank)
        else:
            made = waiting[rank] = todo[rank][number]
            posted.setdefault((channel(rank, made)[0], rank), []).append(made)
            trace.add(rank, [ev.Define(number, made), ev.Begin(number, now, 0, True)])
        after_each_step(trace)
    trace.stopped_at = next(clock)
    return trace
