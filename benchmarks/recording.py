"""What recording adds to a call and to a DDP step.

The same ranks alternate between short rounds with the hooks and without any, so that both see
the same machine. The launching process reads the events meanwhile, and that is counted too.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

import ddplab
from benchmarks.measure import heading, row, seconds
from ddplab._record import hooks


@contextlib.contextmanager
def without_hooks() -> Iterator[None]:
    """Take our kernels out of the dispatcher, and our wrappers off torch's waits and steps."""
    watched = dist.Work.wait, dist._broadcast_coalesced
    kernels = list(hooks.kernels)
    dist.Work.wait, dist._broadcast_coalesced = (wrapper.__wrapped__ for wrapper in watched)
    ddp, step_hooks = nn.parallel.DistributedDataParallel, dict(_global_optimizer_post_hooks)
    forward, ddp._pre_forward = ddp._pre_forward, ddp._pre_forward.__wrapped__
    _global_optimizer_post_hooks.clear()
    for library, *_ in kernels:
        library._destroy()
    hooks.kernels.clear()
    yield
    dist.Work.wait, dist._broadcast_coalesced = watched
    ddp._pre_forward = forward
    _global_optimizer_post_hooks.update(step_hooks)
    for _, overload, kernel in kernels:
        hooks.register(overload, kernel)


def alternate(action: Callable[[], object], repeats: int, rounds: int) -> tuple[float, float]:
    """The median time without the hooks, and the median of what they add in paired rounds.

    The median leaves out the few steps that take a checksum. `checksum_step` times one of those.
    """

    def timed() -> float:
        action()  # The dispatcher's tables have just changed.
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        return (time.perf_counter() - start) / repeats

    pairs = []
    for _ in range(rounds):
        with without_hooks():
            bare = timed()
        pairs.append((bare, timed()))
    return median(bare for bare, _ in pairs), median(full - bare for bare, full in pairs)


def one_call(rank: int) -> tuple[float, float]:
    value = torch.ones(1)
    return alternate(lambda: dist.all_reduce(value), repeats=2000, rounds=30)


def ddp_step(rank: int) -> tuple[float, float]:
    layers = [m for _ in range(6) for m in (nn.Linear(512, 512), nn.BatchNorm1d(512), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(320, 512)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return alternate(step, repeats=3, rounds=120)


def checksum_step(rank: int) -> float:
    from ddplab._record import checksums

    parameters = [
        p
        for _ in range(6)
        for m in (nn.Linear(512, 512), nn.BatchNorm1d(512))
        for p in m.parameters()
    ]
    batch = torch.randn(320, 512)
    return median(
        seconds(lambda: [checksums.of_batch(batch, 0), *map(checksums.of_tensor, parameters)])
        for _ in range(20)
    )


if __name__ == "__main__":
    heading("Recording")
    bare, added = ddplab.launch(one_call, 1).results[0]
    row("bare all_reduce, 1 rank", f"{bare * 1e6:.0f} µs")
    ratio = added / bare
    row("recording adds", f"{added * 1e6:.0f} µs, {ratio:.1f}×", "at most 2.5×", ratio <= 2.5)
    bare, added = ddplab.launch(ddp_step, 2).results[0]
    row("bare DDP step, 2 ranks", f"{bare * 1e3:.0f} ms")
    ratio = added / bare
    row("recording adds", f"{added * 1e3:.2f} ms, {ratio:.1%}", "at most 3%", ratio <= 0.03)
    (checksum,) = ddplab.launch(checksum_step, 1).results
    row("a step with checksums adds", f"{checksum * 1e3:.1f} ms more")
