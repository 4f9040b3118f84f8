"""Exercises with sends and receives alone."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ddplab.course.exercises.inputs import Draw
from ddplab.course.exercises.kinds import (
    Attempt,
    Case,
    Mistake,
    Rule,
    Solve,
    by_rank,
    everywhere,
    gives,
    without,
)


def _tensors(draw: Draw) -> Iterator[list[Tensor]]:
    yield from draw.rows()
    yield [draw.fractions(6).view(2, 3) for _ in draw.ranks]
    yield [draw.large(3) for _ in draw.ranks]


def _from_the_left(draw: Draw) -> Iterator[Case]:
    for tensors in _tensors(draw):
        yield by_rank(tensors[-1:] + tensors[:-1], tensor=tensors)


def _sums(draw: Draw) -> Iterator[Case]:
    for tensors in _tensors(draw):
        yield everywhere(torch.stack(tensors).sum(0), tensor=tensors)


def _no_collective(one: Attempt) -> str | None:
    ops = [call.op for calls in one.calls for call in calls if not call.is_p2p]
    return f"The result is right, but do it without {ops[0]}." if ops else None


def _plain_sends(one: Attempt) -> str | None:
    not_plain = without("isend", "irecv", "batch_isend_irecv", "patterns")
    return _no_collective(one) or not_plain(one)


def _whole_tensors_round_the_ring(one: Attempt) -> str | None:
    if broken := _no_collective(one) or without("patterns")(one):
        return broken
    size, whole = len(one.calls), one.case.expected[0].numel()
    sends = [(rank, c) for rank, calls in enumerate(one.calls) for c in calls if c.op == "send"]
    if any(call.numel < whole for _, call in sends):
        return "The result is right, but it sends pieces, and the task asks for whole tensors."
    directions = {((call.peer or 0) - rank) % size for rank, call in sends}
    if directions not in ({1}, {size - 1}):
        return "The result is right, but in a ring every rank sends to its neighbour on one side."
    return None


def _all_wait_in(op: str, one: Attempt) -> bool:
    ops = {calls[-1].op if calls else "" for calls in one.calls}
    return one.run.status == "hung" and not any(one.returned) and ops == {op}


def _forwarded_totals(case: Case) -> list[Tensor]:
    totals = case.each("tensor")
    for _ in totals[1:]:
        totals = [mine + totals[rank - 1] for rank, mine in enumerate(totals)]
    return totals


def _after_steps(case: Case, steps: int) -> list[Tensor]:
    tensors, size = case.each("tensor"), len(case.given)
    return [
        torch.stack([tensors[(rank - step) % size] for step in range(steps + 1)]).sum(0)
        for rank in range(size)
    ]


EXERCISES = {
    "pass_right": Solve(
        _from_the_left,
        "let rank 0 send and then receive, and every other rank receive and then send.",
        [
            Mistake(
                lambda one: _all_wait_in("send", one),
                "a send ends when its peer receives. Which rank here will be the first to receive?",
                "None will, since each is in its own send. The circle opens if the ranks do not "
                "all start with the same call.",
            ),
            Mistake(
                lambda one: _all_wait_in("recv", one),
                "a receive ends when its peer sends. Which rank here will be the next to send?",
                "None will, since each is in its own receive. The circle opens if the ranks do "
                "not all start with the same call.",
            ),
            Mistake(
                gives(lambda case: case.each("tensor")[1:] + case.each("tensor")[:1]),
                "whose tensor did each rank get, and on which side does that rank sit?",
                "Each got the tensor of rank + 1. Its left neighbour is rank − 1.",
            ),
        ],
        sizes=(2, 3, 4, 5),
        rule=Rule(_plain_sends),
    ),
    "ring_sum": Solve(
        _sums,
        "n − 1 times, start sending what you last received to the right, receive from the left, "
        "wait for the send, and add what came to your total.",
        [
            Mistake(
                gives(_forwarded_totals),
                "follow one rank's tensor round the ring. How often does it get added?",
                "This is the result of passing on the running total, which holds tensors that "
                "the neighbour has already added.",
            ),
            Mistake(
                gives(lambda case: _after_steps(case, len(case.given))),
                "which tensor is in your sum twice, and in which step did it arrive?",
                "The rank's own is. After n steps a tensor is back where it started.",
            ),
            Mistake(
                gives(lambda case: _after_steps(case, 1)),
                "whose tensors are in your sum, and whose are not?",
                "It has the rank's own and its left neighbour's. The others need more steps.",
            ),
        ],
        sizes=(2, 3, 4, 5),
        rule=Rule(_whole_tensors_round_the_ring),
    ),
}
