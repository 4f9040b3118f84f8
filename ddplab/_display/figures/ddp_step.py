"""A figure of one measured training step under DDP, with time running from left to right.

DDP groups the gradients into buckets, and starts each bucket's all_reduce while backward() is still
computing other gradients. To show that overlap, each rank gets one row for computation, and rows
below it for communication.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from matplotlib.ticker import MaxNLocator

from ddplab._display.figures.canvas import MARGIN, WIDTH, Canvas, Picture, width
from ddplab._display.palette import FAINT, INK, PALE, RULE, ink_on, rank_colour
from ddplab._trace import words

_LEFT, _RIGHT = 200, WIDTH - 2 * MARGIN
_BAR = 32  # the height of a bar, in pixels


class Bucket(NamedTuple):
    """When the all_reduce of one bucket of gradients started and ended, in seconds."""

    start: float
    end: float
    size: int  # in bytes


class Timing(NamedTuple):
    """When each part of the step ended on one rank, in seconds from the start of the step."""

    forward: float
    layers: list[float]  # when each layer's gradient was ready, last layer first
    backward: float
    optimizer: float
    buckets: list[Bucket]


def draw(timings: Sequence[Timing]) -> Picture:
    canvas = Canvas(_title(timings[0]))
    end = max(timing.optimizer for timing in timings)

    def x(seconds: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * seconds / end

    y = canvas.top
    for rank, timing in enumerate(timings):
        canvas.text(MARGIN, y + _BAR / 2, f"rank {rank}", bold=True)
        y = _draw_rank(canvas, x, y, timing, rank_colour(rank)) + 22
    canvas.line([(_LEFT, y - 10), (_RIGHT, y - 10)], FAINT, lw=1)
    for tick in MaxNLocator(7).tick_values(0, end):
        if x(tick) < _RIGHT - 12:
            canvas.line([(x(tick), y - 10), (x(tick), y - 4)], FAINT, lw=1)
            canvas.text(x(tick), y + 8, f"{tick * 1000:g} ms", FAINT, size=12, ha="center")
    keys: dict[str, dict[str, Any]] = {
        "forward": {"fc": FAINT, "alpha": 0.4},
        "backward, by layer": {"fc": FAINT},
        "waits, and copies back": {"fc": PALE, "ec": FAINT, "lw": 1},
        "optimizer": {"fc": RULE, "ec": FAINT, "hatch": ".."},
        "a bucket's all_reduce": {"fc": INK},
    }
    note = (
        "Measured on CPUs, where communication and computation share the same cores. So you can "
        "see the overlap here, but it may not save any time."
    )
    return canvas.finish(canvas.paragraph(canvas.legend(y + 28, keys) + 6, note) + MARGIN)


def _title(timing: Timing) -> str:
    count, size = len(timing.buckets), words.size(max(b.size for b in timing.buckets))
    early = sum(bucket.start < timing.layers[-1] for bucket in timing.buckets)
    if count == 1:
        return f"One bucket of {size}: nothing is sent until backward has every gradient"
    return (
        f"{early} of {count} buckets, of up to {size}, were sent while backward was still computing"
    )


def _draw_rank(
    canvas: Canvas, x: Callable[[float], float], top: float, timing: Timing, colour: str
) -> float:
    def bar(
        y: float, start: float, end: float, names: list[str], ink: str, **style: object
    ) -> None:
        canvas.box(x(start), y, max(x(end) - 1, x(start) + 1), y + _BAR, zorder=2, **style)
        fitting = [name for name in names if width(name, 12) + 6 < x(end) - x(start)]
        if fitting:
            canvas.text(x((start + end) / 2), y + _BAR / 2, fitting[0], ink, size=12, ha="center")

    for y, lane in ((top, "compute"), (top + _BAR + 12, "communication")):
        canvas.text(_LEFT - 10, y + _BAR / 2, lane, FAINT, size=12, ha="right")
    bar(top, 0, timing.forward, ["forward"], INK, fc=colour, alpha=0.4)
    starts = [timing.forward, *timing.layers]
    for done, end in enumerate(timing.layers):
        layer = len(timing.layers) - done
        bar(top, starts[done], end, [f"layer {layer}", str(layer)], ink_on(colour), fc=colour)
    bar(top, starts[-1], timing.backward, ["waits"], INK, fc=PALE, ec=colour, lw=1)
    bar(top, timing.backward, timing.optimizer, [], INK, fc=RULE, ec=FAINT, hatch="..")

    # Several buckets can be in flight at once, and each then needs its own row. This list holds the
    # time at which each row becomes free.
    rows: list[float] = []
    for number, bucket in enumerate(timing.buckets, 1):
        row = next((n for n, free in enumerate(rows) if free <= bucket.start), len(rows))
        rows[row : row + 1] = [bucket.end]
        y = top + _BAR + 12 + row * (_BAR + 3)
        canvas.line([(x(bucket.start), top + _BAR), (x(bucket.start), y)], INK, lw=1, zorder=1)
        bar(y, bucket.start, bucket.end, [f"bucket {number}", str(number)], "white", fc=INK)
    return top + _BAR + 12 + len(rows) * (_BAR + 3)
