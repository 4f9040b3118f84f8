"""Formats reports and timelines as plain text, for terminals, logs and error messages."""

import textwrap

from ddplab._display.report import contents
from ddplab._display.report.contents import Piece, Row, Section, plain
from ddplab._display.timeline import layout
from ddplab._display.timeline.layout import Fold, MatchedCalls
from ddplab._trace import words
from ddplab._trace.report import Report

_WIDTH = 100
_LONGEST_LINE = 2000
_MOST_LANES = 16
_ENDINGS = {"finished": "─┤ ", "failed": "─✖ ", "blocked": "▒▒▒▒▒▒ ", "running": "─────▶ "}
_ENDINGS["absent"] = _ENDINGS["running"]
_NOTICEABLE_WAIT = 0.05  # seconds


def paragraph(sentences: str) -> str:
    return textwrap.fill(sentences, _WIDTH)


def report(run: Report) -> str:
    """The findings and remarks, without the ranks' output."""
    remarks = "\n".join(map(paragraph, contents.remarks(run)))
    parts = [*map(_section, contents.sections(run)), contents.backend_error(run), remarks]
    return "\n\n".join(filter(None, parts))


def pieces(given: list[Piece]) -> str:
    lines = []
    for piece in given:
        first, hidden, last = piece.folded()
        gap = (
            [f"... {len(hidden):,} more lines, which you can read in the run's `outputs` ..."]
            if hidden
            else []
        )
        lines += [f"[{piece.label}] {_cut(line)}" for line in [*first, *gap, *last]]
    return "\n".join(lines)


def everything(run: Report, *, with_timeline: bool = True) -> str:
    """The report, the ranks' output and the timeline."""
    drawn = timeline(run) if with_timeline and run.has_timeline else ""
    return "\n\n".join(filter(None, [report(run), pieces(contents.pieces(run)), drawn]))


def _cut(line: str) -> str:
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]} ..."


def _section(section: Section) -> str:
    advice = [section.why, section.fix and f"Fix: {section.fix}"]
    wrapped = "\n".join(paragraph(sentence) for sentence in advice if sentence)
    evidence = "\n".join(
        textwrap.fill(fact, _WIDTH, initial_indent="  - ", subsequent_indent="    ")
        for fact in section.evidence
    )
    parts = [section.headline, _excerpt(section), _table(section.rows), evidence, wrapped]
    return "\n\n".join(filter(None, parts))


def _excerpt(section: Section) -> str:
    if not section.excerpt:
        return ""
    heads = [words.ranks(side, short=True) for side in section.sides]
    width = max(len(line.number) for line in section.excerpt)
    lines = ["  ".join(heads) + " " * (width + 5) + contents.legend(section)]
    for line in section.excerpt:
        gutter = (mark.center(len(head)) for mark, head in zip(line.marks, heads, strict=True))
        arrow = "   ◀ ranks diverge here" if line.is_divergence else ""
        lines.append(f"{'  '.join(gutter)}  {line.number:>{width}} │ {line.source}{arrow}")
    return "\n".join(f"  {line}".rstrip() for line in lines)


def _table(rows: list[Row]) -> str:
    cells = [row[1:] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width)
        for row in cells
    )
    return "\n".join(f"  {line}".rstrip() for line in lines)


def timeline(run: Report) -> str:
    """The timeline, with one line of text for each rank.

    ─  the rank is working             ●  a call that matched the other ranks' calls
    ┄  the rank waited, and went on    ✖  a call that did not match, or an error
    ▒  the rank is still waiting       ⋯  calls that are left out
    """
    endings = layout.rank_endings(run.trace)
    margin = len(f"rank {len(endings) - 1}  ")
    names, places = " " * margin, " " * margin
    lanes = [f"rank {rank}".ljust(margin) for rank in range(len(endings))]
    for column in layout.columns(run.trace, most=4):
        if isinstance(column, Fold):
            name, place = f"{column.count:,} more", "calls" if column.count > 1 else "call"
        else:
            name, place = plain(column.label), column.place
        width = max(len(name), len(place)) + 2
        names += name.center(width)
        places += place.center(width)
        for rank, ending in enumerate(endings):
            if (
                isinstance(column, MatchedCalls)
                and rank not in column.calls
                and ending.time < column.time
            ):
                lanes[rank] += ("▒" if ending.kind == "blocked" else "─") * width
            else:
                lanes[rank] += _cell(run, column, rank, width)

    lines = [
        lane + _ENDINGS[e.kind] + plain(str(e)) for lane, e in zip(lanes, endings, strict=True)
    ]
    # Too many ranks: keep the first, the last, and each one that differs from the rank before it.
    if len(lines) > _MOST_LANES:
        drawn = [line[margin:].replace("┄", "─") for line in lines]
        kept = [
            r for r in range(len(lines)) if r in (0, len(lines) - 1) or drawn[r] != drawn[r - 1]
        ]
        lines = [
            line if rank in kept else "  ⋮"
            for rank, line in enumerate(lines)
            if rank in kept or rank - 1 in kept
        ]
    return "\n".join(line.rstrip() for line in [names, places, *lines] if line.strip())


def _cell(run: Report, column: MatchedCalls | Fold, rank: int, width: int) -> str:
    if isinstance(column, Fold):
        return " ⋯ ".center(width, "─")
    if rank not in column.calls:
        return "─" * width
    state, index = run.trace.ranks[rank], column.calls[rank]
    has_waited = state.ended[index] - state.waited[index] > _NOTICEABLE_WAIT
    mark = "●" if column.is_valid else "✖"
    return (("┄" if has_waited else "─") * (width // 2) + mark).ljust(width, "─")
