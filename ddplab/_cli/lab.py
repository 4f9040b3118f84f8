"""`ddplab lab`: the course, in a folder of the learner's own.

The learner's copy of the course: no outputs, no tests, and nothing of theirs is ever lost.

We note a fingerprint of each file that we deliver. A file that still has it is ours to update.

A notebook's fingerprint covers its cells but not its metadata, because Jupyter rewrites some of the
metadata whenever it opens a notebook. The metadata is checked separately: a notebook belongs to the
learner if it has a tag, a kernel or any other setting that the course itself never uses.
"""

import hashlib
import importlib.util
import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from ddplab._launcher import system
from ddplab._trace import words
from ddplab._trace.errors import InputError
from ddplab._trace.writing import write_atomically
from ddplab.course.learner_progress import HIDDEN

_PACKAGE = Path(__file__).parent.parent
_COURSES = (_PACKAGE / "course" / "notebooks", _PACKAGE.parent / "notebooks")  # a wheel; a checkout


@dataclass
class Delivery:
    copied: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # the learner has changed or run them
    outdated: list[str] = field(default_factory=list)  # those of them that have a newer version


def deliver(folder: Path) -> Delivery:
    course = next(path for path in _COURSES if path.is_dir())
    if folder.resolve() == course.resolve():  # These are the originals. Leave them as they are.
        return Delivery()
    record = folder / HIDDEN / "delivered.json"
    noted = _fingerprints(record)
    files = _files(course)
    usual = {entry for name, text in files.items() for entry in _metadata(name, text.encode())}
    delivery = Delivery()
    try:
        for name, text in files.items():
            target, newest = folder / name, fingerprint(name, text.encode())
            present = _fingerprint_of(name, target, usual)
            if present == newest:
                noted[name] = newest
            elif present is None or present == noted.get(name):
                _write(target, text)
                noted[name] = newest
                (delivery.updated if present else delivery.copied).append(name)
            else:
                delivery.kept.append(name)
                if noted.get(name) != newest:
                    delivery.outdated.append(name)
    finally:
        if noted != _fingerprints(record):
            _write(record, json.dumps(noted, indent=1))
    return delivery


def _files(course: Path) -> dict[str, str]:
    files = {"README.md": (course / "README.md").read_text(encoding="utf-8")}
    for path in [*sorted(course.glob("*.ipynb")), *sorted(course.glob("solutions/*.ipynb"))]:
        files[path.relative_to(course).as_posix()] = for_the_learner(path.read_bytes())
    return files


def for_the_learner(executed: bytes) -> str:
    """The notebook without its outputs and its tests, and with its answers folded."""
    notebook = json.loads(executed)
    notebook["cells"] = [cell for cell in notebook["cells"] if "test" not in _tags(cell)]
    for cell in notebook["cells"]:
        if "keep-output" in _tags(cell):  # It stays as run, and prints more for a learner.
            cell["metadata"]["tags"].append("nbval-ignore-output")
        elif cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
        elif "answer" in _tags(cell):
            answer = "".join(cell["source"]).removeprefix("**Answer:**").strip()
            cell["source"] = f"<details>\n<summary>Answer</summary>\n\n{answer}\n\n</details>"
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


def _tags(cell: dict[str, dict[str, list[str]]]) -> list[str]:
    return cell["metadata"].get("tags", [])


def fingerprint(name: str, content: bytes) -> str:
    if name.endswith(".ipynb"):
        cells = [
            [
                cell["cell_type"],
                "".join(cell["source"]),
                cell.get("outputs"),
                cell.get("attachments"),
            ]
            for cell in json.loads(content)["cells"]
        ]
        content = json.dumps(cells, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def _metadata(name: str, content: bytes) -> set[str]:
    """The settings of a notebook and of its cells, without those that Jupyter fills in."""
    if not name.endswith(".ipynb"):
        return set()
    notebook = json.loads(content)
    settings: dict[str, Any] = notebook["metadata"]
    settings.pop("language_info", None)
    settings.get("kernelspec", {}).pop("display_name", None)
    every = [settings, *(cell["metadata"] for cell in notebook["cells"])]
    return {json.dumps(one, sort_keys=True) for one in every}


def _fingerprint_of(name: str, path: Path, usual_metadata: set[str]) -> str | None:
    """None if nothing is there. A link, or what we cannot read, is the learner's own."""
    if not os.path.lexists(path):
        return None
    try:
        content = path.read_bytes()
        if path.is_symlink() or _metadata(name, content) - usual_metadata:
            return "the learner's own"
        return fingerprint(name, content)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return "unreadable"


def _fingerprints(record: Path) -> dict[str, str]:
    """Without a record, every file that differs from ours counts as the learner's."""
    try:
        return dict(json.loads(record.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _write(path: Path, text: str) -> None:
    """Write atomically, since half a notebook would count as the learner's work."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.encode())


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
    _tell(folder, deliver(folder))
    if copy_only:
        return
    if importlib.util.find_spec("jupyterlab") is None:
        raise InputError(f"JupyterLab is missing: {NEEDS_THE_EXTRA}")
    _set_up_jupyter(folder)
    given = {option.partition("=")[0] for option in jupyter_options}
    start = [f"{names[0]}={value}" for names, value in _OPTIONS.items() if given.isdisjoint(names)]
    system.become([sys.executable, "-m", "jupyterlab", *start, *jupyter_options, str(folder)])


def _tell(folder: Path, delivery: Delivery) -> None:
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
