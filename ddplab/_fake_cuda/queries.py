"""What `torch.cuda` and `torch.accelerator` answer. No figure here describes real hardware.

Streams and events. On the CPU all earlier work is done already, so nobody has to wait.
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

from ddplab._fake_cuda.callers import believes, show_believers
from ddplab._fake_cuda.marks import Marks
from ddplab._fake_cuda.random_numbers import GpuGenerator
from ddplab._record.patching import nothing, patch


class Event:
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


Functions = dict[str, Callable[..., object]]


@dataclass
class Properties:
    name: str = "Pretend GPU (ddplab)"
    major: int = 8  # the first with bfloat16
    minor: int = 0
    total_memory: int = 80 * 2**30
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    uuid: str = "00000000-0000-0000-0000-000000000000"


_GPU = Properties()
_DO_NOTHING = """init synchronize empty_cache empty_host_cache ipc_collect set_stream
    set_sync_debug_mode set_per_process_memory_fraction reset_peak_memory_stats
    reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached"""
_ARE_ZERO = """memory_allocated max_memory_allocated memory_reserved max_memory_reserved
    memory_cached max_memory_cached memory_usage device_memory_used utilization temperature
    power_draw clock_rate get_sync_debug_mode"""


def install(count: int, marks: Marks, generator: GpuGenerator) -> None:
    # torch calls these only once it has been handed a "cuda" device, so they may answer anyone.
    functions = _about_the_gpu() | _about_the_current(marks) | generator.functions(count)
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        vars(module).update({name: f for name, f in functions.items() if hasattr(module, name)})
    vars(torch.cuda.nvtx).update(dict.fromkeys(["range_push", "range_pop", "mark"], nothing))
    vars(torch.cuda.nvtx).update(range_start=_always(0), range_end=nothing)
    vars(torch.cuda.profiler).update(start=nothing, stop=nothing)

    discovery: dict[str, object] = {
        "is_available": _always(True),
        "is_initialized": lambda: marks.is_in_use,
        "device_count": _always(count),
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
    }
    streams = {"Stream": Stream, "Event": Event}
    in_cuda = {name: answer for name, answer in discovery.items() if hasattr(torch.cuda, name)}
    show_believers(torch.cuda, in_cuda | streams | {"device": functions["device_index"]})
    show_believers(torch.cuda.streams, streams)
    every = discovery | functions
    show_believers(
        torch.accelerator, {n: every[n] for n in torch.accelerator.__all__ if n in every}
    )
    show_believers(torch.cuda.nccl, {"version": _always((2, 27, 0)), "is_available": _always(True)})
    show_believers(torch.version, {"cuda": torch.version.cuda or "12.8"})
    show_believers(torch.backends.cuda, {"is_built": _always(True)})
    for apples in (torch.backends.mps, torch.mps):
        show_believers(apples, {"is_available": _always(False)})

    @patch("torch:get_device_module")
    def get_device_module(original: Any, device: object = None) -> Any:
        return torch.cuda if device is None and believes(sys._getframe(2)) else original(device)


def _always(answer: object) -> Callable[..., object]:
    return lambda *_, **__: answer


def _about_the_gpu() -> Functions:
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


def _about_the_current(marks: Marks) -> Functions:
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
