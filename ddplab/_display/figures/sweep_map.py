"""A sweep as a map: a row for each world size, and a column for each value of the last keyword."""

import itertools
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ddplab._display.figures.canvas import LINE, MARGIN, WIDTH, Picture, Sheet, shortened, width
from ddplab._display.palette import ALARM, FAINT, INK
from ddplab._display.report.contents import plain
from ddplab._trace import words

Key = tuple[Any, ...]  # the world size, and then a value for each keyword


class Look(NamedTuple):
    symbol: str
    ground: str
    ink: str
    meaning: str


LOOKS = {
    "ok": Look("✓", "#CDEBE2", INK, "ok"),
    "not compared": Look("·", "#E4E4E4", INK, "finished, but not compared"),
    "differs": Look("≠", "#F5C04A", INK, "differs from one process"),
    "finding": Look("!", "#E9B9D4", INK, "finished, with a finding"),
    "hung": Look("H", ALARM, "white", "hung"),
    "failed": Look("✕", INK, "white", "failed"),
    "timeout": Look("T", "#6A4C93", "white", "timed out"),
    "not run": Look("", "#F6F6F6", INK, "not run"),
}
_ROW = 38


@dataclass
class Map:
    sizes: Sequence[int]
    grid: Mapping[str, Sequence[Any]]
    squares: dict[Key, str]  # names in LOOKS

    def look(self, key: Key) -> Look:
        return LOOKS[self.squares.get(key, "not run")]

    def blocks(self) -> list[tuple[str, dict[Key, str]]]:
        """For each setting of the other keywords: a heading, and each column's values and label."""
        if not self.grid:
            return [("", {(): ""})]
        *others, last = self.grid
        return [
            (
                setting(others, values),
                {(*values, value): value_of(value) for value in self.grid[last]},
            )
            for values in itertools.product(*(self.grid[name] for name in others))
        ]

    @property
    def last_keyword(self) -> str:
        return next(reversed(list(self.grid)), "")

    @property
    def used_looks(self) -> list[Look]:
        return [look for name, look in LOOKS.items() if name in self.squares.values()]

    @property
    def summary(self) -> str:
        counts = Counter(self.squares.values())
        parts = [f"{name} {counts[name]:,}" for name in LOOKS if counts[name]]
        return f"{words.plural(len(self.squares), 'run')}: {', '.join(parts) or 'none ended'}"


def value_of(value: object) -> str:
    name = value if isinstance(value, str) else getattr(value, "__name__", None)
    if isinstance(value, float):
        name = f"{value:.12g}"
    return " ".join(plain(name if isinstance(name, str) and name else reprlib.repr(value)).split())


def setting(names: Sequence[str], values: Sequence[object]) -> str:
    return ", ".join(f"{n}={value_of(v)}" for n, v in zip(names, values, strict=True))


def as_text(given: Map) -> str:
    lines = [given.summary]
    margin = max(len(given.last_keyword), len("64 ranks"))
    for heading, columns in given.blocks():
        lines += ["", heading] if heading else [""]
        lines.append(" ".join([given.last_keyword.rjust(margin), *columns.values()]))
        for size in given.sizes:
            row = (given.look((size, *v)).symbol.rjust(len(label)) for v, label in columns.items())
            lines.append(" ".join([words.plural(size, "rank").rjust(margin), *row]))
    lines += ["", "   ".join(f"{look.symbol} {look.meaning}" for look in given.used_looks)]
    return "\n".join(line.rstrip() for line in lines)


def draw(given: Map) -> Picture:
    sheet = Sheet(given.summary)
    keyword = shortened(given.last_keyword, 180)
    left = MARGIN + max(width(keyword), width("64 ranks")) + 14
    room = WIDTH - MARGIN - left
    y = sheet.top
    for heading, columns in given.blocks():
        if heading:
            sheet.text(MARGIN, y + LINE / 2, shortened(heading, room, bold=True), bold=True)
            y += LINE + 4
        labels = {values: shortened(label, 190) for values, label in columns.items()}
        least = max(34, *(width(label) + 10 for label in labels.values()))
        each = max(least, min(90, room / len(labels)))
        in_a_row = int(room / each + 1e-6)
        for start in range(0, len(labels), in_a_row):  # Many columns wrap, as words do.
            sheet.text(left - 14, y + LINE / 2, keyword, FAINT, ha="right")
            part = dict(list(labels.items())[start : start + in_a_row])
            y = _draw_band(sheet, given, part, (left, y), each) + 14
    shown = {
        given.look((size, *values))
        for size in given.sizes
        for _, c in given.blocks()
        for values in c
    }
    keys = {f"{k.symbol} {k.meaning}": {"fc": k.ground} for k in LOOKS.values() if k in shown}
    return sheet.finish(sheet.legend(y, keys) + MARGIN)


def _draw_band(
    sheet: Sheet, given: Map, labels: dict[Key, str], corner: tuple[float, float], each: float
) -> float:
    left, y = corner
    for number, label in enumerate(labels.values()):
        sheet.text(left + each * (number + 0.5), y + LINE / 2, label, ha="center")
    y += LINE + 2
    for size in given.sizes:
        sheet.text(left - 14, y + _ROW / 2, words.plural(size, "rank"), ha="right")
        for number, values in enumerate(labels):
            look, x = given.look((size, *values)), left + each * number
            sheet.box(x + 1.5, y + 1.5, x + each - 1.5, y + _ROW - 1.5, fc=look.ground)
            sheet.text(x + each / 2, y + _ROW / 2, look.symbol, look.ink, bold=True, ha="center")
        y += _ROW
    return y
