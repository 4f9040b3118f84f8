"""`ddplab run` and `ddplab compare`: an unmodified torchrun script."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ddplab._api import comparing, flags
from ddplab._api.launching import run_script
from ddplab._api.run import Run, report_of
from ddplab._cli.reporting import (
    PROGRAM,
    file_options,
    ignore_option,
    library_option,
    report_and_exit,
)
from ddplab._compare.facts import Part
from ddplab._launcher.job import Options
from ddplab._trace.report import Report

_SETTINGS = {"allow_interspersed_args": False}
_OPTIONS: list[Callable[..., Any]] = [
    click.option("-n", "world_size", type=int, required=True, help="The number of ranks, 1 to 64."),
    click.option("--timeout", default=600.0, metavar="S", help="For one wait in one call. [600]"),
    click.option("--deadline", type=float, metavar="S", help="For the whole run."),
    click.option("--let-hang", is_flag=True, help="Wait for the backend's own timeout and error."),
    click.option("--cpu", "rehearse", is_flag=True, help="Rehearse a GPU script on pretend GPUs."),
    click.option("--delay", "delays", multiple=True, **flags.DELAY),
    click.option("--kill", "kills", multiple=True, **flags.KILL),
    click.option("--link", **flags.LINK),
    ignore_option,
    library_option,
    file_options,
    click.option("-m", "is_module", is_flag=True, help="Run a module, as python -m does."),
    click.argument("argv", nargs=-1, required=True, metavar=PROGRAM),
]


def _script_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.command(context_settings=_SETTINGS)
@_script_options
def run(**given: Any) -> None:
    """Run a torchrun script on N local ranks, and explain how it ends."""
    _report(lambda launch, options: launch(options, None), **given)


@click.command(context_settings=_SETTINGS)
@click.option("--freeze-batchnorm", is_flag=True, help="Use its running statistics in both runs.")
@click.option("--disk", default=comparing.DISK, metavar="MB", help="For the steps' tensors. [2000]")
@_script_options
def compare(freeze_batchnorm: bool, disk: float, **given: Any) -> None:
    """Run a script on N ranks and on one, and say where they first differ.

    The exit status is 0 if they agree, 1 if they differ, and 3 if they could not be compared.
    """
    _report(
        functools.partial(comparing.compared, freeze_batchnorm=freeze_batchnorm, disk=disk), **given
    )


def _report(
    work: Callable[[Callable[[Options, Part | None], Run], Options], Run],
    delays: tuple[str, ...],
    kills: tuple[str, ...],
    link: str | None,
    json_file: Path | None,
    html_file: Path | None,
    is_module: bool,
    argv: tuple[str, ...],
    **options: Any,
) -> None:
    def launch(its: Options, part: Part | None) -> Run:
        return run_script(argv, is_module, its, part)

    def make() -> Report:
        options.update(faults=flags.faults(delays, kills), link=flags.link(link))
        if options["rehearse"]:
            click.echo("Rehearsing on the CPU: the GPUs are pretended, and NCCL is gloo.", err=True)
        return report_of(work(launch, Options(**options, fresh=True)))

    report_and_exit(make, json_file, html_file)
