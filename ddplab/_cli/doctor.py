"""`ddplab doctor`: checks that this machine can run ddplab, and looks for leftover ranks.

Each check is a function in CHECKS, and its name is printed as its label. A check that passes
returns a line to print. If a check fails, its docstring is printed as advice on how to fix the
problem. So those docstrings are written for users, and do not describe the functions.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import click
import psutil
from packaging.requirements import Requirement

from ddplab._api.launch import launch
from ddplab._api.run import report_of
from ddplab._cli.lab import NEEDS_THE_EXTRA
from ddplab._display.report.contents import plain
from ddplab._launcher import system
from ddplab._launcher.system import rank_processes

_GIGABYTES = 2.5  # enough for a notebook's kernel and four ranks that each import torch
_A_CELL = """
from IPython import InteractiveShell
from traitlets.config import Config

shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
shell.run_cell("%load_ext ddplab").raise_error()
shell.run_cell("%%ranks 2 --check --deadline 120\\nrank").raise_error()
"""


class _Problem(Exception):
    """Raised by a check that fails. The message says what is wrong."""


class _Remark(Exception):
    """Raised if an optional package is missing. It prints a note, and is not a failure."""


def versions() -> str:
    """Install or upgrade these packages with pip."""
    if unmet := _unmet_requirements(extra=""):
        raise _Problem(", ".join(unmet))
    return (
        f"Python {sys.version.split()[0]}, torch {_version('torch')}, ddplab {_version('ddplab')}"
    )


def course() -> str:
    if unmet := _unmet_requirements(extra="course"):
        raise _Remark(
            f"{', '.join(unmet)}\nYou can debug your own jobs without these packages.\n"
            f"For the course, {NEEDS_THE_EXTRA}"
        )
    return "its packages are installed"


def _unmet_requirements(extra: str) -> list[str]:
    """The missing or wrong versions among the requirements of an extra, such as "course".

    With `extra=""`, the requirements of ddplab itself are checked.
    """
    unmet = []
    for needed in map(Requirement, metadata.requires("ddplab") or ()):
        if needed.marker.evaluate({"extra": extra}) if needed.marker else not extra:
            found = _version(needed.name)
            if not found:
                unmet.append(f"{needed.name} is missing")
            elif not needed.specifier.contains(found, prereleases=True):
                unmet.append(f"{needed.name} is {found} (needs {needed.specifier})")
    return unmet


def loopback() -> str:
    """Ranks talk over 127.0.0.1. Let Python do that in your firewall, or pause your VPN."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname(), timeout=5).close()
    return f"127.0.0.1 answers, on {system.loopback_interface() or 'an interface without a name'}"


def launching() -> str:
    """Check that `python -c "import torch.distributed"` works, and that TMPDIR is writable."""
    start = time.monotonic()
    run = launch(_count_ranks, 2, deadline=120)
    if run.results != [2, 2] or not all(state.ids for state in report_of(run).trace.ranks):
        raise _Problem(f"the call was not recorded. {run.outputs[0].strip()}")
    return f"two ranks communicated, after {time.monotonic() - start:.1f} s"


def _count_ranks(rank: int) -> float:
    import torch

    torch.distributed.all_reduce(total := torch.ones(1))
    return total.item()


def kernel() -> str:
    """Start Jupyter with `ddplab lab`, or run: python -m ipykernel install --sys-prefix"""
    if not _version("ipykernel"):
        raise _Remark("not checked, because ipykernel is not installed")
    from jupyter_client.kernelspec import KernelSpecManager

    program = KernelSpecManager().get_kernel_spec("python3").argv[0]
    # Jupyter replaces a bare "python" with its own interpreter.
    found = sys.executable if program.startswith("python") else shutil.which(program) or program
    if Path(found).parent != Path(sys.executable).parent:
        raise _Problem(f"notebooks would run in {found}, not in {sys.executable}")
    return "notebooks run in this environment"


def magic() -> str:
    """Upgrade IPython with pip. If the error stays, it is a bug in ddplab."""
    if not _version("ipython"):
        raise _Remark("not checked, because IPython is not installed")
    # Use a subprocess, because starting an IPython shell changes global state such as
    # `sys.modules`.
    done = subprocess.run([sys.executable, "-c", _A_CELL], capture_output=True, text=True)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise _Problem(f"a %%ranks cell failed with {last_line}")
    return f"a %%ranks cell ran in IPython {_version('ipython')}"


def widgets() -> str:
    """Run `pip install ipywidgets` and restart JupyterLab. Each widget has a still picture too."""
    if not _version("ipywidgets"):
        raise _Remark("not checked, because ipywidgets is not installed")
    import ipywidgets

    if not _version("jupyterlab_widgets"):
        raise _Problem("jupyterlab_widgets, which draws them, is missing")
    return f"ipywidgets {ipywidgets.__version__}"


def memory() -> str:
    """Close other programs and old kernels. Under WSL2 or Docker, give the machine more."""
    free = psutil.virtual_memory().available / 1e9
    if free < _GIGABYTES:
        raise _Problem(f"{free:.1f} GB are free, and the course needs about {_GIGABYTES}")
    return f"{free:.0f} GB free, {os.cpu_count()} cores"


def leftovers() -> str:
    """If these are yours and their job is over, end each by its id: kill PID"""
    ranks = rank_processes()
    if orphans := [process for process in ranks if process.is_orphan]:
        lines = (f"pid {p.pid}, rank {p.rank}: {' '.join(p.command.split())[:70]}" for p in orphans)
        raise _Problem(
            "\n".join(
                ["these ranks are still running, although their launcher has exited:", *lines]
            )
        )
    return f"none, and {len(ranks)} ranks of running jobs" if ranks else "none"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


CHECKS: list[Callable[[], str]] = [
    versions,
    course,
    loopback,
    launching,
    kernel,
    magic,
    widgets,
    memory,
    leftovers,
]


@click.command()
def doctor() -> None:
    """Check that this machine can run ddplab and the course, and look for leftover ranks."""
    is_well = True
    for check in CHECKS:
        try:
            mark, said = click.style("ok  ", fg="green"), check()
        except _Remark as remark:
            mark, said = click.style("note", fg="yellow"), str(remark)
        except Exception as error:  # Report any error as a failure, and go on to the other checks.
            is_well, mark = False, click.style("FAIL", fg="red")
            said = f"{error}\n{check.__doc__ or ''}"
        click.echo(f"{mark}  {check.__name__:<10} " + plain(said).replace("\n", "\n" + " " * 17))
    sys.exit(0 if is_well else 1)
