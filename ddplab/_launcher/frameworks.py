"""Scripts that have ideas of their own about ranks: they start some, or ask for a number."""

import functools
import importlib
import multiprocessing.process
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch.distributed as dist

from ddplab._launcher.job import STARTS_RANKS
from ddplab._record.startup.ddplab_imports import after_import


def install(on_cpu: bool) -> None:
    spawn: Any = importlib.import_module("torch.multiprocessing.spawn")
    for owner in (spawn, importlib.import_module("torch.multiprocessing")):
        _refuse(owner, "start_processes", lambda *_, **__: True)
    _refuse(
        multiprocessing.process.BaseProcess,
        "start",
        lambda p: _makes_a_group(getattr(p, "_target", None)),
    )
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(package, lambda module: _fit_devices(module.Trainer, on_cpu))
    after_import("lightning.fabric", lambda module: _fit_devices(module.Fabric, on_cpu))


def _refuse(owner: Any, name: str, starts_ranks: Callable[..., bool]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def start(*args: Any, **kwargs: Any) -> Any:
        if not dist.is_initialized() and starts_ranks(*args, **kwargs):
            raise SystemExit(STARTS_RANKS)
        return original(*args, **kwargs)

    setattr(owner, name, start)


def _makes_a_group(function: object, depth: int = 3) -> bool:
    if not isinstance(function, FunctionType):
        return False
    names = function.__code__.co_names
    called = (function.__globals__.get(name) for name in names if depth)
    return "init_process_group" in names or any(_makes_a_group(f, depth - 1) for f in called)


def _fit_devices(trainer: Any, on_cpu: bool) -> None:
    """Lightning notices a wrong count only in fit(), far from the line that has it."""
    original, size = trainer.__init__, int(os.environ["WORLD_SIZE"])

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **options: Any) -> None:
        devices = options.get("devices", "auto")
        if isinstance(devices, str) and devices != "auto":
            devices = devices.strip(",").split(",") if "," in devices else int(devices)
        count = (
            size
            if devices in ("auto", -1)
            else len(devices)
            if isinstance(devices, list | tuple)
            else devices
        )
        nodes = options.get("num_nodes", 1)
        # A Trainer on one device is fine beside a group of the script's own, or after training.
        if count * nodes != size and not (count == 1 and dist.is_initialized()):
            raise ValueError(
                f"devices={options.get('devices')!r} makes {count * nodes} ranks, but ddplab "
                f"started {size}. Write devices={size} on this line, or pass -n {count * nodes}."
            )
        if on_cpu:
            options.update(accelerator="cpu", devices=count)
        original(self, *args, **options)

    trainer.__init__ = __init__
