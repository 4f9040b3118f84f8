"""Which files are the user's own. Reports blame and quote only those."""

import functools
import os
import re
import sysconfig
from pathlib import Path

PACKAGE = str(Path(__file__).parent.parent) + os.sep

# The paths in a dump or a traceback may be those of another machine, so we go by their form.
_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\](\w*)")
_STANDARD = re.compile(r"/lib(64)?/python\d|\\Lib\\|^<frozen |^<string>")
_MADE_BY_TORCH = re.compile(r"^<eval_with_key>|[/\\]torchinductor_|^\?|\.(so[.\d]*|cpp|h)$")
_ENGINE = re.compile(r"[/\\]ddplab[/\\]_")


def is_user_file(file: str, own: tuple[str, ...] = ()) -> bool:
    """`own` holds paths that are the user's even if they are installed."""
    twins = PACKAGE + "broken" + os.sep  # They stand for the user's program.
    return file.startswith((*own, twins)) or not library_of(file)


@functools.cache
def library_of(file: str) -> str:
    """The name of the library that a file belongs to, or "" if it belongs to none."""
    if installed := _INSTALLED.search(file):
        return installed[1] or "a library"
    if file.startswith(PACKAGE) or _ENGINE.search(file):
        return "ddplab"
    if file.startswith(sysconfig.get_path("stdlib") + os.sep) or _STANDARD.search(file):
        return "Python"
    return "torch" if _MADE_BY_TORCH.search(file) else ""
