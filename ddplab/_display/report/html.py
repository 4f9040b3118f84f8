"""Formats reports as HTML, with the Jinja templates in templates/.

The exercises' verdicts, the broken twins and the playground get their HTML here too. The templates
escape every value, so a user's output or source code is never taken for HTML.
"""

import base64
import functools
import reprlib
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from ddplab._display import palette
from ddplab._display.report import contents, text
from ddplab._display.report.contents import Piece, plain
from ddplab._trace import words
from ddplab._trace.report import Report

_MOST_RANKS_DRAWN = 64
_ENDINGS = {"hung": "hung", "timeout": "timed out", "failed": "failed", "unknown": "unfinished"}
_SHORT = reprlib.Repr()
_SHORT.maxother = _SHORT.maxstring = 300
_SHORT.maxlist = _SHORT.maxdict = _SHORT.maxtuple = 20


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ddplab._display.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(palette=palette, contents=contents, words=words)
    return templates


def fragment(report: Report, only: list[Piece] | None = None) -> str:
    """The report as HTML that can be put into a notebook or a page.

    If `only` is given, just those pieces of output are included, and without their rich displays.
    The caller then shows the rest.
    """
    shown = contents.pieces(report) if only is None else only
    template = _templates().get_template("run.html")
    return template.render(report=report, pieces=shown, pictures=only is None)


def pieces(given: list[Piece]) -> str:
    return _templates().get_template("pieces.html").render(pieces=given, pictures=False)


def page(report: Report) -> str:
    """The report as a complete HTML page, with its picture embedded."""
    lanes = text.timeline(report) if report.has_timeline else ""
    template = _templates().get_template("page.html")
    shown = {"pieces": contents.pieces(report), "pictures": True}
    return template.render(report=report, picture=picture(report), lanes=lanes, **shown)


def picture(report: Report, wants_timeline: bool = False) -> str:
    """The picture that suits the report, as a PNG in base64, or "" if there is none.

    That is a chart for a comparison, a circle for ranks that wait in a cycle, and otherwise the
    timeline. The imports are inside this function because matplotlib is slow to import.
    """
    if report.comparison and report.is_about_a_comparison and not wants_timeline:
        from ddplab._display.figures import charts

        drawn = (
            charts.comparison_chart(report, report.comparison) if report.comparison.points else None
        )
        return base64.b64encode(drawn.png()).decode() if drawn else ""
    if not (report.has_timeline or wants_timeline) or len(report.outputs) > _MOST_RANKS_DRAWN:
        return ""
    from ddplab._display.timeline import drawing, wait_cycle

    finding = None if wants_timeline else wait_cycle.finding_with_cycle(report)
    figure = wait_cycle.draw(report, finding) if finding else drawing.draw(report)
    return base64.b64encode(figure.png()).decode()


def live(status: str, tails: dict[int, str]) -> str:
    """A run that is still going: the status line, and each rank's latest output."""
    shown = [Piece([rank], f"rank {rank}", tail) for rank, tail in tails.items()]
    return (
        _templates().get_template("live.html").render(status=status, pieces=shown, pictures=False)
    )


def verdict(message: str, passed: bool, was_run: bool, more_hints: Sequence[str]) -> str:
    """The result of checking an exercise. Each further hint is folded away."""
    template = _templates().get_template("verdict.html")
    return template.render(message=plain(message), passed=passed, was_run=was_run, hints=more_hints)


def twin(name: str, facts: dict[str, str], diff: Sequence[str]) -> str:
    """A mistake from `ddplab.broken`, with the diff to its fix."""
    return _templates().get_template("twin.html").render(name=name, facts=facts, diff=diff)


class Outcome(NamedTuple):
    """How one run of the playground ended. As a string, it fills one cell of the table."""

    report: Report
    result: object  # what rank 0 returned

    def __str__(self) -> str:
        if self.report.status != "ok":
            return _ENDINGS[self.report.status]
        if isinstance(self.result, float):
            return f"{self.result:.6g}"
        if self.result is not None:
            return plain(_SHORT.repr(self.result))
        printed = plain(self.report.outputs[0]).strip().splitlines()
        return f"prints {printed[-1][:300]}" if printed else "returns nothing"


class Trial(NamedTuple):
    """One column of the playground's table: a program, run on several ranks and on one process."""

    name: str
    on_ranks: Outcome
    alone: Outcome
    verdict: str
    is_good: bool | None  # None if nothing was compared


def comparison(trials: Sequence[Trial], remark: str) -> str:
    """The playground's table, with a column for each trial.

    `remark` says what is wrong with the first trial, which is the learner's code.
    """
    return _templates().get_template("comparison.html").render(trials=trials, remark=remark)
