"""Fits a Lightning Trainer's devices and nodes to our ranks.

Lightning itself notices a wrong number only in fit(), far from the line that has it.
"""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ddplab._record.patching import patch
from ddplab._record.startup.ddplab_imports import after_import

_CLASSES = {
    "lightning.pytorch": "Trainer",
    "pytorch_lightning": "Trainer",
    "lightning.fabric": "Fabric",
}
SPAWNING_STRATEGY = re.compile(r"ddp_(spawn|fork|notebook)\w*")


def fit_devices(size: int, before_spawning: Callable[[], object]) -> None:
    _patch_constructors(functools.partial(_construct, size, before_spawning))


def use_one_device() -> None:
    """Give each Trainer one device, for the one process of a comparison.

    Call this after `fit_devices`: the later patch runs first, so the check sees the new options.
    """

    def construct(original: Any, /, *args: Any, **options: Any) -> None:
        if options.get("devices", "auto") not in (1, "1") or options.get("num_nodes", 1) != 1:
            options.update(devices=1, num_nodes=1)
            if options.get("strategy", "auto") == "auto":  # as it would choose for several
                options["strategy"] = "ddp"
        original(*args, **options)

    _patch_constructors(construct)


def _patch_constructors(replacement: Callable[..., None]) -> None:
    def wrap(package: Any) -> None:
        patch(f"{package.__name__}:{_CLASSES[package.__name__]}.__init__")(replacement)

    for name in _CLASSES:
        after_import(name, wrap)


def _construct(
    size: int, before_spawning: Callable[[], object], original: Any, /, *args: Any, **options: Any
) -> None:
    if _spawns(options.get("strategy")):
        before_spawning()
    else:
        _check_and_place(size, options)
    original(*args, **options)


def _spawns(strategy: object) -> bool:
    method = getattr(strategy, "_start_method", "popen")
    return method != "popen" or (
        isinstance(strategy, str) and bool(SPAWNING_STRATEGY.match(strategy))
    )


def _check_and_place(size: int, options: dict[str, Any]) -> None:
    nodes = options.get("num_nodes", 1)
    count = _count(options.get("devices", "auto"), max(size // nodes, 1))
    # A Trainer on one device is fine beside a group of the script's own, or after training.
    if count * nodes == 1 and (dist.is_initialized() or "RANK" not in os.environ):
        return
    if count * nodes != size:
        asked = f"devices={options.get('devices', 'auto')!r}"
        if nodes == 1:
            advice = f"Write devices={size} on this line, or pass -n {count}."
        else:
            asked, advice = f"{asked} with num_nodes={nodes}", f"Pass -n {count * nodes}."
        raise ValueError(
            f"{asked} makes {count * nodes} ranks, but ddplab started {size}. {advice}"
        )
    if nodes > 1:  # The ranks are told that they are on that many machines.
        node, local = map(str, divmod(int(os.environ["RANK"]), count))
        os.environ.update(LOCAL_RANK=local, LOCAL_WORLD_SIZE=str(count))
        os.environ.update(GROUP_RANK=node, NODE_RANK=node, GROUP_WORLD_SIZE=str(nodes))
        if options.get("devices", "auto") in ("auto", -1, "-1"):
            options["devices"] = count


def _count(devices: Any, size: int) -> int:
    """`devices` may be "auto", -1, 2, "2", "0,1" or [0, 1]."""
    if devices in ("auto", -1, "-1"):
        return size
    if isinstance(devices, str) and "," in devices:
        return len(devices.strip(",").split(","))
    return len(devices) if isinstance(devices, list | tuple) else int(devices)
