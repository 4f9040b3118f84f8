"""The timeline as a picture: a lane a rank, with time running to the right.

Calls take microseconds and hangs take seconds, so no even scale shows both. Each meeting gets a
column, and time is stretched evenly between one column and the next. The ticks give true times.
"""

import math
import re
import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from ddplab._trace import words
from ddplab._trace.report import Report
from ddplab._trace.standing import RankState, open_waits
from ddplab.show import contents, layout
from ddplab.show.contents import plain
from ddplab.show.layout import Fold, Meeting
from ddplab.show.palette import ALARM, FAINT, INK, rank_colour
from ddplab.show.picture import Picture

_WIDTH, _LEFT, _RIGHT = 10.0, 0.8, 0.15  # inches
_BAR = 0.56  # of a lane
_NOTE = 0.28  # inches for a line of source
_MOST_MEETINGS = 10
_PALE_ALARM = "#FDE9DC"


def draw(report: Report) -> Picture:
    return _Timeline(report).figure


def steps(report: Report) -> list[dict[int, int]]:
    """Each rank's call in each meeting that is drawn, and then in the waits that were left."""
    trace = report.trace
    met = [c.calls for c in layout.columns(trace, _MOST_MEETINGS) if isinstance(c, Meeting)]
    waits = ((rank, open_waits(state, final=True)) for rank, state in enumerate(trace.ranks))
    return [calls for calls in [*met, {r: w[0].calls[0] for r, w in waits if w}] if calls]


def draw_step(report: Report, step: int) -> Picture:
    """The timeline with one meeting marked, and its source lines underneath."""
    calls = steps(report)[step]
    rows = words.group_by(calls, lambda rank: report.trace.call(rank, calls[rank]))
    timeline = _Timeline(report, notes=3)
    timeline.mark(step)
    for number, (call, ranks) in enumerate(list(rows.items())[:3]):
        source = f"line {call.stack[0].line}:  {call.stack[0].source}" if call.stack else call.name
        timeline.figure.text(
            _LEFT / _WIDTH, (_NOTE * (3 - number) - 0.15) / timeline.figure.get_figheight(),
            plain(f"{words.ranks(ranks, short=True):<13} {source}")[:95],
            family="monospace", size=11, color=INK, parse_math=False,
        )  # fmt: skip
    return timeline.figure


