"""The drawing tools that all figures share.

Every figure is a `Picture`. Its background is white, so it is readable on light and dark themes.
There are two ways to make one.

`titled_figure` gives ordinary matplotlib axes, for charts and for rows of values.

A `Canvas` is for diagrams. Its coordinates are pixels from the top left. Matplotlib does nothing to
keep labels apart, so the caller measures each label with `width`, and leaves that much room:

    canvas = Canvas("The title")
    canvas.text(MARGIN, canvas.top, "rank 0")
    canvas.text(MARGIN + width("rank 0") + 10, canvas.top, "waits")
    picture = canvas.finish(height=canvas.top + LINE)
"""

import contextlib
import functools
import io
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Rectangle
from matplotlib.text import Text

from ddplab._display.palette import FAINT, INK, rank_colour

Point = tuple[float, float]
Box = tuple[float, float, float, float]  # left, top, right, bottom
WIDTH, MARGIN = 1000, 14  # pixels
LINE = 22  # pixels from one line of text to the next
SIZE = 13  # the usual font size, in points
NOTE = "note"  # The notes under a picture get this id, so that slides can leave them out.
_DPI = 100
_TITLE_SIZE = 15
_CLEARANCE = 6  # pixels between a box on a `Circle` and an arrow
_POINTS = 200  # A path between two boxes on a `Circle` is made of this many points.
_smallest_size = ContextVar("smallest_size", default=0.0)


class Picture(Figure):
    """A figure that shows itself in a notebook whether or not pyplot has been set up."""

    def png(self) -> bytes:
        file = io.BytesIO()
        with _ignoring_missing_glyphs():
            self.savefig(
                file, format="png", dpi=100, facecolor="white", metadata={"Software": None}
            )
        self._free_the_pixels()
        return file.getvalue()

    _repr_png_ = png

    def _free_the_pixels(self) -> None:
        """Drop the figure's references to the renderer, which holds megabytes of pixels.

        A figure has reference cycles, so otherwise only a full garbage collection would free them.
        """
        FigureCanvasAgg(self)
        for text in self.findobj(Text):
            vars(text)["_renderer"] = None

    def __repr__(self) -> str:
        return "<figure>"


@contextlib.contextmanager
def _ignoring_missing_glyphs() -> Iterator[None]:
    """Labels quote the user's code, which may have characters that matplotlib's fonts lack."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


# Figures with ordinary axes


def titled_figure(title: str, height: float, columns: int = 1) -> tuple[Picture, list[Axes]]:
    """A figure that is `height` inches high, with `columns` axes side by side."""
    figure = Picture(figsize=(10, height), facecolor="white", layout="constrained")
    FigureCanvasAgg(figure)
    figure.suptitle(title, x=0.012, ha="left", size=15, weight="bold", color=INK, parse_math=False)
    return figure, [
        figure.add_subplot(1, columns, n + 1, facecolor="white") for n in range(columns)
    ]


def rank_rows(axes: Axes, ranks: int, width: float, heading: str = "") -> None:
    """Set up the axes with a labelled row for each rank. Rank r's row is at y = r."""
    axes.set(xlim=(-0.1, width + 0.1), ylim=(ranks - 0.5, -0.5), xticks=[])
    axes.set_yticks(range(ranks), [f"rank {r}" for r in range(ranks)], size=13, color=INK)
    axes.set_title(heading, size=13, color=INK, loc="left")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def value_box(
    axes: Axes, x: float, y: float, text: str, owners: Collection[int], size: float = 13
) -> None:
    """Draw one value in a box, which is striped with the colours of the ranks that it came from.

    A value without `owners` is padding, and its box is hatched.
    """
    for number, owner in enumerate(owners):
        corner = x + 0.04 + 0.92 * number / len(owners), y - 0.38
        axes.add_artist(Rectangle(corner, 0.92 / len(owners), 0.76, color=rank_colour(owner), lw=0))
    if not owners:
        axes.add_artist(Rectangle((x + 0.04, y - 0.38), 0.92, 0.76, fc="w", ec=FAINT, hatch="///"))
    background = {"boxstyle": "round,pad=0.15", "fc": "white", "lw": 0}
    axes.text(x + 0.5, y, text, ha="center", va="center", size=size, color=INK, bbox=background)


# Diagrams that are laid out in pixels


