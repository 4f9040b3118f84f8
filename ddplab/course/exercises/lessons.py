"""Exercises on collectives, shards and metrics."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ddplab.course.exercises.kinds import Case, Solve, everywhere, reduced, shardings
from ddplab.course.runs import shards

_COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "reduce",
    "gather",
    "broadcast",
)


def _rows(size: int, length: int) -> list[Tensor]:
    return [torch.arange(1.0, length + 1) * 10**rank for rank in range(size)]


def _from_the_left(size: int) -> Iterator[Case]:
    for rows in (_rows(size, 1), _rows(size, 4)):
        yield Case([(row,) for row in rows], rows[-1:] + rows[:-1])


def _on_rank_zero(size: int) -> list[Case]:
    rows = _rows(size, 2)
    return [Case([(row,) for row in rows], [torch.cat(rows).mean()] + [None] * (size - 1))]


def _stopping(size: int) -> Iterator[Case]:
    yield everywhere(3, [[0.9, 0.8, 0.7]] * size)
    for rank in range(size):
        yield everywhere(2, [[0.9, 0.4 if r == rank else 0.8, 0.7] for r in range(size)])


def _sharding(size: int) -> Iterator[Case]:
    for length in (size, 2 * size + 1, 1):
        yield Case([(length,)] * size, shards(length, size, "unpadded"))


def _ordering(size: int) -> Iterator[Case]:
    for length in (2 * size, 2 * size + 1):
        padded = [torch.tensor(shard) for shard in shards(length, size, "padded")]
        yield everywhere(torch.arange(length) * 10, [10 * shard for shard in padded], padded)


def _accuracies(size: int) -> Iterator[Case]:
    for whole, parts in shardings(size):
        labels = [torch.full_like(part, 3).long() for part in parts]
        yield everywhere((whole == 3).float().mean(), [part.long() for part in parts], labels)


def _histograms(size: int) -> Iterator[Case]:
    for whole, parts in shardings(size):
        yield everywhere(torch.histc(whole / 6, 4, 0, 1), [part / 6 for part in parts], [4] * size)


def _as_metric(kind: Any, errors: Tensor) -> list[Any]:
    metric = pickle.loads(pickle.dumps(kind()))
    for some in errors.split(2):
        metric.update(1 - some, torch.ones_like(some))
    return [metric.compute(), metric.compute()]


def _moved(kind: Any) -> dict[str, bool]:
    """Looks at all of a model's tensors, wherever they are kept."""

    def devices(value: Any) -> set[str]:
        if isinstance(value, Tensor):
            return {value.device.type}
        value = vars(value) if isinstance(value, nn.Module) else value
        items = value.values() if isinstance(value, dict) else value if type(value) is list else ()
        return set().union(*map(devices, items))

    return {"a tensor is left on the CPU": "cpu" in devices(kind().to("meta"))}


def _for_workers(size: int) -> Iterator[Case]:
    for worker, workers in ((0, 1), (0, 2), (1, 2)):
        mine = [list(range(12))[rank::size][worker::workers] for rank in range(size)]
        yield Case([(list(range(12)), worker, workers)] * size, mine)


def _environments(size: int) -> Iterator[Case]:
    for node, per_node in ((0, size), (1, 4), (3, 8)):
        ranks = [node * per_node + local for local in range(size)]
        yield Case([(rank, per_node) for rank in ranks], [divmod(rank, per_node) for rank in ranks])


def _timings(size: int) -> Iterator[Case]:
    for slow in range(size):
        yield everywhere(slow, [9.5 if rank == slow else 0.25 for rank in range(size)])


def _named(size: int) -> Iterator[Case]:
    mean = {"loss": 1 + (size - 1) / 2, "accuracy": 0.5}
    dicts = [{"loss": 1.0 + rank, "accuracy": 0.5} for rank in range(size)]
    yield everywhere(mean, dicts)
    yield everywhere(mean, [*dicts[:-1], dict(reversed(dicts[-1].items()))])


EXERCISES = {
    "share_seed": Solve(
        lambda size: [everywhere(41, list(range(41, 41 + size)))],
        "broadcast overwrites a tensor in place, on every rank but the source.",
    ),
    "global_mean": Solve(
        reduced(torch.mean), "a mean of means is wrong if lengths differ. Reduce sums and counts."
    ),
    "pass_right": Solve(
        _from_the_left, "send to rank + 1, and receive from rank − 1.", without=_COLLECTIVES
    ),
    "ring_sum": Solve(
        lambda size: [everywhere(sum(_rows(size, 2)), _rows(size, 2))],
        "pass on what you last received, not your running total, and do so n − 1 times.",
        sizes=(2, 3, 4),
        without=_COLLECTIVES,
    ),
    "mean_for_the_log": Solve(_on_rank_zero, "only rank 0 returns the mean."),
    "stop_together": Solve(_stopping, "all_reduce the flag, and let every rank act on the result."),
    "my_shard": Solve(_sharding, "rank r takes r, r + world_size, and so on, and no more."),
    "evaluate": Solve(reduced(torch.sum), "add up locally, and reduce once, after the loop."),
    "gather_all": Solve(
        reduced(torch.clone), "trim each rank's tensor to its own size: real values can be 0 too."
    ),
    "restore_order": Solve(_ordering, "write each value to the place that its index names."),
    "global_accuracy": Solve(_accuracies, "reduce the hits and the count, and divide last."),
    "histogram": Solve(_histograms, "a score of exactly 1 belongs in the last bin. Then add up."),
    "mae_module": Solve(
        reduced(lambda errors: [errors.mean()] * 2),
        "compute is called twice here. Reduce a copy of the state, or the second call adds again.",
        sizes=(1, 3),
        use=_as_metric,
    ),
    "follow_the_device": Solve(
        lambda size: [Case([()], [{"a tensor is left on the CPU": False}])],
        "`.to()` moves buffers and an nn.ModuleDict, but no plain tensor and no plain dict.",
        sizes=(1,),
        use=_moved,
    ),
    "locate": Solve(_environments, "ranks are numbered node by node.", sizes=(2,)),
    "worker_shard": Solve(_for_workers, "slice by rank first, and slice that by worker."),
    "who_is_behind": Solve(
        lambda size: [
            everywhere([2], [[88, 88, 87]]),
            everywhere([], [[5, 5]]),
            everywhere([0, 1], [[3, 6, 7]]),
        ],
        "a rank is behind if any other has queued more.",
        sizes=(1,),
    ),
    "slowest_rank": Solve(_timings, "the largest time is not enough: gather them to see whose."),
    "mean_by_name": Solve(_named, "go through the names in one order on every rank."),
}
