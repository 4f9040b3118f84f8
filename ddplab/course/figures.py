"""Still figures: each takes a setting, gets the data from a real run, and draws it."""

import io
import os
from collections.abc import Sequence
from typing import Any

from PIL import Image

from ddplab import patterns
from ddplab._api.run import Run, report_of
from ddplab._display.figures import charts, collectives, ddp_step, padding
from ddplab._display.figures.canvas import Picture
from ddplab._display.timeline import drawing, wait_cycle
from ddplab.course import runs

FRAMES = 3  # animation frames for each step of an all-reduce
COLLECTIVES = {
    "broadcast": "rank 0's tensor goes to everyone",
    "reduce": "rank 0 gets the sum",
    "all_reduce": "everyone gets the sum",
    "gather": "rank 0 gets everyone's tensor",
    "all_gather": "everyone gets everyone's tensor",
    "scatter": "rank 0 deals a piece to each",
    "reduce_scatter": "each gets one piece of the sum",
    "all_to_all": "each deals a piece to each",
    "barrier": "no data moves, but all have waited",
}


def collective_figure(op: str, world_size: int = 3) -> Picture:
    _require("op", op, list(COLLECTIVES))
    _require("world_size", world_size, range(1, 6))
    before, after = zip(*(seen[op] for seen in runs.collectives(world_size)), strict=True)
    return collectives.collective(f"{op}: {COLLECTIVES[op]}", before, after)


def cards_figure(op: str, world_size: int = 4) -> Picture:
    """A collective drawn between GPUs, two to a node. The data come from a run on CPU processes."""
    _require("op", op, list(COLLECTIVES))
    _require("world_size", world_size, range(2, 5))
    if op == "barrier":
        return collectives.barrier(runs.timed_barrier(world_size))
    before, after = zip(*(seen[op] for seen in runs.collectives(world_size)), strict=True)
    return collectives.collective_between_gpus(f"{op}: {COLLECTIVES[op]}", before, after)


def ring_figure(
    step: float, world_size: int = 4, *, way: str = "ring", view: str = "circle"
) -> Picture:
    """An all-reduce after `step` of its steps. The ring has 2(n − 1).

    Args:
        way: "ring", "naive" or "tree".
        view: "circle", in which 1.5 is halfway through the second step. The ring has a "grid" too.
    """
    steps = _all_reduce_steps(way, world_size)
    _require("view", view, ("circle", "grid") if way == "ring" else ("circle",))
    if view == "grid" or not isinstance(step, float) or not 0 <= step <= len(steps) - 1:
        _require("step", step, range(len(steps)))
    if view == "grid":
        return collectives.ring([each.held for each in steps], int(step))
    return collectives.all_reduce_step(way, steps, step)


def save_ring_gif(path: str | os.PathLike[str], world_size: int = 4, *, way: str = "ring") -> None:
    """Write `ring_figure`, from start to end, as an animation."""
    steps = _all_reduce_steps(way, world_size)
    times = [frame / FRAMES for frame in range(FRAMES * (len(steps) - 1) + 1)]
    first, *rest = (
        Image.open(io.BytesIO(collectives.all_reduce_step(way, steps, t).png())) for t in times
    )
    milliseconds = [1200 if time.is_integer() else 250 for time in times]
    first.save(path, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)


def _all_reduce_steps(way: str, world_size: int) -> list[collectives.Step]:
    _require("way", way, runs.WAYS)
    _require("world_size", world_size, range(2, 7))
    return runs.all_reduce_steps(way, world_size)


def ddp_step_figure(bucket_cap_mb: float = 4) -> Picture:
    """One measured step of DDP on two ranks, for six layers with 4.2 MB of gradients each."""
    if not isinstance(bucket_cap_mb, int | float) or not 0 < bucket_cap_mb <= 1000:
        raise ValueError(f"bucket_cap_mb must be above 0, and at most 1000, not {bucket_cap_mb!r}.")
    return ddp_step.draw(runs.timed_ddp_step(bucket_cap_mb))


def waits_figure(run: Run) -> Picture:
    """Who waits for whom, in a run whose ranks wait in a cycle."""
    if not (finding := wait_cycle.find(report_of(run))):
        raise ValueError("No cycle was found in this run. `run.timeline()` shows where it stands.")
    return wait_cycle.draw(report_of(run), finding)


def padding_figure(stage: str, sizes: Sequence[int] = (4, 2, 3)) -> Picture:
    """One stage of a ragged gather: "sizes", "pad", "gather" or "trim"."""
    _require("stage", stage, padding.STAGES)
    held = [stages[stage] for stages in runs.padded_gather(tuple(sizes))]
    return padding.gather_stage(stage, sizes, held)


def sampler_figure(
    length: int = 5, world_size: int = 3, batch_size: int = 1, sampler: str = "padded"
) -> Picture:
    """Who gets which sample in which step. `sampler` is "padded", "drop_last" or "unpadded"."""
    _require("length", length, range(1, 101))
    _require("batch_size", batch_size, range(1, 101))
    return padding.sampler_grid(runs.shards(length, world_size, sampler), length, batch_size)


def timeline_figure(run: Run, step: int) -> Picture:
    """A run's timeline, with the calls that pair up in this step marked, and their source lines."""
    _require("step", step, range(len(drawing.steps(report_of(run)))))
    return drawing.draw_step(report_of(run), step)


def bins_figure(scores: Any, labels: Any, bins: int = 10) -> Picture:
    """Binned curves over the exact ones, with the bound on AUROC's error and the memory."""
    rocs: list[Any] = [patterns.ROC(), patterns.BinnedROC(bins)]
    precisions: list[Any] = [
        patterns.PrecisionRecallCurve(),
        patterns.BinnedPrecisionRecallCurve(bins),
    ]
    exact, binned = patterns.AUROC(), patterns.BinnedAUROC(bins)
    for metric in (*rocs, *precisions, exact, binned):
        metric.update(scores, labels)
    low, high = binned.bounds()
    kept = sum(tensor.nbytes for batch in exact.state for tensor in batch)
    names = f"exact, {kept:,} bytes", f"{bins} bins, {binned.state['counts'].nbytes:,} bytes"
    return charts.curves(
        f"{bins} bins put AUROC between {low:.4f} and {high:.4f}. "
        f"The exact value is {exact.compute():.4f}",
        *(
            {n: m.compute() for n, m in zip(names, pair, strict=True)}
            for pair in (rocs, precisions)
        ),
    )


def _require(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be in {allowed}, not {value!r}.")
