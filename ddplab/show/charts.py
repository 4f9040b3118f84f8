"""Plain charts for measurements and curves."""

from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes

from ddplab.show.palette import ALARM, FAINT, INK, rank_colour
from ddplab.show.picture import Picture, titled

_LINES = ((INK, "-"), (ALARM, "--"), (FAINT, ":"), (INK, "-."))  # Other colours belong to ranks.


def bars(title: str, panels: Mapping[str, Mapping[str, float]]) -> Picture:
    """A panel for each quantity. A bar named "rank 2" gets that rank's colour."""
    figure, every = titled(title, 1.3 + 0.45 * max(map(len, panels.values())), len(panels))
    for axes, (quantity, values) in zip(every, panels.items(), strict=True):
        numbers = [float(value) for value in values.values()]
        colours = [
            rank_colour(int(n[5:])) if n[:5] == "rank " and n[5:].isdigit() else FAINT
            for n in values
        ]
        drawn = axes.barh(list(values), numbers, color=colours)
        labels = [f"{n:,.0f}" if n >= 100 else f"{n:.3g}" for n in numbers]
        axes.bar_label(drawn, labels, padding=4, size=13, color=INK)
        axes.set(xlim=(0, 1.3 * max(numbers) or 1), xticks=[])
        axes.set_title(quantity, size=13, color=INK, loc="left")
        axes.invert_yaxis()
        axes.tick_params(length=0, labelsize=13, labelcolor=INK)
        axes.spines[:].set_visible(False)
    return figure


def lines(
    title: str, series: Mapping[str, tuple[Any, Any]], x: str, y: str, *, log: bool = False
) -> Picture:
    figure, (axes,) = titled(title, 4.2)
    _plot(axes, series, x, y)
    if log:
        axes.set_xscale("log", base=2)
        axes.set_yscale("log")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter("{x:,g}")
    return figure


def curves(
    title: str, roc: Mapping[str, tuple[Any, ...]], precision_recall: Mapping[str, tuple[Any, ...]]
) -> Picture:
    """Named results of the ROC and precision-recall metrics, side by side."""
    figure, (left, right) = titled(title, 4.4, columns=2)
    _plot(left, {n: c[:2] for n, c in roc.items()}, "false positive rate", "true positive rate")
    _plot(right, {n: (c[1], c[0]) for n, c in precision_recall.items()}, "recall", "precision")
    return figure


def _plot(axes: Axes, series: Mapping[str, tuple[Any, ...]], x: str, y: str) -> None:
    for number, (name, (xs, ys)) in enumerate(series.items()):
        colour, style = _LINES[number % len(_LINES)]
        axes.plot(
            xs, ys, style, color=colour, lw=2.5, label=name, marker="o" if len(xs) < 40 else ""
        )
    axes.set_xlabel(x, size=13, color=INK)
    axes.set_ylabel(y, size=13, color=INK)
    axes.tick_params(labelsize=11, colors=INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=13, labelcolor=INK, handlelength=3)
