"""Metrics and gathers beside torchmetrics and torch, on four ranks.

A metric's time and memory cover `update` on every batch, with its input checks, and `compute`.
Each measurement has new ranks, so that none inherits another's freed memory.

    python -m benchmarks.patterns [metrics] [gathers]
"""

import ctypes
import functools
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist

import ddplab
from benchmarks.measure import heading, peak_extra_megabytes, row
from ddplab import patterns

RANKS = 4
Action = Callable[[], object]


def measure(prepare: Callable[..., Action], *args: object, repeats: int = 3):
    """Median seconds on the slowest rank; the first repeat's highest peak, in MB; the result."""

    def program(rank: int):
        from benchmarks.recording import without_hooks

        action, results, times, peaks = prepare(rank, *args), [], [], []
        with without_hooks():
            for _ in range(repeats):
                results.clear()
                ctypes.CDLL(None).malloc_trim(0)
                dist.barrier()
                start = time.perf_counter()
                peaks.append(peak_extra_megabytes(lambda: results.append(action())))
                times.append(time.perf_counter() - start)
        return times, peaks[0], results[0] if isinstance(results[0], float) else None

    times, peaks, values = zip(*ddplab.launch(program, RANKS, timeout=900).results, strict=True)
    return median(map(max, zip(*times, strict=True))), max(peaks), values[0]


def scoring(rank: int, make: Callable[[], torch.nn.Module], total: int, size: int) -> Action:
    torch.manual_seed(rank)
    labels = (torch.rand(total // RANKS) < 0.3).long()
    scores = torch.sigmoid(torch.randn(total // RANKS) + labels)

    batches = list(zip(scores.split(size), labels.split(size), strict=True))

    def action(batches: list = batches) -> float:
        metric = make()
        for batch in batches:
            metric.update(*batch)
        return metric.compute().item()

    # This loads the code, which is no part of the metric's memory.
    action([(scores[:1000], labels[:1000])])
    return action


def compare(name: str, ours: tuple, theirs: tuple, speed: int = 0, memory: bool = False) -> None:
    """`speed` is the ratio that we aim for, if there is one."""
    row(name, f"{ours[0] * 1e3:,.1f} ms against {theirs[0] * 1e3:,.1f} ms")
    faster = theirs[0] / ours[0]
    row("  faster by", f"{faster:.1f}×", f"{speed}×" if speed else "", faster >= speed)
    if memory:
        is_met = ours[1] <= theirs[1] / 5
        row("  peak extra memory", f"{ours[1]:.0f} MB against {theirs[1]:.0f} MB", "1/5", is_met)
    if ours[2] is not None:
        assert abs(ours[2] - theirs[2]) < 1e-3, (ours, theirs)


def metrics() -> None:
    from torchmetrics.classification import BinaryAUROC, BinaryAveragePrecision

    with_bins = functools.partial(BinaryAUROC, thresholds=1000)
    for size, exact_speed, binned_speed in [(64, 0, 0), (4096, 15, 150), (50_000, 10, 100)]:
        print(f"Batches of {size:,}")
        for ours, theirs in [
            (patterns.AUROC, BinaryAUROC),
            (patterns.AveragePrecision, BinaryAveragePrecision),
        ]:
            both = [measure(scoring, make, 6_000_000, size) for make in (ours, theirs)]
            compare(f"exact {ours.__name__}, 6 M scores", *both, exact_speed, memory=True)
        ours = measure(scoring, patterns.BinnedAUROC, 600_000, size, repeats=9)
        theirs = measure(scoring, with_bins, 600_000, size, repeats=1)
        compare("1,000 bins, 0.6 M scores", ours, theirs, binned_speed)

    small, large = (
        measure(scoring, patterns.BinnedAUROC, total, 50_000) for total in (6_000_000, 60_000_000)
    )
    row("1,000 bins, 6 M and 60 M scores", f"{small[0]:.2f} s and {large[0]:.2f} s")
    peaks = f"{small[1]:.1f} MB and {large[1]:.1f} MB"
    row("  peak extra memory", peaks, "grows by under 1 MB", large[1] < small[1] + 1)


def gathering(rank: int, how: str, is_large: bool) -> Action:
    from torchmetrics.utilities.distributed import gather_all_tensors

    def by_object(data: dict) -> list:
        dist.all_gather_object(everyone := [None] * RANKS, data)
        return everyone

    gather = {
        "ours": patterns.all_gather_ragged,
        "gather_all_tensors": lambda data: {k: gather_all_tensors(v) for k, v in data.items()},
        "all_gather_object": by_object,
    }[how]
    sizes = [4_000_000 - 1000 * rank] if is_large else [10 * key + rank for key in range(1, 11)]
    data = {key: torch.rand(size) for key, size in enumerate(sizes)}
    gather({0: torch.rand(10_000 + rank)})
    return lambda: gather(data)


def gathers() -> None:
    ours = measure(gathering, "ours", True, repeats=15)
    for peer in ("gather_all_tensors", "all_gather_object"):
        theirs = measure(gathering, peer, True, repeats=15)
        compare(f"4 M floats a rank, beside {peer}", ours, theirs, speed=2)
    ratio = ours[1] / (RANKS * 4_000_000 * 4 / 1e6)
    row("  peak extra memory over the result's size", f"{ratio:.2f}×", "1.3×", ratio <= 1.3)
    both = [measure(gathering, how, False, repeats=100) for how in ("ours", "gather_all_tensors")]
    compare("ten small tensors, beside gather_all_tensors", *both, speed=5)


if __name__ == "__main__":
    heading("Patterns")
    parts = {"metrics": metrics, "gathers": gathers}
    if not parts.keys() >= set(sys.argv[1:]):
        sys.exit("Usage: python -m benchmarks.patterns [metrics] [gathers]")
    for name in sys.argv[1:] or parts:
        parts[name]()
