"""Python runs this at start-up, in every interpreter that has this folder on its PYTHONPATH.

Importing torch here would slow down every helper process, and would come before the script has set
its environment variables. So the recorder is installed only once the program imports torch.
"""

import functools
import importlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

# The recorder needs to see calls of sys.exit, but a script may run `from sys import exit` before it
# imports torch. So we put `_exit` in its place now, and the recorder later patches `real_exit`.
real_exit = sys.exit


@functools.wraps(real_exit)
def _exit(*args: str | int | None) -> None:
    real_exit(*args)


def _record(_: object) -> None:
    if importlib.util.find_spec("ddplab"):  # A subprocess may use an environment without ddplab.
        importlib.import_module("ddplab._record.standalone").install(f"{__name__}:real_exit")


if __name__ == "sitecustomize":
    _after_import = importlib.import_module("ddplab_imports").after_import
    if "DDPLAB_LOOPBACK" in os.environ:
        _after_import("torch.distributed", importlib.import_module("ddplab_loopback").install)
    if "DDPLAB_RECORD" in os.environ:
        sys.exit = _exit  # type: ignore[assignment]
        _after_import("torch", _record)
    # Only the first process should warn, so its subprocesses must not inherit this variable.
    if os.environ.pop("DDPLAB_RECORD_IS_FIRST", None):
        _folder = Path(os.environ["DDPLAB_RECORD"])
        importlib.import_module("ddplab_unrecorded").warn_at_exit(_folder)

    # Python imports only the first sitecustomize on the path. If we hide another one, run it too.
    _here = os.path.dirname(__file__)
    _hidden = PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != _here])
    if _hidden and _hidden.loader:
        _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
