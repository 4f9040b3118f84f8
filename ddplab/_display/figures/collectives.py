"""How data moves between ranks: a collective's before and after, and the steps of a ring.

A collective from card to card: nodes, their GPUs, the links, and who gives data to whom.

An all-reduce, step by step: ranks on a circle, and chunks on their way between them.
"""

import itertools
import math
import string
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.patches import Rectangle

from ddplab._display.figures.canvas import (
    MARGIN,
    WIDTH,
    Box,
    Circle,
    Picture,
    Point,
    Sheet,
    arrow_along,
    card,
    lanes,
    titled,
    width,
)
from ddplab._display.palette import FAINT, INK, PALE, RULE, ink_on, rank_colour
from ddplab._trace import words

Rows = Sequence[Sequence[int]]  # for each rank, its values


def owners_of(value: int) -> list[int]:
    """Rank r's values have a digit in place r, so each value tells whose data it holds."""
    return [place for place, digit in enumerate(str(value)[::-1]) if digit != "0"]


def collective(title: str, before: Rows, after: Rows) -> Picture:
    figure, sides = titled(title, 1.0 + 0.6 * len(before), columns=2)
    for axes, rows, heading in zip(sides, (before, after), ("before", "after"), strict=True):
        lanes(axes, len(rows), len(rows) + 0.6, heading)
        for rank, values in enumerate(rows):
            for x, value in enumerate(values):
                card(axes, x, rank, str(value), owners_of(value))
            if not values:
                axes.text(0.05, rank, "nothing", va="center", size=12, color=FAINT)
    return figure


def ring(history: Sequence[Rows], step: int) -> Picture:
    """`history[step][rank][chunk]` has bit r set if the chunk holds rank r's contribution."""
    size, now = len(history[0]), history[step]
    title = "Each rank starts with its own values, cut into chunks"
    if step:
        doing = "add what comes in" if step < size else "pass the finished sums on"
        doing = "every rank has the whole sum" if step == len(history) - 1 else doing
        title = f"Step {step} of {len(history) - 1}: {doing}"
    figure, (axes,) = titled(title, 1.3 + 0.75 * size)
    lanes(axes, size, size)
    axes.set_ylim(size - 0.3, -0.7)
    axes.set_xticks([c + 0.5 for c in range(size)], [f"chunk {c}" for c in range(size)], size=12)
    axes.tick_params(labeltop=True, labelbottom=False, labelcolor=INK)
    arrow = {"arrowstyle": "-|>", "lw": 2.5, "color": INK, "mutation_scale": 20}
    for rank, chunks in enumerate(now):
        for chunk, bits in enumerate(chunks):
            owners = [owner for owner in range(size) if bits >> owner & 1]
            card(axes, chunk, rank, "+".join(map(str, owners)), owners, 14 if size < 6 else 11)
            if step and bits != history[step - 1][rank][chunk]:
                corner, x = (chunk + 0.04, rank - 0.38), chunk + 0.12
                axes.add_artist(Rectangle(corner, 0.92, 0.76, fill=False, ec=INK, lw=3))
                axes.annotate("", (x, rank - 0.1), (x, max(rank - 0.9, -0.7)), arrowprops=arrow)
                if rank == 0:  # from the last rank, round the back of the ring
                    axes.annotate("", (x, size - 0.3), (x, size - 0.9), arrowprops=arrow)
    note = "0+1 is the sum of rank 0 and rank 1. The last rank's arrow goes round to rank 0."
    figure.supxlabel(note, size=11, color=FAINT)
    return figure


_CARD = 340, 116
_NODE, _NETWORK = 166, 84  # their heights
_LINK = "#DCE6F0"
_STAND_INS = "The GPUs and nodes are a drawing: each card was a CPU process on this machine."


def collective_between_gpus(title: str, before: Rows, after: Rows) -> Picture:
    """The arrows come from the values, each of which tells whose data it holds."""
    sheet = Sheet(title)
    cards, bottom = _machines(sheet, len(before))
    for rank, (left, top, _, _) in enumerate(cards):
        for y, name, values in ((top + 52, "before", before), (top + 92, "after", after)):
            sheet.text(left + 6, y, name, FAINT, size=12)
            _draw_values(sheet, left + 76, y, values[rank])
        for giver in {owner for value in after[rank] for owner in owners_of(value)} - {rank}:
            sheet.arrow(*_between(cards[giver], cards[rank]), rank_colour(giver), zorder=4)
    note = "An arrow shows whose data ends up where. A backend may pass it on by other routes. "
    return sheet.finish(sheet.paragraph(bottom + 8, note + _STAND_INS) + MARGIN)


