"""The puzzles. The programs of those that the learner must break stand in the notebook too."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist

from ddplab.course.exercises.kinds import Break, Case, Solve, everywhere, reduced
from ddplab.course.exercises.training import weight_after, with_ddp


def _tables(size: int) -> list[Case]:
    table = torch.tensor([[1.0, 10], [2, 20], [3, 30]])
    return [everywhere(table[:, 0] * size, [table] * size)]


def _counts(size: int) -> Iterator[Case]:
    yield everywhere(2 * size, [[1.0, 1.0]] * size)
    yield everywhere(1.5 * (size - 1), [[1.5]] * (size - 1) + [[]])


def _batches(size: int) -> Iterator[Case]:
    good = [torch.tensor([[float(n)]]) for n in (1, 2, 3)]
    # Other data on each rank, but with the same squares, and so the same loss.
    shards = [
        [(-1) ** (rank >> n & 1) * batch for n, batch in enumerate(good)] for rank in range(size)
    ]
    yield everywhere(weight_after(good), shards)
    spoiled = [shards[-1][0], torch.tensor([[math.nan]]), shards[-1][2]]
    yield everywhere(weight_after(good[::2]), [*shards[:-1], spoiled])


def _pairs(size: int) -> list[Case]:
    return [Case([(torch.tensor(float(rank)),) for rank in range(size)], [1, 1, 5, 5][:size])]


def _words(size: int) -> Iterator[Case]:
    yield everywhere({"cat": size}, [["cat"]] * size)
    yield everywhere({"cat": 1, "dog": size - 1}, [["cat"]] + [["dog"]] * (size - 1))
    yield everywhere({"cat": size, "dog": 1}, [["cat"]] * (size - 1) + [["cat", "dog"]])


def batch_loop(rank: int, given: dict[str, int]) -> None:
    mine = range(given["samples"])[rank :: dist.get_world_size()]
    for _ in range(0, len(mine), 4):
        dist.all_reduce(torch.ones(1))


def logging_loop(rank: int, given: dict[str, int]) -> None:
    seen = 0
    for _ in range(6):
        seen += len(range(given["batch"])[rank :: dist.get_world_size()])
        if seen % 10 == 0:
            dist.all_reduce(torch.ones(1))


def padded_accuracy(rank: int, given: dict[str, int]) -> float:
    is_right = torch.arange(given["samples"]) < given["right"]
    sampler = torch.utils.data.DistributedSampler(is_right, shuffle=False)  # type: ignore[arg-type, var-annotated]
    accuracy = is_right[list(sampler)].float().mean()
    dist.all_reduce(accuracy, op=dist.ReduceOp.AVG)
    return (accuracy - is_right.float().mean()).item()


EXERCISES: dict[str, Solve | Break] = {
    "the_best_rank": Solve(
        reduced(torch.max), "a rank without scores still takes part, with a value that cannot win."
    ),
    "the_column": Solve(_tables, "what lies next to what in memory?"),
    "the_empty_sum": Solve(_counts, "what dtype has the sum of nothing?"),
    "the_hasty_reader": Solve(reduced(torch.sum), "is the sum there when you read it?"),
    "the_bad_batch": Solve(_batches, "if one rank skips a step, all must.", use=with_ddp),
    "the_pairs": Solve(_pairs, "who must call new_group?", sizes=(2, 4)),
    "the_vocabulary": Solve(_words, "the ranks need not know the same words."),
    "break_the_loop": Break(
        batch_loop,
        {"samples": range(100, 201), "world_size": range(2, 5)},
        lambda run: run.status == "hung",
        "uneven shards are not enough. They must differ in their number of batches.",
        "It hangs only if the one extra sample starts a new batch, so it can pass for months.",
    ),
    "break_the_logger": Break(
        logging_loop,
        {"batch": range(4, 33), "world_size": range(2, 5)},
        lambda run: run.status == "hung",
        "make `seen` differ, so that the ranks hit multiples of 10 a different number of times.",
        "A condition round a collective must be the same on every rank: count steps, not samples.",
    ),
    "break_the_accuracy": Break(
        padded_accuracy,
        {"samples": range(5, 51), "right": range(51), "world_size": range(2, 5)},
        lambda run: run.status == "ok" and run.results[0] > 0.14,
        "have as many repeats as you can, in as small a dataset, and let them all be right.",
        "The error is largest on small datasets and many ranks, which is what validation has.",
    ),
}
