"""Python runs this at start-up, in every interpreter that has this folder on its PYTHONPATH."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def _record(_: object) -> None:
    if importlib.util.find_spec("ddplab"):  # A child may belong to another environment.
        importlib.import_module("ddplab._record.standalone").install()


if __name__ == "sitecustomize":
    _after_import = importlib.import_module("ddplab_imports").after_import
    if "DDPLAB_LOOPBACK" in os.environ:
        _after_import("torch.distributed", importlib.import_module("ddplab_loopback").install)
    if "DDPLAB_RECORD" in os.environ:
        _after_import("torch", _record)
    if os.environ.pop("DDPLAB_RECORD_IS_FIRST", None):  # and not in the processes that it starts
        _folder = Path(os.environ["DDPLAB_RECORD"])
        importlib.import_module("ddplab_unrecorded").warn_at_exit(_folder)

    # We stand in front of the system's own sitecustomize, if it has one.
    _here = os.path.dirname(__file__)
    _theirs = PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != _here])
    if _theirs and _theirs.loader:
        _theirs.loader.exec_module(importlib.util.module_from_spec(_theirs))
