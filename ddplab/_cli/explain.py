"""`ddplab record` and `ddplab explain`, for jobs that torchrun or another launcher starts.

`record` sets some environment variables, and then replaces itself with `python SCRIPT`. One of them
puts our sitecustomize.py (in ddplab/_record/startup) on PYTHONPATH. Python runs that file at
start-up, so recording also begins in any ranks that the script starts.

`explain` diagnoses the job afterwards, from that recording or from whatever else the job left.
"""

import io
import os
import sys
from pathlib import Path

import click

from ddplab._api.explain import as_text, explain_logs
from ddplab._api.explain import explain as explain_files
from ddplab._api.run import report_of
from ddplab._cli.reporting import PROGRAM, file_options, launch_option, report_and_exit
from ddplab._diagnose.rules import kinds_to_ignore
from ddplab._launcher import system
from ddplab._launcher.client import prepare
from ddplab._record import startup
from ddplab._trace.errors import InputError
from ddplab._trace.report import Report
from ddplab._trace.user_files import library_paths


@click.command(context_settings={"allow_interspersed_args": False})
@launch_option("--library")
@click.argument("folder", type=click.Path(file_okay=False, writable=True, path_type=Path))
@click.argument("argv", nargs=-1, required=True, metavar=PROGRAM)
def record(libraries: tuple[str, ...], folder: Path, argv: tuple[str, ...]) -> None:
    """Run a script as python would, and record each rank's calls in FOLDER.

    \b
    Under a launcher:    torchrun --nproc-per-node 8 -m ddplab record FOLDER train.py
    If it starts ranks:  ddplab record FOLDER train.py
    """
    is_module = argv[0] == "-m"
    if argv == ("-m",):
        raise InputError("-m needs the name of a module.")
    program = prepare.find_program(argv[1] if is_module else argv[0], is_module)[1]
    libraries = library_paths(libraries)
    folder.mkdir(parents=True, exist_ok=True)
    path = filter(None, [os.path.dirname(startup.__file__), os.environ.get("PYTHONPATH")])
    os.environ.update(
        DDPLAB_RECORD=str(folder.resolve()),
        DDPLAB_RECORD_IS_FIRST="1",
        DDPLAB_PROGRAM=program,
        DDPLAB_LIBRARIES=os.pathsep.join(libraries),
        PYTHONPATH=os.pathsep.join(path),
    )
    system.become([sys.executable, "-u", *argv])


@click.command()
@launch_option("--ignore")
@file_options
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
def explain(
    ignore: tuple[str, ...], json_file: Path | None, html_file: Path | None, paths: tuple[str, ...]
) -> None:
    """Diagnose a recording, a saved run, Flight Recorder dumps, or logs (- for standard input)."""

    def make() -> Report:
        if paths != ("-",):
            return report_of(explain_files(paths, ignore=ignore))
        text = as_text(io.BufferedReader(sys.stdin.buffer))  # type: ignore[arg-type]
        return report_of(explain_logs([text], "The input", kinds_to_ignore(ignore)))

    report_and_exit(make, json_file, html_file)
