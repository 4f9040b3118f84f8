"""A run as HTML. Templates escape all that they are given, so users' text stays text.

Programs side by side, each on several ranks and on one process.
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

_ENDINGS = {"hung": "hung", "timeout": "timed out", "failed": "failed", "unknown": "unfinished"}
_SHORT = reprlib.Repr()
_SHORT.maxother = _SHORT.maxstring = 300
_SHORT.maxlist = _SHORT.maxdict = _SHORT.maxtuple = 20


class Outcome(NamedTuple):
    report: Report
    result: object  # rank 0's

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
    name: str
    on_ranks: Outcome
    alone: Outcome
    verdict: str
    is_good: bool | None  # None if nothing was compared


_MOST_LANES = 64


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
    """With `only`, the caller shows the other pieces and the rich displays itself."""
    shown = contents.pieces(report) if only is None else only
    template = _templates().get_template("run.html")
    return template.render(report=report, pieces=shown, pictures=only is None)


def pieces(given: list[Piece]) -> str:
    return _templates().get_template("pieces.html").render(pieces=given, pictures=False)


def page(report: Report) -> str:
    """One file that needs nothing else."""
    lanes = text.timeline(report) if report.has_timeline else ""
    template = _templates().get_template("page.html")
    shown = {"pieces": contents.pieces(report), "pictures": True}
    return template.render(report=report, picture=picture(report), lanes=lanes, **shown)


def picture(report: Report, wants_timeline: bool = False) -> str:
    """A timeline, a cycle or a comparison, as a PNG in base64. Empty if there is none to draw."""
    if report.comparison and report.is_about_a_comparison and not wants_timeline:
        from ddplab._display.figures import charts

        drawn = (
            charts.comparison_chart(report, report.comparison) if report.comparison.points else None
        )
        return base64.b64encode(drawn.png()).decode() if drawn else ""
    if not (report.has_timeline or wants_timeline) or len(report.outputs) > _MOST_LANES:
        return ""
    from ddplab._display.timeline import drawing, wait_cycle

    finding = None if wants_timeline else wait_cycle.find(report)
    figure = wait_cycle.draw(report, finding) if finding else drawing.draw(report)
    return base64.b64encode(figure.png()).decode()


def live(status: str, tails: dict[int, str]) -> str:
    shown = [Piece([rank], f"rank {rank}", tail) for rank, tail in tails.items()]
    return (
        _templates().get_template("live.html").render(status=status, pieces=shown, pictures=False)
    )


def verdict(message: str, passed: bool, was_run: bool, more_hints: Sequence[str]) -> str:
    template = _templates().get_template("verdict.html")
    return template.render(message=plain(message), passed=passed, was_run=was_run, hints=more_hints)


def twin(name: str, facts: dict[str, str], diff: Sequence[str]) -> str:
    return _templates().get_template("twin.html").render(name=name, facts=facts, diff=diff)


def comparison(trials: Sequence[Trial], remark: str) -> str:
    """`remark` says what is wrong with the first trial."""
    return _templates().get_template("comparison.html").render(trials=trials, remark=remark)