@contextlib.contextmanager
def no_text_under(size: float) -> Iterator[None]:
    """Within this block, text on a canvas has at least `size` points. Slides need large text."""
    token = _smallest_size.set(size)
    try:
        yield
    finally:
        _smallest_size.reset(token)


def scaled_with_text(pixels: float) -> float:
    """Enlarge a length that suits 12-point text by as much as `no_text_under` enlarges text."""
    return pixels * max(1.0, _smallest_size.get() / 12)


def _font(size: float, bold: bool, mono: bool) -> FontProperties:
    """We use only fonts that come with matplotlib, so a picture is the same on every machine."""
    family = ["DejaVu Sans Mono" if mono else "DejaVu Sans"]
    size = max(size, _smallest_size.get())
    return FontProperties(family=family, size=size, weight="bold" if bold else "normal")


def width(text: str, size: float = SIZE, *, bold: bool = False, mono: bool = False) -> float:
    """The width of one line of text, in pixels."""
    return _measured(text, max(size, _smallest_size.get()), bold, mono)


@functools.lru_cache(maxsize=4096)
def _measured(text: str, size: float, bold: bool, mono: bool) -> float:
    with _ignoring_missing_glyphs():
        agg: Any = RendererAgg
        measure = agg(1, 1, _DPI).get_text_width_height_descent
        return float(measure(text, _font(size, bold, mono), ismath=False)[0])


def shortened(text: str, room: float, **font: Any) -> str:
    """The text on one line, cut off with an ellipsis if it is wider than `room` pixels."""
    text = " ".join(text.split())[:300]
    while len(text) > 1 and width(text, **font) > room:
        text = text[:-2].rstrip() + "…"
    return text


def wrapped(text: str, room: float, **font: Any) -> list[str]:
    """The text broken into lines that are at most `room` pixels wide."""
    lines: list[str] = []
    for word in text.split():
        if lines and width(f"{lines[-1]} {word}", **font) <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(shortened(word, room, **font))
    return lines


class Canvas:
    """A diagram with a title. It is WIDTH pixels wide, and gets its height in `finish`."""

    def __init__(self, title: str, colour: str = INK) -> None:
        self._figure = Picture(figsize=(WIDTH / _DPI, 1), dpi=_DPI, facecolor="white")
        self._figure.set_layout_engine("none")
        FigureCanvasAgg(self._figure)
        self._axes = self._figure.add_axes((0, 0, 1, 1))
        self._axes.set_axis_off()
        lines = wrapped(title, WIDTH - 2 * MARGIN, size=_TITLE_SIZE, bold=True)
        self._title = self._figure.suptitle(
            "\n".join(lines), x=MARGIN / WIDTH, ha="left", va="top", color=colour,
            fontproperties=_font(_TITLE_SIZE, True, False), parse_math=False, usetex=False,
        )  # fmt: skip
        self.top = 20 + 26.0 * len(lines)  # Draw from this y downwards, below the title.

    def finish(self, height: float) -> Picture:
        height = round(height)
        self._figure.set_figheight(height / _DPI)
        self._axes.set(xlim=(0, WIDTH), ylim=(height, 0))
        self._title.set_y(1 - 12 / height)
        return self._figure

    def text(
        self, x: float, y: float, text: str, colour: str = INK, *,
        size: float = SIZE, bold: bool = False, mono: bool = False, **style: Any,
    ) -> None:  # fmt: skip
        """Write one line of text, centred vertically on `y`."""
        style = {
            "va": "center_baseline",
            "zorder": 9,
            "parse_math": False,
            "usetex": False,
            **style,
        }
        self._axes.text(x, y, text, color=colour, fontproperties=_font(size, bold, mono), **style)

    def paragraph(self, y: float, text: str, colour: str = FAINT) -> float:
        """Write a note across the whole width, from `y` downwards. Returns the y below it."""
        lines = wrapped(text, WIDTH - 2 * MARGIN, size=12)
        for number, line in enumerate(lines):
            self.text(MARGIN, y + LINE * (number + 0.5), line, colour, size=12, gid=NOTE)
        return y + LINE * len(lines)

    def box(self, left: float, top: float, right: float, bottom: float, **style: Any) -> None:
        style = {"lw": 0} | style
        self._axes.add_artist(Rectangle((left, top), right - left, bottom - top, **style))

    def stripes(
        self, left: float, top: float, right: float, bottom: float,
        owners: Sequence[int], **style: Any,
    ) -> None:  # fmt: skip
        """Draw a box with one stripe for each of the `owners`, in that rank's colour."""
        each = (right - left) / len(owners)
        for number, owner in enumerate(owners):
            x = left + number * each
            self.box(x, top, x + each, bottom, fc=rank_colour(owner), **style)

    def line(self, points: Sequence[Point], colour: str = INK, **style: Any) -> None:
        xs, ys = zip(*points, strict=True)
        self._axes.add_artist(Line2D(xs, ys, color=colour, **style))

    def marker(self, point: Point, shape: str, colour: str = INK, **style: Any) -> None:
        style = {"marker": shape, "ms": 10, "zorder": 8, **style}
        self.line([point], colour, **style)

    def arrow(self, start: Point, end: Point, colour: str = INK, **style: Any) -> None:
        head = {"arrowstyle": "-|>", "mutation_scale": 22, "lw": 2.5, "shrinkA": 0, "shrinkB": 0}
        style = {**head, **style}
        self._axes.add_artist(FancyArrowPatch(start, end, color=colour, **style))

    def legend(self, y: float, keys: dict[str, dict[str, Any]]) -> float:
        """Draw a legend from `y` downwards, and return the y below it.

        `keys` maps each label to the style of its box, or of its marker if the style has a "shape".
        """
        x: float = MARGIN
        y += LINE / 2
        for name, style in keys.items():
            room = 32 + width(name, 12)
            if x + room > WIDTH - MARGIN:
                x, y = MARGIN, y + LINE + 4
            if "shape" in style:
                self.marker((x + 12, y), **style)
            else:
                self.box(x, y - 8, x + 24, y + 8, **style)
            self.text(x + 32, y, name, size=12)
            x += room + 22
        return y + LINE / 2


