"""Exercises on gathering tensors of different lengths, and putting them in order."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DistributedSampler

from ddplab.course.exercises.kinds import (
    Attempt,
    Case,
    Draw,
    Mistake,
    Rule,
    Solve,
    all_give,
    everywhere,
    found,
    only,
    without,
)
from ddplab.course.runs import shards


def _scores(draw: Draw) -> Iterator[Case]:
    unusual = torch.tensor([math.inf, -math.inf, math.nan, -1e9, -999.0, -100.0, 1e-30, 0.0])
    with_unusual = [draw.small(1), unusual, *(draw.small(2) for _ in draw.ranks[2:])]
    large = [draw.large(rank + 1) for rank in draw.ranks]
    for parts in [*draw.shards(), with_unusual, [torch.zeros(0)] * draw.size, large]:
        yield everywhere(torch.cat(parts), scores=parts)


def _has_length(one: Attempt, sign: int) -> bool:
    """Whether rank 0's result is a flat tensor that is too long (1) or too short (-1)."""
    got = one.results[0] if one.results else None
    if not isinstance(got, Tensor) or got.dim() != 1:
        return False
    return (len(got) - len(one.case.expected[0])) * sign > 0


def _padded_scores(case: Case) -> Tensor:
    return pad_sequence(case.each("scores"), batch_first=True).flatten()


def _predictions(draw: Draw) -> Iterator[Case]:
    def case(values: Tensor, shuffle: bool = False) -> Case:
        data: Any = values
        seed = draw.randrange(1000)
        indices = [
            torch.tensor(list(DistributedSampler(data, draw.size, rank, shuffle, seed)))
            for rank in draw.ranks
        ]
        return everywhere(values, values=[values[mine] for mine in indices], indices=indices)

    size = draw.size
    for length in (2 * size, 2 * size + 1):
        yield case(draw.distinct(length))
    for shuffle in (False, True):
        for length in (2 * size, 2 * size + 1, 3 * size - 1):
            yield case(draw.tied(length), shuffle)
            yield case(draw.fractions(length), shuffle)
        yield case(draw.negative(size + 1).long(), shuffle)
    yield case(draw.small(1))
    yield case(draw.large(size + 1))
    yield case(draw.fractions(301), shuffle=True)


def _rankings(draw: Draw) -> Iterator[Case]:
    for numbers in (draw.distinct, draw.distinct, draw.negative, draw.tied, draw.fractions):
        scores = numbers(draw.size)
        yield everywhere(scores.sort(descending=True).values, score=scores.split(1))


def _stacks(draw: Draw) -> Iterator[Case]:
    matrices = [draw.fractions(6).view(2, 3) for _ in draw.ranks]
    for tensors in [*draw.rows(), matrices, [draw.large(2) for _ in draw.ranks]]:
        yield everywhere(torch.stack(tensors), tensor=tensors)


def _dealt_outputs(draw: Draw) -> Iterator[Case]:
    def case(outputs: Tensor) -> Case:
        sharded = [outputs[mine] for mine in shards(len(outputs), draw.size, "padded")]
        return everywhere(outputs, outputs=sharded, length=[len(outputs)] * draw.size)

    for length in (2 * draw.size, 2 * draw.size + 1, 3 * draw.size - 1, 1):
        yield case(draw.distinct(length))
        yield case(draw.tied(2 * length).view(length, 2))
    yield case(draw.large(draw.size + 1))
    yield case(draw.fractions(6 * 101).view(101, 2, 3))


EXERCISES = {
    "scoreboard": Solve(
        _rankings,
        "preallocate a list with a tensor for each rank, all_gather into it, join it with "
        "`torch.cat`, and return `.sort(descending=True).values`.",
        [
            Mistake(
                all_give(lambda case: case.expected[0].flip(0)),
                "every score is there. Which one should come first?",
            ),
            Mistake(
                lambda one: (
                    hasattr(one.results[0], "indices") and isinstance(one.results[0], tuple)
                ),
                "sorting has given you a pair. Which half of it do you need?",
            ),
        ],
    ),
    "gather_by_broadcast": Solve(
        _stacks,
        "for each rank in turn, broadcast a clone of your tensor with that rank as `src`, and "
        "stack the clones.",
        [
            Mistake(
                all_give(lambda case: torch.stack(case.each("tensor")[:1] * len(case.given))),
                "every row holds rank 0's values. What did the later senders still hold when "
                "their turn came?",
                "A broadcast overwrites its tensor on every rank but the source. Either rank 0 "
                "was the source each time, or the first call has destroyed the others' values.",
            ),
        ],
        rule=Rule(only("broadcast")),
    ),
    "gather_epoch": Solve(
        _dealt_outputs,
        "all_gather the outputs, stack them along dimension 1, flatten the first two dimensions, "
        "and keep the first `length` rows.",
        [
            Mistake(
                all_give(lambda c: torch.cat(c.each("outputs"))[: c.given[0]["length"]]),
                "which rank has the dataset's second sample, and where is that in your result?",
                "Your result lists all of rank 0's rows first. But the sampler hands out the "
                "samples to the ranks in turn, so every rank's first row comes before any rank's "
                "second row.",
            ),
            Mistake(
                lambda one: _has_length(one, 1),
                "your result is longer than the dataset. What are the extra rows?",
                "They are the sampler's padding, which comes last once the rows are in dataset "
                "order.",
            ),
        ],
        rule=Rule(without("patterns", "accelerate")),
    ),
    "gather_all": Solve(
        _scores,
        "gather the sizes, pad your tensor to the largest, gather the padded tensors, cut each "
        "back to its rank's size, and join them.",
        [
            Mistake(
                found("different-arguments"),
                "what does a rank know of the others' tensors when it makes that call?",
                "A collective does not send the shape or the dtype, so the ranks must agree on "
                "both before they make the call.",
            ),
            Mistake(
                all_give(_padded_scores),
                "which of the values in your result did no rank have?",
                "The padding is still there. Each rank's part must be cut back to its own size.",
            ),
            Mistake(
                lambda one: _has_length(one, -1),
                "which scores are missing from your result, and what do they have in common?",
                "Every score must come back, whatever its value or its rank. Any float can be a "
                "score, so only the sizes can tell a score from padding.",
            ),
        ],
        rule=Rule(without("gather_ragged", "patterns", "torchmetrics", "accelerate", "lightning")),
    ),
    "restore_order": Solve(
        _predictions,
        "gather the values and the indices, make a tensor as long as the largest index plus one, "
        "and write each value to the place that its index names.",
        [
            Mistake(
                all_give(lambda case: torch.cat(case.each("values"))),
                "that is the order of the ranks. Which argument knows the order of the dataset?",
            ),
            Mistake(
                all_give(lambda case: case.expected[0].unique()),
                "what if a later sample has a smaller value, or two samples have the same one?",
                "Your result is the distinct values, sorted. But a value does not tell you its "
                "position, or whether it is a repeat. Only its index does.",
            ),
            Mistake(
                lambda one: _has_length(one, 1),
                "your result is longer than the dataset. Which indices did the ranks get?",
                "The sampler repeats samples to make the shards even, and each should count once.",
            ),
        ],
        rule=Rule(without("all_gather_in_order")),
    ),
}
