"""`ddplab run` and `ddplab compare`, which both take an unmodified torchrun script."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ddplab._api.compare import DISK, compared
from ddplab._api.flags import FLAGS, to_options
from ddplab._api.launch import run_script
from ddplab._api.run import Run, report_of
from ddplab._cli.reporting import PROGRAM, file_options, launch_option, report_and_exit
from ddplab._launcher.job import Options
from ddplab._trace.report import Report

_SETTINGS = {"allow_interspersed_args": False}
_OPTIONS: list[Callable[..., Any]] = [
    click.option("-n", "world_size", type=int, required=True, help="The number of ranks, 1 to 64."),
    launch_option("--timeout", default=600.0, show_default=True),
    click.option("--cpu", "rehearse", is_flag=True, help=FLAGS["--rehearse"].help),
    *map(launch_option, ["--deadline", "--let-hang", "--delay", "--kill", "--link"]),
    *map(launch_option, ["--ignore", "--library"]),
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
    _report(lambda launch, options: launch(options), **given)


@click.command(context_settings=_SETTINGS)
@click.option("--freeze-batchnorm", is_flag=True, help="Use its running statistics in both runs.")
@click.option("--disk", default=DISK, metavar="MB", help="For the steps' tensors. [2000]")
@_script_options
def compare(freeze_batchnorm: bool, disk: float, **given: Any) -> None:
    """Run a script on N ranks and on one, and say where they first differ.

    The exit status is 0 if they agree, 1 if they differ, and 3 if they could not be compared.
    """
    _report(functools.partial(compared, freeze_batchnorm=freeze_batchnorm, disk=disk), **given)


def _report(
    work: Callable[[Callable[..., Run], Options], Run],
    json_file: Path | None,
    html_file: Path | None,
    is_module: bool,
    argv: tuple[str, ...],
    **flags: Any,
) -> None:
    def make() -> Report:
        options = to_options(**flags, fresh=True)
        if options.rehearse:
            click.echo("Rehearsing on the CPU: the GPUs are pretended, and NCCL is gloo.", err=True)
        return report_of(work(functools.partial(run_script, argv, is_module), options))

    report_and_exit(make, json_file, html_file)
