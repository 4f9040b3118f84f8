"""Replaces the functions of `torch.cuda` and `torch.accelerator`, which would fail without a GPU.

`device_count()` returns the number of simulated GPUs, and `set_device()` chooses the current one.
Figures such as the GPU's memory are made up, and functions such as `synchronize()` do nothing.
"""

import collections
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.cuda.nccl

from ddplab._fake_cuda.callers import override_for_program, sees_gpus
from ddplab._fake_cuda.marks import Marks
from ddplab._fake_cuda.random_numbers import GpuGenerator
from ddplab._record.patching import nothing, patch

_Functions = dict[str, Callable[..., object]]


@dataclass
class _Properties:
    name: str = "Simulated GPU (ddplab)"
    major: int = 8  # Compute capability 8.0 is the first that supports bfloat16.
    minor: int = 0
    total_memory: int = 80 * 2**30
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    uuid: str = "00000000-0000-0000-0000-000000000000"


_GPU = _Properties()
_DO_NOTHING = """init synchronize empty_cache empty_host_cache ipc_collect set_stream
    set_sync_debug_mode set_per_process_memory_fraction reset_peak_memory_stats
    reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached"""
_ARE_ZERO = """memory_allocated max_memory_allocated memory_reserved max_memory_reserved
    memory_cached max_memory_cached memory_usage device_memory_used utilization temperature
    power_draw clock_rate get_sync_debug_mode"""


def install(count: int, marks: Marks, generator: GpuGenerator) -> None:
    # We replace these functions for all callers. That is safe, because torch itself calls them only
    # after it has been given a "cuda" device.
    functions = (
        _hardware_functions() | _current_device_functions(marks) | generator.functions(count)
    )
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        vars(module).update({name: f for name, f in functions.items() if hasattr(module, name)})
    vars(torch.cuda.nvtx).update(dict.fromkeys(["range_push", "range_pop", "mark"], nothing))
    vars(torch.cuda.nvtx).update(range_start=_always(0), range_end=nothing)
    vars(torch.cuda.profiler).update(start=nothing, stop=nothing)

    # Only the program sees the rest. If torch saw a GPU, it would try to use that GPU.
    discovery: dict[str, object] = {
        "is_available": _always(True),
        "is_initialized": lambda: marks.is_in_use,
        "device_count": _always(count),
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
    }
    streams = {"Stream": Stream, "Event": Event}
    in_cuda = {name: answer for name, answer in discovery.items() if hasattr(torch.cuda, name)}
    override_for_program(torch.cuda, in_cuda | streams | {"device": functions["device_index"]})
    override_for_program(torch.cuda.streams, streams)
    every = discovery | functions
    override_for_program(
        torch.accelerator, {n: every[n] for n in torch.accelerator.__all__ if n in every}
    )
    override_for_program(
        torch.cuda.nccl, {"version": _always((2, 27, 0)), "is_available": _always(True)}
    )
    override_for_program(torch.version, {"cuda": torch.version.cuda or "12.8"})
    override_for_program(torch.backends.cuda, {"is_built": _always(True)})
    for mps in (torch.backends.mps, torch.mps):
        override_for_program(mps, {"is_available": _always(False)})

    @patch("torch:get_device_module")
    def get_device_module(original: Any, device: object = None) -> Any:
        return torch.cuda if device is None and sees_gpus(sys._getframe(2)) else original(device)


def _always(answer: object) -> Callable[..., object]:
    return lambda *_, **__: answer


def _hardware_functions() -> _Functions:
    def statistics(*_: object, **__: object) -> dict[str, int]:
        return collections.defaultdict(int)

    return {
        **dict.fromkeys(_DO_NOTHING.split(), nothing),
        **dict.fromkeys(_ARE_ZERO.split(), _always(0)),
        **dict.fromkeys(["current_stream", "default_stream"], _always(Stream())),
        **dict.fromkeys(["mem_get_info", "get_memory_info"], _always((_GPU.total_memory,) * 2)),
        **dict.fromkeys(["memory_summary", "list_gpu_processes"], _always(_GPU.name)),
        **dict.fromkeys(["is_bf16_supported", "is_tf32_supported"], _always(True)),
        "can_device_access_peer": _always(True),
        "is_current_stream_capturing": _always(False),
        "get_device_properties": _always(_GPU),
        "get_device_name": _always(_GPU.name),
        "get_device_capability": _always((_GPU.major, _GPU.minor)),
        "get_arch_list": lambda: [f"sm_{_GPU.major}{_GPU.minor}"],
        "memory_stats": statistics,
        "memory_snapshot": lambda *_: [],
        "stream": lambda stream: contextlib.nullcontext(),
    }


def _current_device_functions(marks: Marks) -> _Functions:
    def set_device(device: object) -> None:
        if not (isinstance(device, int) and device < 0):  # torch ignores a negative number.
            marks.choose(marks.index(device))

    @contextlib.contextmanager
    def on(device: object) -> Iterator[None]:
        before = marks.current
        set_device(device)
        try:
            yield
        finally:
            marks.current = before

    return {
        **dict.fromkeys(["set_device", "set_device_index", "set_device_idx"], set_device),
        **dict.fromkeys(
            ["current_device", "current_device_index", "current_device_idx"], lambda: marks.current
        ),
        "device_index": on,
        "device_of": lambda tensor: on(marks.of(tensor).gpu),
    }


class Event:
    """Replaces torch.cuda.Event. It reads the clock, so that code that times itself still works."""

    wait = synchronize = nothing

    def __init__(self, *_: object, **__: object) -> None:
        self._seconds = 0.0

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        return (end_event._seconds - self._seconds) * 1000  # noqa: SLF001


class Stream(torch.Stream):
    """Replaces torch.cuda.Stream. CPU operations finish at once, so nothing has to wait."""

    wait_stream = wait_event = synchronize = __exit__ = nothing
    cuda_stream = priority = 0

    def __new__(cls, *_: object, **__: object) -> Self:
        return super().__new__(cls, device="cpu")

    def __enter__(self) -> Self:
        return self

    def query(self) -> bool:
        return True

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record()
        return event

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1
