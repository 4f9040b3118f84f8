"""Tells the user's own files from those of libraries.

A report should point at `loss.backward()` in train.py, and not at the line deep inside torch that
made the all_reduce. So stacks keep only the frames that are in the user's files.
"""

import contextlib
import csv
import functools
import os
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from ddplab._trace.errors import InputError

PACKAGE = str(Path(__file__).parent.parent) + os.sep
_OUR_STANDARD = sysconfig.get_path("stdlib") + os.sep

# A path in a dump or a traceback may come from another machine, so we recognise libraries by what
# their paths look like.
_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\](\w*)")
_STANDARD = re.compile(r"/lib(64)?/python\d|\\Lib\\|^<frozen |^<string>")
_MADE_BY_TORCH = re.compile(r"^<eval_with_key>|[/\\]torchinductor_|^\?|\.(so[.\d]*|cpp|h)$")
_ENGINE = re.compile(r"[/\\]ddplab[/\\]_")


def is_user_file(file: str, own: tuple[str, ...] = (), libraries: tuple[str, ...] = ()) -> bool:
    """Paths in `own` count as the user's even if installed. Paths in `libraries` do not."""
    # The examples in `ddplab.broken` play the part of the user's code, so reports may blame them.
    examples = PACKAGE + "broken" + os.sep
    return file.startswith((*own, examples)) or not (file.startswith(libraries) or library_of(file))


@functools.cache
def library_of(file: str) -> str:
    """The name of the library that a file belongs to, or "" if it belongs to none."""
    if installed := _INSTALLED.search(file):
        return installed[1] or "a library"
    if file.startswith(PACKAGE) or _ENGINE.search(file):
        return "ddplab"
    if file.startswith(_OUR_STANDARD) or _STANDARD.search(file):
        return "Python"
    return "torch" if _MADE_BY_TORCH.search(file) else _installed_by_pip(Path(file))


def _installed_by_pip(file: Path) -> str:
    """The package whose RECORD lists the file, since `pip --target` can install into any folder.

    The RECORD of an editable install lists no source file, so such a package is not found.
    """
    if not file.is_absolute():
        return ""
    for folder in file.parents:
        inside = file.relative_to(folder)
        if inside.as_posix() in _installed_in(folder):
            return inside.parts[0].removesuffix(".py")
    return ""


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    files: set[str] = set()
    with contextlib.suppress(OSError, csv.Error):
        for record in folder.glob("*.dist-info/RECORD"):
            rows = csv.reader(record.read_text(encoding="utf-8", errors="replace").splitlines())
            files.update(row[0] for row in rows if row)
    return frozenset(files)


def library_paths(paths: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    """Convert the user's list of libraries to the path prefixes that `is_user_file` takes."""
    found = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if not os.path.exists(path):
            raise InputError(f"The library {path} does not exist. Give its folder or its file.")
        ending = os.sep if os.path.isdir(path) else ""
        found += [os.path.abspath(path) + ending, os.path.realpath(path) + ending]
    return tuple(dict.fromkeys(found))
