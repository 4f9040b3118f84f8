"""A script that starts its own ranks is stopped: each of ours would start them all again."""

from types import FunctionType
from typing import Any

import torch.distributed as dist

from ddplab._record.patching import patch
from ddplab._trace.known_errors import STARTS_RANKS


def refuse() -> None:
    @patch("torch.multiprocessing.spawn:start_processes", "torch.multiprocessing:start_processes")
    def start_processes(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not dist.is_initialized():
            raise SystemExit(STARTS_RANKS)
        return original(*args, **kwargs)

    @patch("multiprocessing.process:BaseProcess.start")
    def start(original: Any, process: Any) -> Any:
        if not dist.is_initialized() and _makes_a_group(getattr(process, "_target", None)):
            raise SystemExit(STARTS_RANKS)
        return original(process)


def _makes_a_group(function: object, depth: int = 3) -> bool:
    if not isinstance(function, FunctionType):
        return False
    names = function.__code__.co_names
    called = (function.__globals__.get(name) for name in names if depth)
    return "init_process_group" in names or any(_makes_a_group(f, depth - 1) for f in called)
