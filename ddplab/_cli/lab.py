"""`ddplab lab`: the course, in a folder of the learner's own."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import click

from ddplab._cli.reporting import BadInput, short_errors
from ddplab._launcher import system

_PACKAGE = Path(__file__).parent.parent
_COURSES = (_PACKAGE / "course" / "notebooks", _PACKAGE.parent / "notebooks")  # a wheel; a checkout
NEEDS_THE_EXTRA = (
    'install ddplab with its extra, from the wheel or checkout: pip install "PATH[course]"'
)


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option("--copy-only", is_flag=True, help="Do not start JupyterLab.")
@click.argument("folder", default="ddplab-course", type=click.Path(file_okay=False, path_type=Path))
@click.argument("jupyter_options", nargs=-1, type=click.UNPROCESSED)
def lab(copy_only: bool, folder: Path, jupyter_options: tuple[str, ...]) -> None:
    """Copy the course to FOLDER (ddplab-course), and open JupyterLab there.

    A file that is there already is never replaced. To start a lesson afresh, delete it.
    """
    if str(folder).startswith("-"):
        raise BadInput(f"Name the folder before JupyterLab's options: ddplab lab FOLDER {folder}")
    if "--copy-only" in jupyter_options:
        copy_only = True
    course = next(path for path in _COURSES if path.is_dir())
    files = [*course.glob("*.ipynb"), *course.glob("solutions/*.ipynb"), course / "README.md"]
    missing = [f for f in files if not os.path.lexists(folder / f.relative_to(course))]
    with short_errors():
        for file in missing:
            target = folder / file.relative_to(course)
            target.parent.mkdir(parents=True, exist_ok=True)
            # Under another name first: half a notebook would never be replaced either.
            shutil.copyfile(file, partial := target.with_suffix(".partial"))
            partial.replace(target)
    click.echo(f"{folder}: copied {len(missing)} files, kept {len(files) - len(missing)} of yours.")
    if copy_only:
        return
    if importlib.util.find_spec("jupyterlab") is None:
        raise BadInput(f"JupyterLab is missing: {NEEDS_THE_EXTRA}")
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # this environment's kernel, whatever else there is
    start = ["--ip=127.0.0.1", "--LabApp.default_url=/lab/tree/00_start_here.ipynb"]
    system.become([sys.executable, "-m", "jupyterlab", *start, *jupyter_options, str(folder)])
