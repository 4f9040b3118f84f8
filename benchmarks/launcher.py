"""Launching, reporting a hang, and scale.

An argument gives the ranks for the million calls. One takes a minute, and two take ten.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import ddplab
from benchmarks.measure import heading, peak_extra_megabytes, row, seconds, spread


def reduce_once(rank: int) -> None:
    dist.all_reduce(torch.ones(1))


def spawned(rank: int, store: str) -> None:
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=4)
    reduce_once(rank)
    dist.destroy_process_group()


def spawn() -> None:
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(spawned, args=(Path(folder, "store").as_uri(),), nprocs=4)


def launches() -> None:
    row("the first launch, which starts the server", f"{seconds(warm):.2g} s")
    ours, theirs = [], []
    for _ in range(5):
        theirs.append(seconds(spawn))
        ours += [seconds(warm) for _ in range(5)]
    fresh = [seconds(lambda: ddplab.launch(reduce_once, 4, fresh=True)) for _ in range(3)]
    row("mp.spawn, 4 ranks", spread(theirs))
    row("fresh launch, 4 ranks", spread(fresh))
    row("warm launch, 4 ranks", spread(ours))
    ratio = median(theirs) / median(ours)
    row("mp.spawn / warm", f"{ratio:.0f}×", "at least 30×", ratio >= 30)


def warm() -> None:
    ddplab.launch(reduce_once, 4)


def hang(rank: int) -> None:
    if rank == 0:
        dist.all_gather([torch.ones(1) for _ in range(3)], torch.ones(1))
    dist.barrier()


def hangs() -> None:
    to_text, to_picture = [], []
    for _ in range(20):
        run = ddplab.launch(hang, 3, check=False)
        assert str(run).startswith("Hung")
        blocked = max(state.began[-1] for state in run._report.trace.ranks)
        to_text.append(time.time() - blocked)
        run.timeline()._repr_png_()
        to_picture.append(time.time() - blocked)
    row("last rank blocks, to the report", spread(to_text), "0.25 s", max(to_text) <= 0.25)
    row("... and to the timeline's PNG", spread(to_picture))


def many_calls(rank: int, count: int) -> None:
    value = torch.zeros(1)
    for _ in range(count):
        dist.all_reduce(value)


def scale(ranks: int) -> None:
    row("warm launch, 32 ranks", spread([seconds(lambda: ddplab.launch(reduce_once, 32))]))

    def long_run() -> None:
        run = ddplab.launch(many_calls, ranks, args=(1_000_000,))
        assert [len(state.ids) for state in run._report.trace.ranks] == [1_000_000] * ranks
        run.timeline()._repr_png_()

    grown = peak_extra_megabytes(long_run)
    row(f"growth, a million calls on each of {ranks}", f"{grown:.0f} MB", "200 MB", grown < 200)


if __name__ == "__main__":
    heading("Launcher")
    launches()
    hangs()
    scale(int(sys.argv[1]) if sys.argv[1:] else 1)
