"""Still figures: each takes a setting, gets the data from a real run, and draws it."""

from collections.abc import Sequence
from typing import Any

from ddplab import patterns
from ddplab._api.run import Run, report_of
from ddplab.course import runs
from ddplab.show import charts, movement, padding, timeline
from ddplab.show.picture import Picture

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
    return movement.collective(f"{op}: {COLLECTIVES[op]}", before, after)


def ring_figure(step: int, world_size: int = 4) -> Picture:
    """The ring after `step` of its 2(n − 1) steps."""
    _require("world_size", world_size, range(2, 7))
    _require("step", step, range(2 * world_size - 1))
    return movement.ring(runs.ring(world_size), step)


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
    """A run's timeline with one meeting of calls marked, and its source lines."""
    _require("step", step, range(len(timeline.steps(report_of(run)))))
    return timeline.draw_step(report_of(run), step)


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
        f"With {bins} bins, AUROC is between {low:.4f} and {high:.4f}. It is {exact.compute():.4f}",
        *(
            {n: m.compute() for n, m in zip(names, pair, strict=True)}
            for pair in (rocs, precisions)
        ),
    )


def _require(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be in {allowed}, not {value!r}.")
