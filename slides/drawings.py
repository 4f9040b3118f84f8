"""The pictures that only the slides have.

Each shows what an example's ranks did, unless its title calls it a diagram or a model.
"""

from collections.abc import Sequence

from ddplab._display.figures.canvas import MARGIN, WIDTH, Canvas, Picture
from ddplab._display.palette import ALARM, FAINT, INK, PALE, PALE_ALARM, ink_on, rank_colour
from ddplab.course import runs
from slides.examples import EXAMPLES
from slides.examples.evaluation import is_right

Card = tuple[str, int | None] | None  # its text, and its rank or None for padding; or a gap
_ROW = 74


def one_program() -> Picture:
    """Three ranks run the same lines on their own data, and meet in a collective."""
    sheet = Canvas("Three copies of one program meet in an all_reduce")
    top, outputs = sheet.top, EXAMPLES["one_program"].run.outputs
    for rank, output in enumerate(outputs):
        left, colour = MARGIN + 332 * rank, rank_colour(rank)
        middle = left + 154
        sheet.box(left, top, left + 308, top + 420, fc="white", ec=colour, lw=3)
        sheet.box(left, top, left + 308, top + 50, fc=colour)
        sheet.text(
            middle, top + 25, f"rank {rank}", ink_on(colour), size=20, bold=True, ha="center"
        )
        sheet.text(middle, top + 80, "its own process and GPU", FAINT, ha="center")
        before, after = output.split()
        sheet.text(middle, top + 130, f"hits = {before}", size=20, mono=True, ha="center")
        sheet.arrow((middle, top + 158), (middle, top + 212), colour, lw=4)
        sheet.arrow((middle, top + 292), (middle, top + 346), colour, lw=4)
        sheet.text(middle, top + 374, f"hits = {after}", size=20, mono=True, ha="center")
    sheet.box(MARGIN + 30, top + 216, WIDTH - MARGIN - 30, top + 288, fc=INK, zorder=3)
    words = "all_reduce: a collective, which all call together"
    sheet.text(WIDTH / 2, top + 252, words, "white", size=20, bold=True, ha="center")
    return sheet.finish(top + 430)


def padded() -> Picture:
    rows: dict[str, Sequence[Card]] = {}
    for rank, shard in enumerate(runs.shards(len(is_right), 3, "padded")):
        texts = [f"sample {index}: {'right' if is_right[index] else 'wrong'}" for index in shard]
        rows[f"rank {rank}"] = _dealt(texts, rank, len(is_right))
    return _rows("Rank 2 counts sample 0 again", rows, 400)


def _dealt(texts: Sequence[str], rank: int, length: int) -> list[Card]:
    """Of three ranks, rank r's n-th card was dealt in place 3n + r. The last ones are padding."""
    return [(text, rank if 3 * n + rank < length else None) for n, text in enumerate(texts)]


def gathered_order() -> Picture:
    indices = EXAMPLES["gathered_order"].run.outputs[0].split()
    rows = {f"rank {r}": _dealt(indices[3 * r : 3 * r + 3], r, 7) for r in range(3)}
    rows |= {"": [], "gathered": [card for shard in rows.values() for card in shard]}
    return _rows("A gather lists the samples rank by rank, with the repeats", rows, 88)


def epochs() -> Picture:
    orders = [output.split() for output in EXAMPLES["no_set_epoch"].run.outputs]
    rows = {}
    for epoch in range(3):
        ours, theirs = ([(i, r) for i in orders[r][4 * epoch : 4 * epoch + 4]] for r in range(2))
        rows[f"epoch {epoch}"] = [*ours, None, *theirs]
    return _rows("The samples of each epoch, in order", rows, 88, {2: "rank 0", 7: "rank 1"})


def shards() -> Picture:
    """A diagram of one layer's weights."""
    rows: dict[str, Sequence[Card]] = {}
    for rank in range(3):
        whole = [(name, owner) for owner, name in enumerate("ABC")]
        slices = [card if card[1] == rank else None for card in whole]
        rows[f"rank {rank}"] = [*slices, None, *whole, None, *slices]
    headings = {1.5: "at rest", 5.5: "while it runs", 9.5: "afterwards"}
    return _rows("A diagram: under FSDP, a layer is whole only while it runs", rows, 74, headings)


def pipeline() -> Picture:
    """A model of GPipe, in which every pass takes one turn."""
    rows: dict[str, Sequence[Card]] = {}
    for rank in range(3):
        forward, backward = ([(f"{way}{n}", rank) for n in range(1, 5)] for way in "FB")
        rows[f"rank {rank}"] = [None] * rank + forward + [None] * 2 * (2 - rank) + backward
    headings = {3: "forward passes", 9: "backward passes"}
    return _rows("A model: four micro-batches go through three stages", rows, 68, headings)


def _rows(
    title: str, rows: dict[str, Sequence[Card]], each: int, headings: dict[float, str] | None = None
) -> Picture:
    sheet, left = Canvas(title), 160
    y = sheet.top + 40
    for place, heading in (headings or {}).items():
        sheet.text(left + each * place, y - 22, heading, size=17, ha="center")
    for name, cards in rows.items():
        sheet.text(MARGIN, y + _ROW / 2, name, size=18)
        for place, card in enumerate(cards):
            if card:
                _draw_card(sheet, left + each * place, y, each, *card)
        y += _ROW if cards else _ROW / 2
    return sheet.finish(y + MARGIN)


def _draw_card(sheet: Canvas, x: float, y: float, width: int, text: str, rank: int | None) -> None:
    box, font = (x + 3, y + 3, x + width - 3, y + _ROW - 3), {"size": 20, "ha": "center"}
    if rank is None:
        sheet.box(*box, fc="white", ec=FAINT, lw=1, hatch="//")
        sheet.text(x + width / 2, y + _ROW / 2, text, bbox={"fc": "white", "lw": 0}, **font)
    else:
        sheet.box(*box, fc=rank_colour(rank))
        sheet.text(x + width / 2, y + _ROW / 2, text, ink_on(rank_colour(rank)), **font)


def ghost() -> Picture:
    """A diagram of the processes on one node."""
    sheet = Canvas("A diagram: a launcher ends its ranks only while it lives")
    top, font = sheet.top, {"size": 18, "ha": "center"}
    for middle, is_alive in ((250, True), (750, False)):
        ground, line = (PALE, "-") if is_alive else (PALE_ALARM, ":")
        sheet.box(middle - 150, top, middle + 150, top + 70, fc=ground, ec=INK, lw=2, ls=line)
        sheet.text(middle, top + 35, "launcher" if is_alive else "launcher, killed", **font)
        for rank, x in enumerate((middle - 110, middle + 110)):
            colour = rank_colour(rank)
            sheet.box(x - 90, top + 180, x + 90, top + 250, fc=colour)
            sheet.text(x, top + 215, f"rank {rank}", ink_on(colour), bold=True, **font)
            if is_alive:
                sheet.arrow((middle, top + 74), (x, top + 176))
        lines = ["It starts the ranks, and", "ends all when one fails."]
        if not is_alive:
            lines = ["The ranks stay, and keep", "their memory and ports."]
        for number, words in enumerate(lines):
            sheet.text(middle, top + 295 + 34 * number, words, INK if is_alive else ALARM, **font)
    return sheet.finish(top + 360)