class Circle:
    """Places `count` boxes around an ellipse, and finds the paths between them.

    Box 0 is at the top, or at the top left, and the other boxes follow clockwise.
    """

    def __init__(self, count: int, size: Point, top: float, radii: Point) -> None:
        self._count, self._half = count, (size[0] / 2, size[1] / 2)
        self._radii = min(radii[0], WIDTH / 2 - MARGIN - size[0] / 2), radii[1]
        self._first = -math.pi / 2 - (math.pi / count if count in (2, 4) else 0)
        ys = [radii[1] * math.sin(self._angle(place)) for place in range(count)]
        above = max(self._half[1] - min(ys), radii[1] + 20)
        self.centre = WIDTH / 2, top + above
        self.bottom = self.centre[1] + max(self._half[1] + max(ys), radii[1] + 20)

    def box(self, place: int) -> Box:
        (x, y), (across, down) = self._point(place), self._half
        return x - across, y - down, x + across, y + down

    def arc(self, place: int) -> list[Point]:
        """The path along the ellipse from box number `place` to the next box."""
        points = [self._point(place + n / _POINTS) for n in range(_POINTS)]
        return self.clear_of_boxes(points, (_CLEARANCE, _CLEARANCE))

    def chord(self, start: int, end: int) -> list[Point]:
        """The straight path from one box to another."""
        points = np.linspace(self._point(start), self._point(end), _POINTS)
        return self.clear_of_boxes([(x, y) for x, y in points], (_CLEARANCE, _CLEARANCE))

    def clear_of_boxes(self, points: list[Point], by: Point) -> list[Point]:
        """The points that are further than `by` (across, down) from every box.

        If no point is that far away, the result holds only the middle point.
        """
        across, down = self._half[0] + by[0], self._half[1] + by[1]
        centres = [self._point(place) for place in range(self._count)]
        clear = [
            (x, y)
            for x, y in points
            if all(abs(x - a) > across or abs(y - b) > down for a, b in centres)
        ]
        return clear or [points[len(points) // 2]]

    def _angle(self, place: float) -> float:
        return self._first + 2 * math.pi * place / self._count

    def _point(self, place: float) -> Point:
        (x, y), angle = self.centre, self._angle(place)
        return x + self._radii[0] * math.cos(angle), y + self._radii[1] * math.sin(angle)


def arrow_along(canvas: Canvas, path: list[Point], colour: str, thickness: float = 2.5) -> None:
    head = 22 + 2.5 * thickness
    shaft = [point for point in path if math.dist(point, path[-1]) > head / 2] or path[:1]
    canvas.line(shaft, colour, lw=thickness, zorder=3)
    canvas.arrow(shaft[-1], path[-1], colour, mutation_scale=head, lw=1, zorder=3)
