"""What an experiment in a notebook waits for, and how true the emulated link is."""

import math
import time
from statistics import median
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

import ddplab
from benchmarks.launcher import reduce_once, spawn
from benchmarks.measure import heading, row, seconds, spread
from ddplab import patterns
from ddplab._launcher import system
from ddplab._launcher.client import connection

LINK = ddplab.Link(bandwidth=20e6, latency=0.01)  # lesson 02's
WAYS = ("naive", "tree", "ring")


def pause() -> None:
    """As while a learner reads: until what ddplab has started has fallen idle."""

    def used() -> float:
        return sum(sum(p.cpu_times()[:2]) for p in psutil.Process().children(recursive=True))

    before = -1.0
    while (now := used()) > before + 0.02:
        before = now
        time.sleep(1)


@mock.patch.object(system, "CAN_FORK", False)
def after_a_pause() -> None:
    """Only a system that cannot fork has a prewarmed pool, so we simulate one."""
    ours, theirs, pauses = [], [], []
    ddplab.launch(reduce_once, 4, fresh=True)
    for _ in range(5):
        pauses.append(seconds(pause))
        theirs.append(seconds(spawn))
        ours.append(seconds(lambda: ddplab.launch(reduce_once, 4, fresh=True)))
    pause()
    held = sum(p.memory_full_info().pss for p in psutil.Process().children(recursive=True))
    connection.drop_pool()
    row("the pause, until the pool is ready", spread(pauses))
    row("their memory", f"{held / 1e6:.0f} MB")
    row("fresh launch after it, 4 ranks", spread(ours))
    row("mp.spawn, 4 ranks", spread(theirs))
    ratio = median(theirs) / median(ours)
    row("mp.spawn / fresh", f"{ratio:.1f}×", "at least 10×", ratio >= 10)


def accuracy(rank: int, length: int) -> torch.Tensor:
    sums = torch.zeros(2)
    for index in DistributedSampler(range(length), shuffle=False):
        sums += torch.tensor([index == 0, 1])
    dist.all_reduce(sums)
    return sums[0] / sums[1]


def sweep() -> None:
    ddplab.launch(reduce_once, 4)
    ours, theirs = [], []
    for _ in range(3):
        theirs.append(seconds(spawn))
        ours.append(seconds(lambda: ddplab.sweep(accuracy, (1, 2, 3, 4), length=range(1, 13))))
    row("a sweep of 48 settings", spread(ours))
    row("mp.spawn, 4 ranks", spread(theirs))
    ratio = median(ours) / median(theirs)
    row("sweep / mp.spawn", f"{ratio:.2f}×", "at most 2×", ratio <= 2)


def race(rank: int, floats: int) -> dict[str, float]:
    tensor, times = torch.zeros(floats), {way: [] for way in WAYS}
    for way in WAYS * 7:
        dist.barrier()
        reduce = getattr(patterns, f"{way}_all_reduce")
        times[way].append(seconds(lambda: reduce(tensor, check=False)))  # noqa: B023
    return {way: median(times[way]) for way in WAYS}


def link(ranks: int = 4) -> None:
    for floats in (4, 250_000):
        results = ddplab.launch(race, ranks, args=(floats,), link=LINK).results
        for way in WAYS:
            messages = 2 * math.log2(ranks) if way == "tree" else 2 * (ranks - 1)
            size = 4 * floats / ranks if way == "ring" else 4 * floats
            model = messages * (LINK.latency + size / LINK.bandwidth)
            measured = max(result[way] for result in results)
            error = measured / model - 1
            said = f"{measured * 1e3:.0f} ms, model {model * 1e3:.0f} ms: {error:+.0%}"
            row(f"{way}, {floats:,} floats, emulated link", said, "25 %", abs(error) <= 0.25)


def with_lightning() -> None:
    """The plain launches come first, so that their server is without Lightning."""

    def plain() -> list[float]:
        return [seconds(lambda: ddplab.launch(reduce_once, 2)) for _ in range(25)]

    before = plain()
    import lightning

    class Model(lightning.LightningModule):
        pass

    def use_it(rank: int) -> None:
        Model()
        reduce_once(rank)

    first = seconds(lambda: ddplab.launch(use_it, 2))
    ours = [seconds(lambda: ddplab.launch(use_it, 2)) for _ in range(25)]
    row("plain launch, 2 ranks", spread(before))
    row("the first launch after importing Lightning", f"{first:.2g} s")
    row("a launch that makes a LightningModule", spread(ours))
    ratio = median(ours) / median(before)
    row("with Lightning / plain", f"{ratio:.1f}×", "at most 3×", ratio <= 3)


if __name__ == "__main__":
    heading("Experiments")
    after_a_pause()
    sweep()
    link()
    with_lightning()
