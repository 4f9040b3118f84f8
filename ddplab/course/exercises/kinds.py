"""Two kinds of exercise: write a function that works, or find the input that breaks ours."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddplab._api.run import Run


class Case(NamedTuple):
    arguments: Sequence[tuple[Any, ...]]  # for each rank
    expected: Sequence[Any]  # likewise


class Solve(NamedTuple):
    cases: Callable[[int], Iterable[Case]]  # for a world size, simplest first
    hint: str  # for a wrong result of which the trace says nothing
    sizes: tuple[int, ...] = (2, 3)
    use: Callable[..., Any] = operator.call  # on a rank: the learner's function, its arguments
    without: tuple[str, ...] = ()  # operations that would make it too easy


class Break(NamedTuple):
    program: Callable[[int, dict[str, int]], object]
    limits: dict[str, range]
    is_broken: Callable[[Run], bool]
    hint: str
    moral: str


def everywhere(expected: Any, *columns: Sequence[Any]) -> Case:
    """Each column has an argument for each rank. All ranks should return the same."""
    return Case(list(zip(*columns, strict=True)), [expected] * len(columns[0]))


def shardings(size: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Values and their shards: even, then uneven, then with an empty one."""
    for lengths in ([2] * size, [3] + [1] * (size - 1), [*range(size - 1, -1, -1)]):
        values = (torch.arange(float(sum(lengths))) * 5 + 3) % 7
        yield values, [shard.clone() for shard in values.split(lengths)]


def reduced(function: Callable[[Tensor], Any]) -> Callable[[int], list[Case]]:
    """Each rank gets a shard, and should return this function of all the values."""
    return lambda size: [everywhere(function(whole), shards) for whole, shards in shardings(size)]
