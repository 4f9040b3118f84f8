"""What a report says, apart from how it looks. The text and the HTML are both made from this.

Tracebacks as a notebook shows them: the user's frames, and the same on every machine.

What the ranks printed and displayed, as pieces in the order in which a report shows them.
"""

import itertools
import os
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ddplab._diagnose.rank_state import is_fallout, timed_out
from ddplab._trace import words
from ddplab._trace.events import Frame
from ddplab._trace.findings import Finding
from ddplab._trace.report import Report, Shown
from ddplab._trace.user_files import library_of
from ddplab._trace.words import is_cell

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n(    .*\n)?(?:    .*\n)*', re.MULTILINE)
_FRAMES = re.compile(f"(?:{_FRAME.pattern})+", re.MULTILINE)
_CPP_PLACE = re.compile(r"\[[^\]]+\.(cc|cpp|h):\d+\] ")
TRACEBACK_START = "Traceback (most recent call last):\n"


def without_cpp_places(text: str) -> str:
    return _CPP_PLACE.sub("", text)


def condensed_traceback(output: str) -> str:
    return without_cpp_places(_FRAMES.sub(_condense, output))


def _condense(frames: re.Match[str]) -> str:
    lines = []
    for library, run in itertools.groupby(_FRAME.findall(frames[0]), lambda f: _library(f[0])):
        if library:
            lines.append(f"  ... inside {library} ...\n")
            continue
        for file, line, function, source in run:
            name = "Cell" if is_cell(file) else f'File "{os.path.basename(file)}"'
            lines.append(f"  {name}, line {line}, in {function}\n{source}")
    return "".join(lines)


def _library(file: str) -> str:
    library = library_of(file)
    return "" if library == "ddplab" else library  # Learners read ddplab's patterns: keep them.


_LEADS = {"ok": "Finished, but", "failed": "Failed:", "hung": "Hung:", "timeout": "Timed out:"}
_MOST_ROWS = 12
_MARKS = {"ran": "●", "here": "▶", "later": "▷", "awaited": "◆", "": ""}
_LEGEND = {
    "●": "ran it, from the parting on",
    "▶": "is there now",
    "▷": "is there now, in a later pass",
    "◆": "waits for the call that it started there",
}
_ANSI = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Row(NamedTuple):
    ranks: list[int]  # none in the row of a calling line
    who: str
    what: str
    detail: str
    place: str
    source: str


class Line(NamedTuple):
    """A line of an excerpt. One without a number stands for lines that are left out."""

    number: str
    source: str
    marks: list[str]
    is_parting: bool = False


class Section(NamedTuple):
    headline: str
    rows: list[Row]
    why: str = ""
    fix: str = ""
    excerpt: Sequence[Line] = ()
    sides: Sequence[list[int]] = ()


def sections(report: Report) -> list[Section]:
    lead = _LEADS.get(report.status, "Unfinished:")
    if report.trace.cutoff == "interrupt" and report.status != "ok":
        lead = "Interrupted:"
    if report.is_about_a_comparison:
        lead = "Differs:"
    if report.is_clean:
        checked = report.checked or f"{words.plural(len(report.outputs), 'rank')} finished"
        return [Section(plain(f"OK: {checked}."), [])]
    if report.is_inconclusive:
        reason = report.comparison.reason if report.comparison else report.doubt
        return [Section(plain(textwrap.fill(f"Inconclusive: {reason}", 100)), [])]
    if not report.findings:
        return [Section(f"{lead} no finding is left to show.", [])]
    return [
        Section(
            plain(f"{'Also:' if number else lead} {finding.message}"),
            _rows(finding),
            plain(finding.why),
            plain(finding.fix),
            _excerpt(finding),
            finding.excerpt.sides if finding.excerpt else (),
        )
        for number, finding in enumerate(report.findings)
    ]


def legend(section: Section) -> str:
    used = {mark for line in section.excerpt for mark in line.marks}
    return "   ".join(f"{mark} {meaning}" for mark, meaning in _LEGEND.items() if mark in used)


def remarks(report: Report) -> list[str]:
    """The lines under the findings. A clean run has what was checked in its headline."""
    lines = [f"Note: {note}" for note in report.notes]
    if report.checked and not report.is_clean:
        lines.append(f"Checked: {report.checked}.")
    return list(map(plain, lines))


def backend_error(report: Report) -> str:
    """A timeout or refusal that came out of a call, unless a finding has quoted it."""
    if any(finding.kind == "rank-failed" for finding in report.findings):
        return ""
    for rank, state in enumerate(report.trace.ranks):
        if state.error and state.broken and (timed_out(state) or not is_fallout(state)):
            said = without_cpp_places(str(state.error).splitlines()[0])
            return plain(f"The backend's own error, on rank {rank}: {said}")
    return ""


def plain(text: str) -> str:
    """Users' text without control codes. A progress bar is reduced to its last state."""
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in _ANSI.sub("", text).split("\n"))
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", "\n".join(lines))


def short_names(text: str) -> str:
    """For a picture, where "all_gather_into_tensor" has no room and "all_gather" will do."""
    return re.sub(r"\b(all_gather|reduce_scatter)_(into_tensor|tensor|coalesced)\b", r"\1", text)