class _Timeline:
    def __init__(self, report: Report, notes: int = 0) -> None:
        self._below = notes * _NOTE
        self._trace = trace = report.trace
        self._endings = layout.endings(trace)
        self._columns = layout.columns(trace, _MOST_MEETINGS)
        self._is_clean = report.status == "ok"
        self._start = min((s.started for s in trace.ranks if s.started), default=trace.stopped_at)
        self._lane = 0.5 if len(trace.ranks) <= 8 else 0.25
        self._font = 11 if len(trace.ranks) <= 8 else 8.5
        self._place_columns()

        title = textwrap.fill(
            contents.sections(report)[0].headline, 95, max_lines=2, placeholder=" ..."
        )
        self._is_crowded = self._room / (len(self._columns) + 1) < 0.14  # of the width
        labels = 0.1 if not self._columns else 1.15 if self._is_crowded else 0.65
        top, bottom = 0.45 + 0.22 * title.count("\n") + labels, 0.75 + self._below
        height = top + self._lane * len(trace.ranks) + bottom
        self.figure = Picture(figsize=(_WIDTH, height), facecolor="white")
        FigureCanvasAgg(self.figure)
        box = (_LEFT / _WIDTH, bottom / height, 1 - (_LEFT + _RIGHT) / _WIDTH)
        self._axes: Axes = self.figure.add_axes((*box, 1 - (top + bottom) / height))
        self.figure.suptitle(
            title, x=0.012, y=1 - 0.12 / height, ha="left", va="top", size=12, weight="bold",
            color=INK if report.is_clean else ALARM, parse_math=False,
        )  # fmt: skip
        self._draw_frame()
        for rank, ending in enumerate(self._endings):
            self._draw_lane(rank, ending)
        for number, (column, x) in enumerate(zip(self._columns, self._xs, strict=True)):
            if isinstance(column, Fold):
                self._draw_fold(column, x, number)
            else:
                self._draw_meeting(column, x, number)

    def mark(self, step: int) -> None:
        xs = [x for x, c in zip(self._xs, self._columns, strict=True) if isinstance(c, Meeting)]
        span = (xs[step] - 0.025, xs[step] + 0.025) if step < len(xs) else (self._room - 0.02, 1)
        self._axes.axvspan(*span, facecolor="#FFF3A0", edgecolor=INK, zorder=0)

    def _place_columns(self) -> None:
        """Fix the x of each column, from 0 to 1, and the times that belong to them."""
        last = max((e.time for e in self._endings if e.kind != "running"), default=0.0)
        if self._is_clean:
            room = 0.9
        else:  # The right of the picture is for how it ended.
            room = 0.66 if len(self._columns) > 3 else 0.5
            if all(ending.kind in ("running", "absent", "finished") for ending in self._endings):
                last = self._trace.stopped_at
        step = room / (len(self._columns) + 1)
        self._xs = [step * (number + 1) for number in range(len(self._columns))]
        met = [
            (c.time, x)
            for c, x in zip(self._columns, self._xs, strict=True)
            if isinstance(c, Meeting)
        ]
        anchors = [(self._start, 0.0), *met, (last, room)]
        if self._trace.stopped_at > last and not self._is_clean:
            anchors.append((self._trace.stopped_at, 1.0))
        self._times = np.maximum.accumulate([time - self._start for time, _ in anchors])
        self._positions = [x for _, x in anchors]
        self._room = room

    def _x(self, time: float) -> float:
        return float(np.interp(time - self._start, self._times, self._positions))

    def _draw_frame(self) -> None:
        axes, count = self._axes, len(self._endings)
        axes.set(xlim=(0, 1), ylim=(count - 0.5, -0.5), facecolor="white")
        axes.set_yticks(range(count), [f"rank {rank}" for rank in range(count)], size=self._font)
        ticks = ["0", *map(words.seconds, self._times[1:])]
        axes.set_xticks(self._positions, ticks, size=9)
        axes.get_xticklabels()[-1].set_horizontalalignment(
            "right" if self._positions[-1] == 1 else "center"
        )
        axes.tick_params(axis="y", length=0, labelcolor=INK)
        axes.tick_params(axis="x", colors=FAINT)
        axes.spines[["left", "top", "right"]].set_visible(False)
        axes.spines["bottom"].set_color("#BBBBBB")
        keys = {
            "working": Patch(facecolor=FAINT),
            "waiting": Patch(facecolor="#EEEEEE", edgecolor=FAINT),
            "calls that met": Line2D([], [], color=INK, marker="o", markerfacecolor="white"),
        }
        if any(isinstance(column, Meeting) and not column.is_sound for column in self._columns):
            keys["calls that disagree"] = Line2D([], [], color=ALARM, marker="X", linestyle=":")
        if any(ending.kind == "blocked" for ending in self._endings):
            keys["never answered"] = Patch(facecolor=_PALE_ALARM, edgecolor=ALARM, linewidth=2)
        self.figure.legend(
            keys.values(), keys.keys(), loc="lower left", ncols=len(keys), frameon=False,
            fontsize=10, labelcolor=INK,
            bbox_to_anchor=(_LEFT / _WIDTH - 0.015, self._below / self.figure.get_figheight()),
        )  # fmt: skip
        self.figure.text(
            1 - _RIGHT / _WIDTH, (0.17 + self._below) / self.figure.get_figheight(),
            "time, not to scale", ha="right", size=9, color=FAINT,
        )  # fmt: skip

    def _bar(self, rank: int, left: float, right: float, **style: object) -> None:
        corner = (left, rank - _BAR / 2)
        self._axes.add_artist(Rectangle(corner, right - left, _BAR, clip_on=False, **style))  # type: ignore[arg-type]

    def _draw_lane(self, rank: int, ending: RankState) -> None:
        state = self._trace.ranks[rank]
        end = self._x(ending.time)
        if ending.kind not in ("running", "absent"):
            end = min(end, self._room)
        self._bar(rank, self._x(state.started or ending.time), end, color=rank_colour(rank), lw=0)
        text, x, colour, weight = plain(str(ending)), end + 0.01, FAINT, "normal"
        if ending.kind == "blocked":
            self._bar(rank, end, 1, facecolor=_PALE_ALARM, edgecolor=ALARM, lw=2, zorder=3)
            colour, weight = INK, "bold"
        elif ending.kind == "failed":
            self._axes.plot(
                end, rank, marker="X", ms=self._font * 1.6, color=ALARM, mec="white", zorder=6
            )
            x, colour, weight = end + 0.02, ALARM, "bold"
        elif ending.kind != "finished":
            x, colour, weight = (
                (self._room + 0.01, "white", "bold") if state.started else (0.01, FAINT, weight)
            )
            x = x if end == 1 or not state.started else 0.01
        if len(self._columns) > 3:  # Room is short, and the call's own name says enough.
            text = re.sub(r" in (DDP's )?[\w.]+\(\)", "", text)
        # A character is about 0.6 of the font's size wide.
        fits = (1 - x) * (_WIDTH - _LEFT - _RIGHT) * 72 / (0.62 * len(text))
        self._axes.text(
            x, rank, text, va="center_baseline", size=min(self._font, fits), color=colour,
            weight=weight, parse_math=False, zorder=6,
        )  # fmt: skip

    def _draw_meeting(self, meeting: Meeting, x: float, number: int) -> None:
        for rank, index in meeting.calls.items():
            state = self._trace.ranks[rank]
            since, until = (state.began[index] + t[index] for t in (state.waited, state.ended))
            if not math.isnan(since + until):
                span = self._x(since), self._x(until)
                self._bar(rank, *span, facecolor="#EEEEEE", edgecolor=rank_colour(rank), lw=1)
        ranks = list(meeting.calls)
        colour = INK if meeting.is_sound else ALARM
        self._axes.plot(
            [x, x], [-0.6, min(ranks)], color="#BBBBBB", lw=0.8, clip_on=False, zorder=0
        )
        self._axes.plot(
            [x] * len(ranks), ranks, "-o" if meeting.is_sound else ":X", color=colour, zorder=5,
            markerfacecolor="white" if meeting.is_sound else ALARM, ms=self._font * 0.75, lw=1.6,
        )  # fmt: skip
        for target in ranks if meeting.sender is not None and meeting.is_sound else ():
            if meeting.sender is not None and target != meeting.sender:
                head = "v" if target > meeting.sender else "^"
                self._axes.plot(x, target, head, color=INK, ms=self._font * 1.1, zorder=6)
        label = textwrap.fill(
            plain(meeting.label), 16, max_lines=2, placeholder="...", break_long_words=False
        )
        self._label(f"{label}\n{meeting.place}".strip(), x, number, colour)

    def _draw_fold(self, fold: Fold, x: float, number: int) -> None:
        half = min(0.22 * self._xs[0], 0.012)
        self._axes.axvspan(x - half, x + half, color="white", zorder=4)
        for edge in (x - half, x + half):
            self._axes.axvline(edge, color=FAINT, linestyle=(0, (2, 2)), lw=1, zorder=4)
        self._label(f"{fold.count:,} more\ncall{'s' * (fold.count > 1)}", x, number, FAINT)

    def _label(self, text: str, x: float, number: int, colour: str) -> None:
        is_raised = self._is_crowded and number % 2 == 1
        self._axes.annotate(
            text, (x, -0.5), xytext=(0, 42 if is_raised else 5), textcoords="offset points",
            ha="center", va="bottom", size=9 if self._is_crowded else 10, color=colour,
            parse_math=False, annotation_clip=False,
            arrowprops={"arrowstyle": "-", "color": "#BBBBBB", "lw": 0.8} if is_raised else None,
        )  # fmt: skip
