"""A run as HTML. Templates escape all that they are given, so users' text stays text."""

import base64
import functools
from collections.abc import Sequence

import jinja2

from ddplab._trace import words
from ddplab._trace.report import Report
from ddplab.show import contents, palette, text
from ddplab.show.contents import plain

_MOST_LANES = 64


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ddplab.show"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(palette=palette, contents=contents, words=words)
    return templates


def fragment(report: Report) -> str:
    return _templates().get_template("run.html").render(report=report)


def page(report: Report) -> str:
    """One file that needs nothing else."""
    lanes = text.timeline(report) if report.has_timeline else ""
    template = _templates().get_template("page.html")
    return template.render(report=report, picture=picture(report), lanes=lanes)


def picture(report: Report) -> str:
    """The timeline as a PNG in base64. Empty if there is none, or too many lanes to read."""
    if not report.has_timeline or len(report.outputs) > _MOST_LANES:
        return ""
    from ddplab.show import timeline

    return base64.b64encode(timeline.draw(report).png()).decode()


def live(status: str, outputs: dict[int, str]) -> str:
    return _templates().get_template("live.html").render(status=status, outputs=outputs)


def verdict(message: str, passed: bool, was_run: bool, more_hints: Sequence[str]) -> str:
    template = _templates().get_template("verdict.html")
    return template.render(message=plain(message), passed=passed, was_run=was_run, hints=more_hints)


def twin(name: str, facts: dict[str, str], diff: Sequence[str]) -> str:
    return _templates().get_template("twin.html").render(name=name, facts=facts, diff=diff)