def _rows(finding: Finding) -> list[Row]:
    sites = finding.sites[:_MOST_ROWS]
    # Callers that all sites share do not tell the sites apart, so they are left out.
    stacks = [site.stack for site in sites if site.stack]
    shared = set.intersection(*(set(stack[1:]) for stack in stacks)) if len(stacks) > 1 else set()
    shown = [_shown_frames(site.stack, shared) for site in sites]
    functions = {(frame.file, frame.function) for frames in shown for frame in frames}
    with_file = len(functions) > 1 or any(file.endswith(".py") for file, _ in functions)
    if finding.parted:  # The line numbers must not be taken for those of the excerpt above.
        with_file = with_file or any(file != finding.parted.file for file, _ in functions)
    rows = []
    for site, frames in zip(sites, shown, strict=True):
        places = [(plain(words.place(f, with_file=with_file)), plain(f.source)) for f in frames]
        first, *callers = places or [("", "")]
        who = words.ranks(site.ranks, short=True) if site.ranks else ""  # A log may name none.
        rows.append(Row(site.ranks, who, plain(site.what), site.detail, *first))
        rows += [Row([], "", "called from", "", *caller) for caller in callers]
    if hidden := len(finding.sites) - len(sites):
        rows.append(Row([], "", f"and {words.plural(hidden, 'more place')}", "", "", ""))
    return rows


def _shown_frames(stack: list[Frame], shared: set[Frame]) -> list[Frame]:
    """All callers that tell the ranks apart, since the ranks may have parted in any of them."""
    # A comprehension or a lambda has a frame of its own, on its caller's line.
    outer = [b for a, b in itertools.pairwise(stack) if (a.file, a.line) != (b.file, b.line)]
    return stack[:1] + list(dict.fromkeys(frame for frame in outer if frame not in shared))


def _excerpt(finding: Finding) -> list[Line]:
    lines: list[Line] = []
    for quoted in finding.excerpt.lines if finding.excerpt else ():
        marks = [_MARKS[mark] for mark in quoted.marks]
        if lines and quoted.line > int(lines[-1].number) + 1:
            lines.append(Line("", "⋮", [""] * len(marks)))
        is_parting = finding.parted is not None and quoted.line == finding.parted.line
        lines.append(Line(str(quoted.line), plain(quoted.source), marks, is_parting))
    return lines


_MOST_LINES, _FIRST_LINES, _LAST_LINES = 50, 10, 25  # A traceback is at the end.


class Piece(NamedTuple):
    """Some text, or else one rich display."""

    ranks: list[int]
    label: str
    text: str
    rich: dict[str, Any] | None = None  # by MIME type

    def folded(self) -> tuple[list[str], list[str], list[str]]:
        """The lines before a fold, in it, and after it."""
        lines = self.text.split("\n")
        if len(lines) <= _MOST_LINES:
            return lines, [], []
        return lines[:_FIRST_LINES], lines[_FIRST_LINES:-_LAST_LINES], lines[-_LAST_LINES:]


def pieces(report: Report) -> list[Piece]:
    found = []
    for rank in range(len(report.outputs)):
        displays, texts = _split(report, rank)
        for text, display in itertools.zip_longest(texts, displays):
            if text := plain(text).rstrip("\n"):
                found.append(Piece([rank], f"rank {rank}", text))
            if display:
                found.append(_piece(display, f"rank {rank}"))
    for value in (one for one in report.shown if one.at is None):
        is_everyones = len(value.ranks) == len(report.outputs) > 1
        who = "all ranks" if is_everyones else words.ranks(value.ranks, short=True)
        found.append(_piece(value, f"value on {who}"))
    return found


def condensed(report: Report) -> Report:
    """With short tracebacks, and none from ranks that only lost their peers."""
    outputs, shown = [], [one for one in report.shown if one.at is None]
    for rank, state in enumerate(report.trace.ranks):
        displays, texts = _split(report, rank)
        if is_fallout(state) and TRACEBACK_START in texts[-1]:
            texts[-1] = texts[-1].rpartition(TRACEBACK_START)[0]
        texts = list(map(condensed_traceback, texts))
        places = itertools.accumulate(map(len, texts))
        shown += [Shown([rank], at, one.data) for one, at in zip(displays, places, strict=False)]
        outputs.append("".join(texts))
    return replace(report, outputs=outputs, shown=shown)


def _split(report: Report, rank: int) -> tuple[list[Shown], list[str]]:
    """A rank's displays, and its text before, between and after them."""
    displays = [one for one in report.shown if one.at is not None and one.ranks == [rank]]
    cuts = itertools.pairwise([0, *(one.at for one in displays), None])
    return displays, [report.outputs[rank][start:end] for start, end in cuts]


def _piece(shown: Shown, label: str) -> Piece:
    is_rich = shown.data.keys() != {"text/plain"}
    text = plain(str(shown.data.get("text/plain", "<a display>")))
    return Piece(shown.ranks, label, text, shown.data if is_rich else None)
