"""Run real torch.distributed ranks from a notebook cell, and see why they hang."""

import importlib
from typing import Any

from ddplab._api.compare import compare
from ddplab._api.explain import explain
from ddplab._api.launch import launch
from ddplab._api.run import Run, RunError, load
from ddplab._api.sweep import Sweep, sweep
from ddplab._trace.faults import Delay, Kill, Link
from ddplab._trace.findings import Finding

__all__ = [
    "Delay",
    "Finding",
    "Kill",
    "Link",
    "Run",
    "RunError",
    "Sweep",
    "compare",
    "explain",
    "launch",
    "load",
    "sweep",
]


def __getattr__(name: str) -> Any:
    """These import torch or matplotlib, so they wait until they are used."""
    if name in ("broken", "course", "patterns", "testing"):
        return importlib.import_module(f"ddplab.{name}")
    raise AttributeError(f"module 'ddplab' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext ddplab` calls. It adds the cell magic `%%ranks`."""
    from ddplab._notebook import magic

    magic.register(shell)