def barrier(times: Sequence[tuple[float, float]]) -> Picture:
    """For each rank, the seconds at which it came and left."""
    last = max(range(len(times)), key=lambda rank: times[rank][0])
    sheet = Sheet(f"barrier: no data moves, and nobody leaves until rank {last} has come")
    cards, bottom = _machines(sheet, len(times))
    for (left, top, _, _), (came, went) in zip(cards, times, strict=True):
        for y, name, seconds in ((top + 52, "came", came), (top + 92, "left", went)):
            sheet.text(left + 10, y, name, FAINT, size=12)
            sheet.text(left + 76, y, f"at {seconds:.2f} s")
    for giver, taker in itertools.permutations(range(len(times)), 2):
        ends = _between(cards[giver], cards[taker])
        colour, zorder = (INK, 5) if giver == last else (FAINT, 4)
        sheet.arrow(*ends, colour, lw=2, zorder=zorder)
    note = 'An arrow is the news "I am here". A backend may pass it on by other routes. '
    return sheet.finish(sheet.paragraph(bottom + 8, note + _STAND_INS) + MARGIN)


def _machines(sheet: Sheet, count: int) -> tuple[list[Box], float]:
    """Two cards to a node. Returns the cards, and the y below the last node."""
    cards: list[Box] = []
    for rank in range(count):
        node, place = divmod(rank, 2)
        top = sheet.top + node * (_NODE + _NETWORK)
        # The lower node has its name underneath, out of the arrows' way.
        name_y, y = (top + _NODE - 18, top + 14) if node else (top + 18, top + 36)
        left = WIDTH - 2 * MARGIN - _CARD[0] if place else 2 * MARGIN
        if place == 0:
            sheet.box(MARGIN, top, WIDTH - MARGIN, top + _NODE, fc=PALE, ec=FAINT, lw=1, zorder=0)
            sheet.text(2 * MARGIN, name_y, f"node {node}", bold=True)
        else:
            sheet.box(cards[-1][2], y + 34, left, y + 82, fc=_LINK, zorder=1)
            label_y = y + 98 if node else y + 18
            sheet.text(WIDTH / 2, label_y, "link within the node", FAINT, size=12, ha="center")
        if rank == 2:
            sheet.box(122, top - _NETWORK, WIDTH - 122, top, fc=_LINK, zorder=0)
            sheet.text(2 * MARGIN, top - _NETWORK / 2, "network", FAINT, size=12)
        cards.append((left, y, left + _CARD[0], y + _CARD[1]))
        colour = rank_colour(rank)
        sheet.box(*cards[-1], fc="white", ec=colour, lw=2, zorder=2)
        sheet.box(left, y, left + _CARD[0], y + 28, fc=colour, zorder=2)
        sheet.text(left + 10, y + 14, f"GPU {place}: rank {rank}", ink_on(colour), bold=True)
    return cards, top + _NODE


def _draw_values(sheet: Sheet, left: float, y: float, values: Sequence[int]) -> None:
    if not values:
        sheet.text(left, y, "nothing", FAINT, size=12)
    for number, value in enumerate(values):
        x, ground = left + 65 * number, {"boxstyle": "round,pad=0.1", "fc": "white", "lw": 0}
        sheet.stripes(x, y - 17, x + 61, y + 17, owners_of(value), zorder=3)
        sheet.text(x + 30.5, y, str(value), size=12, ha="center", bbox=ground)


def _between(giver: Box, taker: Box) -> tuple[Point, Point]:
    """From one card's nearest side or corner to the other's. Each direction keeps to its right."""

    def nearest(card: Box, other: Box) -> Point:
        left, top, right, bottom = card
        x = (left + right) / 2 if left == other[0] else right + 4 if left < other[0] else left - 4
        y = (top + bottom) / 2 if top == other[1] else bottom + 4 if top < other[1] else top - 4
        return x, y

    (x, y), (to_x, to_y) = nearest(giver, taker), nearest(taker, giver)
    scale = 10 / math.dist((x, y), (to_x, to_y))
    across, down = (y - to_y) * scale, (to_x - x) * scale
    return (x + across, y + down), (to_x + across, to_y + down)


_HEIGHTS = {2: 130, 3: 190, 4: 215, 5: 265, 6: 300}  # half the circle's, by the number of ranks
_MOVING_CELL = 19


class Message(NamedTuple):
    source: int
    target: int
    chunks: dict[int, int]  # Bit r of a chunk's value is set if it holds rank r's values.
    size: int  # in bytes


class Step(NamedTuple):
    messages: list[Message]
    held: list[list[int]]  # afterwards: each rank's chunks


