"""What `ddplab compare` costs, against one plain torchrun run of the same script."""

import functools
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.measure import heading, row, seconds, spread
from ddplab.course.helpers import on_loopback

SCRIPT = Path(__file__).with_name("compared_job.py")
COMPARE = ["ddplab", "compare", "-n", "2"]
TORCHRUN = ["torch.distributed.run", "--standalone", "--nproc-per-node=2"]
REPEATS = 3


def command(start: list[str], *arguments: object, expected: int = 0) -> float:
    words = [sys.executable, "-m", *start, SCRIPT, *map(str, arguments)]
    run, done = functools.partial(subprocess.run, capture_output=True, text=True), []
    took = seconds(lambda: done.append(run(words, env=on_loopback())))
    assert done[0].returncode == expected, done[0].stderr
    return took


def against_torchrun(steps: int, *, is_wrong: bool = False, target: float | None = None) -> None:
    arguments = [steps, *["--wrong"] * is_wrong]
    pairs = [
        (command(COMPARE, *arguments, expected=int(is_wrong)), command(TORCHRUN, *arguments))
        for _ in range(REPEATS)
    ]
    ours, theirs = map(list, zip(*pairs, strict=True))
    name, ratio = f"{steps:,} steps{', a wrong metric' * is_wrong}", median(ours) / median(theirs)
    row(f"{name}: compare", spread(ours))
    row(f"{name}: torchrun", spread(theirs))
    if target:
        row("compare / torchrun", f"{ratio:.2f}×", f"at most {target}×", ratio <= target)
    else:
        row("compare / torchrun", f"{ratio:.2f}×")


if __name__ == "__main__":
    heading("Comparing")
    for steps in (10, 200):
        against_torchrun(steps, target=1.5)
        against_torchrun(steps, is_wrong=True, target=1.5)
    against_torchrun(1000)
