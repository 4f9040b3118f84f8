"""Exercises in which the learner trains a model. The reference is always one process."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from ddplab.course.exercises.kinds import Case, Solve, everywhere, shardings


def model() -> nn.Linear:
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def with_ddp(fn: Callable[..., Any], *args: Any) -> float:
    """Give the learner a DDP model and its optimizer, and return the weight afterwards."""
    wrapped = DistributedDataParallel(model())
    fn(wrapped, torch.optim.SGD(wrapped.parameters(), lr=0.01), *args)
    return float(wrapped.module.weight.item())


def weight_after(steps: list[Tensor]) -> float:
    """One process's, with the loss `model(batch).square().mean()`."""
    alone = model()
    optimizer = torch.optim.SGD(alone.parameters(), lr=0.01)
    for batch in steps:
        optimizer.zero_grad()
        alone(batch).square().mean().backward()
        optimizer.step()
    return alone.weight.item()


def _gradient(fn: Callable[..., Any], gradient: float) -> list[Any]:
    layers = nn.Sequential(model(), model().requires_grad_(False))
    layers(torch.tensor([gradient])).backward()
    fn(layers)
    return [parameter.grad for parameter in layers.parameters()]


def _gradients(size: int) -> list[Case]:
    return [everywhere([torch.tensor([[(size - 1) / 2]]), None], [float(r) for r in range(size)])]


def _accumulated(fn: Callable[..., Any], batches: list[Tensor]) -> dict[str, Any]:
    wrapped, buckets = DistributedDataParallel(model()), []

    def count(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        buckets.append(bucket.index())
        return allreduce_hook(group, bucket)

    wrapped.register_comm_hook(None, count)
    fn(wrapped, batches)
    return {"gradient": wrapped.module.weight.grad.item(), "all_reduces": len(buckets)}


def _micro_batches(size: int) -> Iterator[Case]:
    for count in (1, 3):
        batches = [[torch.tensor([rank + 1.0])] * count for rank in range(size)]
        yield everywhere({"gradient": count * (size + 1) / 2, "all_reduces": 1}, batches)


def _datasets(size: int) -> list[Case]:
    data = torch.arange(2.0 * size).view(-1, 1)
    return [everywhere(weight_after([data] * 3), [data] * size)]


def _orders(fn: Callable[..., Any], epochs: int) -> dict[str, int]:
    orders = fn(torch.utils.data.DistributedSampler(range(40)), epochs)  # type: ignore[arg-type]
    return {"epochs": len(orders), "different orders": len(set(map(tuple, orders)))}


def _evaluations(size: int) -> list[Case]:
    wholes = [whole for whole, _ in shardings(size)] + [torch.arange(2.0 * size + 1)]
    return [everywhere(whole.mean(), [whole] * size) for whole in wholes]


EXERCISES = {
    "average_gradients": Solve(_gradients, "a sum is not yet a mean.", use=_gradient),
    "accumulate": Solve(
        _micro_batches, "all batches but the last go under no_sync().", use=_accumulated
    ),
    "epoch_orders": Solve(
        lambda size: [everywhere({"epochs": 3, "different orders": 3}, [3] * size)],
        "the sampler shuffles by its epoch, and only you can tell it the epoch.",
        sizes=(2,),
        use=_orders,
    ),
    "train_like_one": Solve(
        _datasets, "one process would see each sample once a step.", use=with_ddp
    ),
    "evaluate_like_one": Solve(_evaluations, "each sample counts once, and divide last."),
}
