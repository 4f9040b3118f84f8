"""The results of a sweep as a map, with one square for each run.

    batch_size 1 2 4
       2 ranks ✓ ✓ H
       3 ranks ✓ H H

There is a row for each world size, and a column for each value of the last keyword that was swept.
If there are more keywords, each combination of their values gets such a block of its own.
"""

import itertools
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ddplab._display.figures.canvas import LINE, MARGIN, WIDTH, Canvas, Picture, shortened, width
from ddplab._display.palette import ALARM, FAINT, INK
from ddplab._display.report.contents import plain
from ddplab._trace import words

Key = tuple[Any, ...]  # the world size, and then a value for each keyword


class Look(NamedTuple):
    """How a square is drawn for one outcome of a run."""

    symbol: str
    background: str
    ink: str
    meaning: str


_LOOKS = {
    "ok": Look("✓", "#CDEBE2", INK, "ok"),
    "not compared": Look("·", "#E4E4E4", INK, "finished, but not compared"),
    "differs": Look("≠", "#F5C04A", INK, "differs from one process"),
    "finding": Look("!", "#E9B9D4", INK, "finished, with a finding"),
    "hung": Look("H", ALARM, "white", "hung"),
    "failed": Look("✕", INK, "white", "failed"),
    "timeout": Look("T", "#6A4C93", "white", "timed out"),
    "not run": Look("", "#F6F6F6", INK, "not run"),
}
_ROW = 38  # the height of a row, in pixels


@dataclass
class Map:
    sizes: Sequence[int]
    grid: Mapping[str, Sequence[Any]]  # the values of each keyword
    squares: dict[Key, str]  # each run's outcome, as a key of _LOOKS

    def look(self, key: Key) -> Look:
        return _LOOKS[self.squares.get(key, "not run")]

    def blocks(self) -> list[tuple[str, dict[Key, str]]]:
        """One block for each combination of values of all keywords but the last.

        A block is its heading, and a dict from each column's keyword values to the column's label.
        """
        if not self.grid:
            return [("", {(): ""})]
        *others, last = self.grid
        return [
            (
                setting(others, values),
                {(*values, value): _label_of(value) for value in self.grid[last]},
            )
            for values in itertools.product(*(self.grid[name] for name in others))
        ]

    @property
    def last_keyword(self) -> str:
        return next(reversed(list(self.grid)), "")

    @property
    def used_looks(self) -> list[Look]:
        return [look for name, look in _LOOKS.items() if name in self.squares.values()]

    @property
    def summary(self) -> str:
        counts = Counter(self.squares.values())
        parts = [f"{name} {counts[name]:,}" for name in _LOOKS if counts[name]]
        return f"{words.plural(len(self.squares), 'run')}: {', '.join(parts) or 'none ended'}"


def _label_of(value: object) -> str:
    name = value if isinstance(value, str) else getattr(value, "__name__", None)
    if isinstance(value, float):
        name = f"{value:.12g}"
    return " ".join(plain(name if isinstance(name, str) and name else reprlib.repr(value)).split())


def setting(names: Sequence[str], values: Sequence[object]) -> str:
    """Keywords with their values, as in "lr=0.1, batch_size=4"."""
    return ", ".join(f"{n}={_label_of(v)}" for n, v in zip(names, values, strict=True))


def as_text(sweep: Map) -> str:
    lines = [sweep.summary]
    margin = max(len(sweep.last_keyword), len("64 ranks"))
    for heading, columns in sweep.blocks():
        lines += ["", heading] if heading else [""]
        lines.append(" ".join([sweep.last_keyword.rjust(margin), *columns.values()]))
        for size in sweep.sizes:
            row = (sweep.look((size, *v)).symbol.rjust(len(label)) for v, label in columns.items())
            lines.append(" ".join([words.plural(size, "rank").rjust(margin), *row]))
    lines += ["", "   ".join(f"{look.symbol} {look.meaning}" for look in sweep.used_looks)]
    return "\n".join(line.rstrip() for line in lines)


def draw(sweep: Map) -> Picture:
    canvas = Canvas(sweep.summary)
    keyword = shortened(sweep.last_keyword, 180)
    left = MARGIN + max(width(keyword), width("64 ranks")) + 14
    room = WIDTH - MARGIN - left
    y = canvas.top
    for heading, columns in sweep.blocks():
        if heading:
            canvas.text(MARGIN, y + LINE / 2, shortened(heading, room, bold=True), bold=True)
            y += LINE + 4
        labels = {values: shortened(label, 190) for values, label in columns.items()}
        least = max(34, *(width(label) + 10 for label in labels.values()))
        each = max(least, min(90, room / len(labels)))
        in_a_row = int(room / each + 1e-6)
        # Columns that do not fit continue in a further grid below.
        for start in range(0, len(labels), in_a_row):
            canvas.text(left - 14, y + LINE / 2, keyword, FAINT, ha="right")
            part = dict(list(labels.items())[start : start + in_a_row])
            y = _draw_grid(canvas, sweep, part, (left, y), each) + 14
    shown = {
        sweep.look((size, *values))
        for size in sweep.sizes
        for _, c in sweep.blocks()
        for values in c
    }
    keys = {f"{k.symbol} {k.meaning}": {"fc": k.background} for k in _LOOKS.values() if k in shown}
    return canvas.finish(canvas.legend(y, keys) + MARGIN)


def _draw_grid(
    canvas: Canvas, sweep: Map, labels: dict[Key, str], corner: tuple[float, float], each: float
) -> float:
    """Draw these columns, each `each` pixels wide, for all world sizes. Returns the y below."""
    left, y = corner
    for number, label in enumerate(labels.values()):
        canvas.text(left + each * (number + 0.5), y + LINE / 2, label, ha="center")
    y += LINE + 2
    for size in sweep.sizes:
        canvas.text(left - 14, y + _ROW / 2, words.plural(size, "rank"), ha="right")
        for number, values in enumerate(labels):
            look, x = sweep.look((size, *values)), left + each * number
            canvas.box(x + 1.5, y + 1.5, x + each - 1.5, y + _ROW - 1.5, fc=look.background)
            canvas.text(x + each / 2, y + _ROW / 2, look.symbol, look.ink, bold=True, ha="center")
        y += _ROW
    return y
