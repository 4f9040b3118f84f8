"""Draws a deadlock in which ranks wait for each other in a cycle.

For example, rank 0 is in recv() from rank 1, while rank 1 is in recv() from rank 0. Each rank is a
box on a circle, with an arrow to the rank that it waits for.
"""

from ddplab._display.figures.canvas import (
    LINE,
    MARGIN,
    Box,
    Canvas,
    Circle,
    Picture,
    arrow_along,
    shortened,
)
from ddplab._display.palette import ALARM, FAINT, INK, PALE, PALE_ALARM, ink_on, rank_colour
from ddplab._display.report.contents import plain
from ddplab._display.timeline import layout
from ddplab._trace import words
from ddplab._trace.findings import Finding
from ddplab._trace.report import Report

_BOX_HEIGHT = 104
_BOX_WIDTHS = {2: 400, 3: 380, 4: 330, 5: 280, 6: 280}  # by the number of boxes
_VERTICAL_RADII = {2: 95, 3: 130, 4: 135, 5: 170, 6: 190}  # of the circle, by the number of boxes


def finding_with_cycle(report: Report) -> Finding | None:
    return next((finding for finding in report.findings if len(finding.cycle) > 1), None)


def draw(report: Report, finding: Finding) -> Picture:
    endings = layout.rank_endings(report.trace)
    whom = "other" if len(finding.cycle) == 2 else "next"
    if finding.is_replayed:
        canvas = Canvas(f"Replayed in order, each rank waits for the {whom}")
    else:
        canvas = Canvas(f"Each rank waits for the {whom}, so no rank can continue")

    boxes = [[rank] for rank in finding.cycle]
    # A long cycle does not fit, so the ranks in its middle share one box.
    if len(boxes) > max(_VERTICAL_RADII):
        boxes[4:-1] = [finding.cycle[4:-1]]
    size = _BOX_WIDTHS[len(boxes)], _BOX_HEIGHT
    circle = Circle(len(boxes), size, canvas.top, (360, _VERTICAL_RADII[len(boxes)]))
    for place, ranks in enumerate(boxes):
        arrow_along(canvas, circle.arc(place), ALARM, 3)
        if len(ranks) == 1:
            _draw_rank(canvas, circle.box(place), ranks[0], finding)
        else:
            left, top, right, bottom = circle.box(place)
            canvas.box(left, top, right, bottom, fc=PALE, ec=FAINT, lw=1)
            middle = (left + right) / 2, (top + bottom) / 2
            canvas.text(*middle, f"{len(ranks):,} more ranks", FAINT, ha="center")

    note = "Each arrow points from a waiting rank to the rank that it waits for."
    outside = set(range(len(endings))) - set(finding.cycle)
    for ending, ranks in list(words.group_by(outside, lambda r: str(endings[r])).items())[:3]:
        note += f" Outside the cycle, {words.ranks(ranks)}: {plain(ending)}."
    return canvas.finish(canvas.paragraph(circle.bottom + 6, note) + MARGIN)


def _draw_rank(canvas: Canvas, box: Box, rank: int, finding: Finding) -> None:
    left, top, right, bottom = box
    site = next(site for site in finding.sites if rank in site.ranks and site.op)
    colour, room = rank_colour(rank), right - left - 20
    canvas.box(left, top, right, bottom, fc=PALE_ALARM, ec=colour, lw=2)
    canvas.box(left, top, right, top + 28, fc=colour)
    canvas.text(left + 10, top + 14, f"rank {rank}", ink_on(colour), bold=True)
    following = finding.cycle[(finding.cycle.index(rank) + 1) % len(finding.cycle)]
    lines = [f"in {site.op}, for rank {following}"]
    if site.stack:
        lines += [f"line {site.stack[0].line}", plain(site.stack[0].source)]
    for number, line in enumerate(lines):
        is_source, y = number == 2, top + 44 + LINE * number
        text = shortened(line, room, size=12, mono=is_source)
        canvas.text(left + 10, y, text, INK, size=12, mono=is_source)
