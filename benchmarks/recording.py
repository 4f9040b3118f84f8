"""What `ddplab record` and `launch` add to a DDP step, and what recording adds to one call.

The same ranks alternate between short rounds with the hooks and without any, so that both see
the same machine. Under `launch` the ranks also follow this file's lines, and the launching process
reads their events meanwhile. Both are counted.
"""

import contextlib
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

import ddplab
from benchmarks.measure import heading, row, seconds
from ddplab._record import calls, checksums, patching
from ddplab.course.helpers import on_loopback


@contextlib.contextmanager
def without_hooks() -> Iterator[None]:
    """Take out our kernels, our patches, our hook on optimizers and our trace function."""
    tracer, kernels = sys.gettrace(), list(calls.kernels)
    sys.settrace(None)
    patched = [(owner, name, getattr(owner, name)) for owner, name, _ in patching.applied]
    for owner, name, original in reversed(patching.applied):
        setattr(owner, name, original)
    step_hooks = dict(_global_optimizer_post_hooks)
    _global_optimizer_post_hooks.clear()
    for library, *_ in kernels:
        library._destroy()
    calls.kernels.clear()
    yield
    for owner, name, replacement in patched:
        setattr(owner, name, replacement)
    _global_optimizer_post_hooks.update(step_hooks)
    for _, overload, kernel in kernels:
        calls.register(overload, kernel)
    sys.settrace(tracer)


class Cost(NamedTuple):
    """In seconds. All are medians, which leave out the few steps that take a checksum."""

    bare: float
    added: float
    least: float  # and `most`: a 95 % confidence interval for `added`
    most: float


def alternate(action: Callable[[], object], repeats: int, rounds: int) -> Cost:
    def timed(context: Callable[[], contextlib.AbstractContextManager[None]]) -> float:
        with context():
            action()  # The dispatcher's tables may just have changed.
            return seconds(lambda: [action() for _ in range(repeats)]) / repeats

    bare, full = [], []
    for _ in range(rounds // 2):  # Each side goes first equally often.
        bare.append(timed(without_hooks))
        full += [timed(contextlib.nullcontext), timed(contextlib.nullcontext)]
        bare.append(timed(without_hooks))
    added = sorted(a - b for a, b in zip(full, bare, strict=True))
    # The number of rounds below the true median is binomial, with a deviation of √rounds / 2.
    middle, margin = rounds // 2, math.ceil(math.sqrt(rounds))
    return Cost(median(bare), median(added), added[middle - margin], added[middle + margin])


def one_call() -> Cost:
    value = torch.ones(1)
    return alternate(lambda: dist.all_reduce(value), repeats=2000, rounds=30)


def ddp_step() -> Cost:
    layers = [m for _ in range(6) for m in (nn.Linear(512, 512), nn.BatchNorm1d(512), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(256, 512)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return alternate(step, repeats=3, rounds=400)


def checksum_step(rank: int) -> float:
    parameters = [
        p
        for _ in range(6)
        for m in (nn.Linear(512, 512), nn.BatchNorm1d(512))
        for p in m.parameters()
    ]
    batch = torch.randn(256, 512)
    return median(
        seconds(lambda: [checksums.of_batch(batch, 0), *map(checksums.of_tensor, parameters)])
        for _ in range(20)
    )


def under_record(name: str, ranks: int) -> Cost:
    """Run one of the functions above under torchrun and `ddplab record`."""
    with tempfile.TemporaryDirectory() as folder:
        torchrun = ["-m", "torch.distributed.run", "--standalone"]
        record = ["-m", "ddplab", "record", folder, "-m", "benchmarks.recording", name]
        command = [sys.executable, *torchrun, f"--nproc-per-node={ranks}", *record]
        done = subprocess.run(command, capture_output=True, check=True, env=on_loopback())
    return Cost(*json.loads(done.stdout))


def as_a_rank(name: str) -> None:
    dist.init_process_group("gloo")
    times = {"one_call": one_call, "ddp_step": ddp_step}[name]()
    if dist.get_rank() == 0:
        print(json.dumps(times))


def step_row(name: str, cost: Cost, target: float) -> None:
    share = cost.added / cost.bare
    interval = f"{cost.least / cost.bare:.1%} to {cost.most / cost.bare:.1%}"
    value = f"{cost.added * 1e3:.2f} ms to {cost.bare * 1e3:.0f} ms: {share:.1%} ({interval})"
    row(name, value, f"at most {target:.0%}", share <= target)


def main() -> None:
    heading("Recording")
    bare, added, *_ = under_record("one_call", 1)
    value = f"{added * 1e6:.0f} µs to {bare * 1e6:.0f} µs: {added / bare:.1f}×"
    row("all_reduce on 1 rank: record adds", value, "at most 2.5×", added / bare <= 2.5)
    step_row("DDP step on 2 ranks: record adds", under_record("ddp_step", 2), target=0.04)
    cost = ddplab.launch(lambda rank: tuple(ddp_step()), 2).results[0]
    step_row("the same: launch, with lines, adds", Cost(*cost), target=0.08)
    (checksum,) = ddplab.launch(checksum_step, 1).results
    row("a step with checksums adds", f"{checksum * 1e3:.1f} ms more")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        as_a_rank(sys.argv[1])
    else:
        main()
