"""`ddplab lab`: the course, in a folder of the learner's own."""

import importlib.util
import os
import sys
from pathlib import Path

import click

from ddplab._cli import course_copy
from ddplab._launcher import system
from ddplab._trace import words
from ddplab._trace.errors import InputError
from ddplab.course.journal import HIDDEN

_DEFAULTS = Path(__file__).with_name("jupyter")  # line numbers, and no news
# Jupyter refuses an option that is given twice, so ours are left out if the user gives them.
_OPTIONS = {
    ("--ip", "--ServerApp.ip"): "127.0.0.1",
    ("--LabApp.default_url",): "/lab/tree/index.ipynb",
}
NEEDS_THE_EXTRA = (
    'install ddplab with its extra, from the wheel or checkout: pip install "PATH[course]"'
)


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option("--copy-only", is_flag=True, help="Do not start JupyterLab.")
@click.argument("folder", default="ddplab-course", type=click.Path(file_okay=False, path_type=Path))
@click.argument("jupyter_options", nargs=-1, type=click.UNPROCESSED)
def lab(copy_only: bool, folder: Path, jupyter_options: tuple[str, ...]) -> None:
    """Copy the course to FOLDER (ddplab-course), and open JupyterLab there.

    A lesson that you have changed or run is never replaced. To start it afresh, delete it.
    """
    if str(folder).startswith("-"):
        raise InputError(f"Name the folder before JupyterLab's options: ddplab lab FOLDER {folder}")
    if "--copy-only" in jupyter_options:
        copy_only = True
    _tell(folder, course_copy.deliver(folder))
    if copy_only:
        return
    if importlib.util.find_spec("jupyterlab") is None:
        raise InputError(f"JupyterLab is missing: {NEEDS_THE_EXTRA}")
    _set_up_jupyter(folder)
    given = {option.partition("=")[0] for option in jupyter_options}
    start = [f"{names[0]}={value}" for names, value in _OPTIONS.items() if given.isdisjoint(names)]
    system.become([sys.executable, "-m", "jupyterlab", *start, *jupyter_options, str(folder)])


def _tell(folder: Path, delivery: course_copy.Delivery) -> None:
    counts = f"copied {words.plural(len(delivery.copied), 'file')}, updated {len(delivery.updated)}"
    click.echo(f"{folder}: {counts}, kept {len(delivery.kept)} of yours.")
    for name in delivery.outdated:
        click.echo(f"{name} has a newer version. To get it, rename yours and run this again.")


def _set_up_jupyter(folder: Path) -> None:
    """For this process only. The user's own settings still apply, and win over our defaults."""
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # this environment's kernel, whatever else there is
    searched = [os.environ.get("JUPYTER_CONFIG_PATH"), str(_DEFAULTS)]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, searched))
    # A separate workspace keeps the course's tabs from replacing those of the user's other work.
    workspaces = folder.resolve() / HIDDEN / "workspaces"
    os.environ.setdefault("JUPYTERLAB_WORKSPACES_DIR", str(workspaces))
