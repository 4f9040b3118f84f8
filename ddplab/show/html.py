"""A run as HTML. Templates escape all that they are given, so users' text stays text."""

import base64
import functools

import jinja2

from ddplab.show import palette
from ddplab.show.report import Report, plain


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ddplab.show"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["palette"] = palette
    return templates


def fragment(report: Report) -> str:
    return _templates().get_template("run.html").render(report=report)


def page(report: Report, png: bytes) -> str:
    """One file that needs nothing else."""
    picture = base64.b64encode(png).decode()
    return _templates().get_template("page.html").render(report=report, picture=picture)


def live(status: str, outputs: dict[int, str]) -> str:
    return _templates().get_template("live.html").render(status=status, outputs=outputs)


def verdict(message: str, passed: bool, was_run: bool) -> str:
    template = _templates().get_template("verdict.html")
    return template.render(message=plain(message), passed=passed, was_run=was_run)
