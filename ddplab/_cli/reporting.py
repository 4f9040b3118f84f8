"""What the commands share: options, report files, and the report itself."""

import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click
import msgspec

from ddplab._api.flags import FLAGS
from ddplab._diagnose.rules import KINDS
from ddplab._display.report import html, text
from ddplab._trace import writing
from ddplab._trace.errors import InputError
from ddplab._trace.report import Report

_JSON_FORMAT = 1
_INCONCLUSIVE, _INTERRUPTED = 3, 130
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
PROGRAM = "(SCRIPT | -m MODULE) [ARGS]..."


def launch_option(name: str, **settings: Any) -> Callable[..., Any]:
    """One of the launch options, as a click option."""
    flag = FLAGS[name]
    if flag.metavar is None:
        return click.option(name, flag.key, is_flag=True, help=flag.help)
    settings |= {"type": flag.type, "multiple": flag.repeats, "metavar": flag.metavar}
    return click.option(name, flag.key, help=flag.help, **settings)


def file_options(command: Callable[..., Any]) -> Callable[..., Any]:
    as_json = click.option("--json", "json_file", type=_FILE, help="Write the findings here.")
    as_html = click.option("--html", "html_file", type=_FILE, help="Write the report as one page.")
    return as_json(as_html(command))


def report_and_exit(
    make: Callable[[], Report], json_file: Path | None, html_file: Path | None
) -> NoReturn:
    # The files are checked now, so that a mistake does not show only after an hour's run.
    _check_file(json_file, "JSON report")
    _check_file(html_file, "HTML report")
    if json_file and html_file and os.path.realpath(json_file) == os.path.realpath(html_file):
        raise InputError("--json and --html need different files.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    report = make()
    try:
        _write_files(report, json_file, html_file)
    finally:
        _print(report)
    if report.trace.cutoff == "interrupt":
        sys.exit(_INTERRUPTED)
    if report.is_inconclusive:
        sys.exit(_INCONCLUSIVE)
    sys.exit(0 if report.is_clean else 1)


def _check_file(file: Path | None, kind: writing.FileKind) -> None:
    if file is None:
        return
    writing.check_replaceable(file, kind)
    is_a_stream = file.exists() and not file.is_file()
    if not is_a_stream and not os.access(os.path.dirname(os.path.realpath(file)), os.W_OK):
        raise InputError(f"Cannot write {file}: its folder is missing or read-only.")


def _print(report: Report) -> None:
    if report.has_timeline and report.needs_timeline:
        click.echo(f"\n{text.timeline(report)}\n")
    headline, _, rest = text.report(report).partition("\n")
    click.secho(headline, bold=True, fg="green" if report.is_clean else "red")
    if rest:
        click.echo(rest)
    if (
        report.findings
        and (kind := KINDS.get(report.findings[0].kind))
        and kind.name != "known-error"
    ):
        click.echo(f"Lesson {kind.lesson} of `ddplab lab` teaches this.")


def _write_files(report: Report, json_file: Path | None, html_file: Path | None) -> None:
    if json_file:
        summary = {
            "format": _JSON_FORMAT,
            "status": report.status,
            "world_size": len(report.outputs),
            "findings": report.findings,
            "checked": report.checked,
            "notes": report.notes,
        }
        if comparison := report.comparison:
            summary |= {"comparison": comparison.verdict, "reason": comparison.reason}
        elif report.is_inconclusive:
            summary["reason"] = report.doubt
        data = msgspec.json.format(msgspec.json.encode(summary)) + b"\n"
        writing.write(json_file, data, "JSON report")
    if html_file:
        writing.write(html_file, html.page(report).encode(), "HTML report")
