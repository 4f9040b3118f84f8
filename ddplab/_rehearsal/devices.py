"""`ddplab run --cpu`: a GPU script's devices all become the CPU, and NCCL becomes gloo."""

import contextlib
import inspect
import os
import pkgutil
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ddplab._record import private
from ddplab._record.patching import patch
from ddplab._record.sources import Sources

_TAKE_A_DEVICE_FIRST = {torch.Tensor.to: 1, private.get(private.PARSE_DEVICE): 0, torch.device: 0}


def map_to_the_cpu(sources: Sources) -> None:
    _OnTheCpu().__enter__()  # type: ignore[no-untyped-call]
    patch("torch.nn:Module.cuda")(lambda original, module, device=None: module)
    for module in ("torch.distributed", "torch.distributed.distributed_c10d"):
        for name in ("init_process_group", "new_group"):
            _change(f"{module}:{name}", backend=_gloo, device_id=_nothing, pg_options=_nothing)
        _change(f"{module}:barrier", device_ids=_nothing)
    ddp = "torch.nn.parallel:DistributedDataParallel.__init__"
    _change(ddp, device_ids=_nothing, output_device=_nothing)
    _change("torch.utils.data:DataLoader.__init__", pin_memory=lambda _: False)
    _change("torch.distributed.device_mesh:init_device_mesh", device_type=_cpu)
    _change("torch:load", map_location=lambda to: to if isinstance(to, dict) else _cpu(to))

    def local_rank() -> int:
        return int(os.environ["LOCAL_RANK"])

    answers: dict[str, Callable[[], object]] = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda: True,
        "device_count": lambda: int(os.environ["LOCAL_WORLD_SIZE"]),
        "current_device": local_rank,
        "current_device_index": local_rank,
        "current_accelerator": lambda: torch.device("cpu"),
        "get_device_name": lambda: "CPU (ddplab run --cpu)",
        "device": contextlib.nullcontext,
        "Event": _Event,
    }
    nothing = ["set_device", "set_device_index", "synchronize", "empty_cache"]
    answers |= dict.fromkeys([*nothing, "reset_peak_memory_stats"], _nothing)
    gauges = [f"{m}memory_{what}" for m in ("", "max_") for what in ("allocated", "reserved")]
    answers |= dict.fromkeys(gauges, int)
    for owner in (torch.cuda, torch.accelerator):
        _pretend(owner, answers, sources)


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.device and _cpu(args[0] if args else kwargs.get("type")) == "cpu":
            return func("cpu")
        if (place := _TAKE_A_DEVICE_FIRST.get(func)) is not None and len(args) > place:
            args = (*args[:place], _cpu(args[place]), *args[place + 1 :])
        if "device" in kwargs:
            kwargs["device"] = _cpu(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


class _Event:
    """For timing, as torch.cuda.Event."""

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def synchronize(self) -> None:
        """On the CPU, all earlier work is done already."""

    def elapsed_time(self, end: "_Event") -> float:
        return (end.seconds - self.seconds) * 1000


def _cpu(device: Any) -> Any:
    is_named = isinstance(device, str | torch.device) and str(device).startswith(("cuda", "cpu"))
    return "cpu" if is_named or type(device) is int else device


def _gloo(backend: object) -> object:
    return "gloo" if "nccl" in str(backend).lower() else backend


def _nothing(_: object = None) -> None:
    return None


def _change(target: str, **changes: Callable[[Any], object]) -> None:
    """Pass these arguments of a function, if they are given, through these changes."""
    signature = inspect.signature(pkgutil.resolve_name(target))

    @patch(target)
    def changed(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for argument in changes.keys() & bound.arguments.keys():
            bound.arguments[argument] = changes[argument](bound.arguments[argument])
        return original(*bound.args, **bound.kwargs)


def _pretend(module: Any, answers: dict[str, Callable[[], object]], sources: Sources) -> None:
    """Only the user's own lines are told of GPUs. Libraries must know that there are none."""

    class Pretending(type(module)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name in answers and sources.is_users(sys._getframe(1).f_code.co_filename):
                return lambda *_, **__: answers[name]()
            return super().__getattribute__(name)

    module.__class__ = Pretending
