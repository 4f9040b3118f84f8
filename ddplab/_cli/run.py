"""`ddplab run`: an unmodified torchrun script."""

import io
import os
import sys
from pathlib import Path

import click
import msgspec

from ddplab._api.launching import run_script
from ddplab._launcher.job import Options
from ddplab._trace.findings import KINDS
from ddplab.show import html, text
from ddplab.show.report import Report

_JSON_FORMAT = 1
_INTERRUPTED = 130
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


class BadInput(click.ClickException):
    exit_code = 2


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-n", "world_size", type=int, required=True, help="The number of ranks, 1 to 64.")
@click.option("--timeout", default=600.0, metavar="S", help="For one wait in one call. [600]")
@click.option("--deadline", type=float, metavar="S", help="For the whole run.")
@click.option("--let-hang", is_flag=True, help="Wait for the backend's own timeout and error.")
@click.option("--ignore", multiple=True, metavar="KIND", help=f"Hide one of {', '.join(KINDS)}.")
@click.option("--json", "json_file", type=_FILE, help="Write the status and findings here.")
@click.option("--html", "html_file", type=_FILE, help="Write the report as one page.")
@click.option("-m", "is_module", is_flag=True, help="Run a module, as python -m does.")
@click.argument("argv", nargs=-1, required=True, metavar="(SCRIPT | -m MODULE) [ARGS]...")
def run(
    world_size: int,
    timeout: float,
    deadline: float | None,
    let_hang: bool,
    ignore: tuple[str, ...],
    json_file: Path | None,
    html_file: Path | None,
    is_module: bool,
    argv: tuple[str, ...],
) -> None:
    """Run a torchrun script on N local ranks, and explain how it ends."""
    for file in filter(None, [json_file, html_file]):  # now, not after an hour's run
        if not file.exists() and not os.access(file.parent, os.W_OK | os.X_OK):
            raise BadInput(f"Cannot write {file}: its folder is missing or read-only.")
        if file.resolve() == Path(argv[0]).resolve():
            raise BadInput(f"The report would overwrite the script {file}.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        options = Options(world_size, timeout, deadline, let_hang, fresh=True, ignore=ignore)
        report = run_script(argv, is_module, options)._report
        try:
            _write_files(report, json_file, html_file)
        finally:
            _print(report)
    except BrokenPipeError:
        raise  # click's to handle
    except (ValueError, OSError, RuntimeError) as error:
        raise BadInput(str(error)) from None
    sys.exit(_INTERRUPTED if report.trace.cutoff == "interrupt" else int(not report.is_clean))


def _print(report: Report) -> None:
    if report.has_timeline:
        click.echo(f"\n{text.timeline(report)}\n")
    headline, _, rest = text.report(report).partition("\n")
    click.secho(headline, bold=True, fg="green" if report.is_clean else "red")
    if rest:
        click.echo(rest)


def _write_files(report: Report, json_file: Path | None, html_file: Path | None) -> None:
    if json_file:
        summary = {
            "format": _JSON_FORMAT,
            "status": report.status,
            "world_size": len(report.outputs),
            "findings": report.findings,
        }
        json_file.write_bytes(msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
    if html_file:
        from ddplab.show import timeline

        page = html.page(report, timeline.draw(report)._repr_png_())
        html_file.write_text(page, encoding="utf-8")
