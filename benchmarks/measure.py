"""What the benchmarks share: clocks, peak memory, and the table that they print."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def spread(values: list[float], unit: str = "s") -> str:
    scale = {"s": 1, "ms": 1e3, "µs": 1e6}[unit]
    low, middle, high = (scale * f(values) for f in (min, statistics.median, max))
    return f"{middle:.3g} {unit} ({low:.3g} to {high:.3g})"


def peak_extra_megabytes(action: Callable[[], object]) -> float:
    """By how much this process's resident memory rises, at most, during the action. Linux only."""

    def read(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field))

    Path("/proc/self/clear_refs").write_text("5")  # sets the peak back to the present size
    before = read("VmRSS")
    action()
    return (read("VmHWM") - before) * 1024 / 1e6


def heading(title: str) -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"{title}: {cores} cores, {platform.machine()}, torch {version('torch')}")


def row(name: str, value: str, target: str = "", is_met: bool = True) -> None:
    verdict = f"  [{target}: {'met' if is_met else 'MISSED'}]" if target else ""
    print(f"  {name:<46}{value}{verdict}", flush=True)