def all_reduce_step(way: str, steps: Sequence[Step], time: float) -> Picture:
    """`steps[0]` is the start. At a `time` between two steps, the messages are under way."""
    done, now = math.floor(time), math.ceil(time)
    held, count = steps[done].held, len(steps[0].held)
    cell = 26 if count < 5 else 21
    sheet = Sheet(_title(way, steps, now, has_arrived=done == now))
    size = max(cell * count + 44, 134), cell * count + 62
    circle = Circle(count, size, sheet.top, (340 if count < 5 else 400, _HEIGHTS[count]))

    def route(message: Message) -> list[Point]:
        ends = message.source, message.target
        return circle.arc(message.source) if way == "ring" else circle.chord(*ends)

    for message in (message for step in steps for message in step.messages):
        sheet.line(route(message), RULE, lw=1.5, zorder=0)
    for message in steps[now].messages:
        points = route(message)
        arrow_along(sheet, points, INK, 2 if len(message.chunks) == 1 else 5)
        clear = circle.clear_of_boxes(points, (_message_width(message) / 2 + 4, 15))
        along = 0.5 - 0.5 * (now - time)
        _draw_message(sheet, clear[round(along * (len(clear) - 1))], message)
    sent = [
        sum(m.size for step in steps[: done + 1] for m in step.messages if m.source == rank)
        for rank in range(count)
    ]
    for rank in range(count):
        fresh = [c for m in steps[now].messages if m.target == rank for c in m.chunks]
        _draw_rank(sheet, circle.box(rank), rank, held[rank], fresh if done == now else [], cell)
        left, _, right, bottom = circle.box(rank)
        label = f"sent {words.size(sent[rank])}"
        sheet.text((left + right) / 2, bottom - 15, label, size=12, ha="center")

    first = next(message for step in steps for message in step.messages)
    note = (
        f"Each rank cuts its {words.size(first.size * count / len(first.chunks))} into chunks, one "
        "to a row. A square is filled once the chunk holds that rank's values."
    )
    return sheet.finish(sheet.paragraph(circle.bottom + 6, note) + MARGIN)


def _title(way: str, steps: Sequence[Step], now: int, has_arrived: bool) -> str:
    if now == 0:
        return f"{way.capitalize()}: each rank starts with its own values"
    whole = 2 ** len(steps[0].held) - 1
    passes_sums = all(bits == whole for m in steps[now].messages for bits in m.chunks.values())
    doing = "pass the finished sums on" if passes_sums else "add what comes in"
    if has_arrived and all(bits == whole for chunks in steps[now].held for bits in chunks):
        doing = "every rank has the whole sum"
    return f"{way.capitalize()}, step {now} of {len(steps) - 1}: {doing}"


def _draw_rank(
    sheet: Sheet, box: Box, rank: int, chunks: list[int], fresh: list[int], cell: float
) -> None:
    left, top, right, _ = box
    colour, count = rank_colour(rank), len(chunks)
    sheet.box(*box, fc="white", ec=colour, lw=2, zorder=2)
    sheet.box(left, top, right, top + 26, fc=colour, zorder=2)
    sheet.text((left + right) / 2, top + 13, f"rank {rank}", ink_on(colour), bold=True, ha="center")
    start = (left + right - cell * count) / 2 + 10
    for chunk, bits in enumerate(chunks):
        y, is_fresh = top + 32 + cell * (chunk + 0.5), chunk in fresh
        name = string.ascii_uppercase[chunk]
        sheet.text(
            start - 13, y, name, INK if is_fresh else FAINT, size=12, bold=is_fresh, ha="center"
        )
        for owner in range(count):
            _draw_square(
                sheet, (start + cell * (owner + 0.5), y), cell, owner, bool(bits >> owner & 1)
            )
        if is_fresh:
            frame = start, y - cell / 2, start + cell * count, y + cell / 2
            sheet.box(*frame, fill=False, ec=INK, lw=2, zorder=7)


def _contents(message: Message) -> tuple[str, list[int]]:
    """The names of its chunks, and the ranks whose values they hold."""
    ends = dict.fromkeys([min(message.chunks), max(message.chunks)])
    name = "\N{EN DASH}".join(string.ascii_uppercase[chunk] for chunk in ends)
    bits = message.chunks[min(message.chunks)]
    return name, [owner for owner in range(bits.bit_length()) if bits >> owner & 1]


def _message_width(message: Message) -> float:
    name, owners = _contents(message)
    return width(name, 12, bold=True) + 10 + _MOVING_CELL * len(owners)


def _draw_message(sheet: Sheet, middle: Point, message: Message) -> None:
    (name, owners), (x, y), half = _contents(message), middle, _message_width(message) / 2
    sheet.box(x - half - 2, y - 13, x + half + 3, y + 13, fc="white", ec=INK, lw=1.5, zorder=5)
    start = x + half - _MOVING_CELL * len(owners)
    sheet.text((x - half + start) / 2, y, name, size=12, bold=True, ha="center")
    for number, owner in enumerate(owners):
        place = start + _MOVING_CELL * (number + 0.5), y
        _draw_square(sheet, place, _MOVING_CELL, owner, is_held=True)


def _draw_square(sheet: Sheet, middle: Point, side: float, owner: int, is_held: bool) -> None:
    (x, y), half, colour = middle, side / 2 - 1, rank_colour(owner)
    sheet.box(x - half, y - half, x + half, y + half, fc=colour if is_held else PALE, zorder=6)
    if is_held:
        sheet.text(x, y, str(owner), ink_on(colour), size=12, bold=True, ha="center")
