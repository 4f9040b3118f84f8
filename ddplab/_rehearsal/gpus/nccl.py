"""gloo stands in for NCCL. A group that was asked to be NCCL's says so, and takes no CPU tensor."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ddplab._record.groups import Groups
from ddplab._record.patching import patch
from ddplab._rehearsal.gpus.callers import believes, show_believers
from ddplab._rehearsal.gpus.marks import Marks, tensors_in
from ddplab._rehearsal.gpus.reductions import FLOAT8, Reductions, differs_on_gloo, op_and_factor
from ddplab._rehearsal.gpus.refusals import Refusals

_MODULES = ("torch.distributed", "torch.distributed.distributed_c10d")
_SENT_AS_BYTES = (*FLOAT8, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


class ProcessGroupNCCL:
    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = types.SimpleNamespace()


def install(marks: Marks, refusals: Refusals, groups: Groups) -> Callable[[Any], bool]:
    """Return a test of whether a group has NCCL and nothing else."""
    asked: dict[str, str] = {}  # the backend, by the group's name

    def backend_of(group: Any) -> str:
        world: Any = dist.group.WORLD
        return asked.get((group or world).group_name, asked.get(world.group_name, ""))

    def is_nccl(group: Any) -> bool:
        return dist.is_initialized() and backend_of(group) in ("nccl", "cuda:nccl")

    def create(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        backend = str(bound.arguments.get("backend") or "").lower()
        if "nccl" in backend:
            bound.arguments["backend"], marks.is_in_use = "gloo", True
        if isinstance(bound.arguments.get("pg_options"), ProcessGroupNCCL.Options):
            bound.arguments["pg_options"] = None
        if bound.arguments.get("device_id") is not None:
            bound.arguments["device_id"], backend = None, backend or "nccl"
        is_world = not dist.is_initialized()
        result = original(*bound.args, **bound.kwargs)
        if is_world:
            asked.clear()
        if backend and isinstance(group := result or dist.group.WORLD, dist.ProcessGroup):
            asked[group.group_name] = backend
        return result

    def get_backend(original: Any, group: Any = None) -> Any:
        truth = original(group)
        if not (believes(sys._getframe(2)) and "nccl" in backend_of(group)):
            return truth
        is_by_device = original.__name__ == "get_backend_config" and is_nccl(group)
        return "cuda:nccl" if is_by_device else backend_of(group)

    for module in _MODULES:
        patch(f"{module}:init_process_group", f"{module}:new_group")(create)
        patch(f"{module}:get_backend", f"{module}:get_backend_config")(get_backend)
        _ignore_device_ids_in_barrier(module)
        answers = {"is_nccl_available": lambda: True, "ProcessGroupNCCL": ProcessGroupNCCL}
        show_believers(sys.modules[module], answers)

    def reaches_nccl(group: Any, tensor: torch.Tensor) -> bool:
        """A group with a backend for each device, as by default, gives NCCL the GPU's tensors."""
        if not dist.is_initialized() or tensor.is_meta:
            return False
        has_nccl = "nccl" in (backend_of(group) or "nccl")
        return is_nccl(group) or (has_nccl and marks.of(tensor).is_surely_gpu)

    reductions = Reductions()

    def adapt(name: str, group: Any, given: dict[str, Any], operator: Any) -> Callable[[], Any]:
        args = list(given.values())
        tensors = tensors_in(*args)
        if is_nccl(group):
            refusals.check_nccl(name, tensors)
        if not (tensors and reaches_nccl(group, tensors[0])):
            return functools.partial(operator, *args)
        if "reduce_op" in given:
            op, factor = op_and_factor(given["reduce_op"], _caller_of_the_operator())
            if differs_on_gloo(op, factor, tensors[0].dtype):
                return functools.partial(reductions.start, name, group, given, op, factor)
        else:
            args = _float8_as_bytes(args)
        args[:2] = _shaped_for_gloo(name, group.size(), *args[:2])
        return functools.partial(operator, *args)

    groups.adapt = adapt
    return is_nccl


def _ignore_device_ids_in_barrier(module: str) -> None:
    signature = inspect.signature(sys.modules[module].barrier)

    @patch(f"{module}:barrier")
    def without_device_ids(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        if "device_ids" in bound.arguments:
            bound.arguments["device_ids"] = None
        return original(*bound.args, **bound.kwargs)


def _caller_of_the_operator() -> types.FrameType:
    """Above us are `adapt` and the recorder's kernel, which may have no Python caller at all."""
    kernel = sys._getframe(2)
    return kernel.f_back or kernel


def _float8_as_bytes(value: Any) -> Any:
    """NCCL can send float8 tensors. gloo cannot, but it can send the same memory as bytes."""
    if isinstance(value, list):
        return [_float8_as_bytes(part) for part in value]
    is_float8 = isinstance(value, torch.Tensor) and value.dtype in _SENT_AS_BYTES
    return value.view(torch.uint8) if is_float8 else value


def _shaped_for_gloo(op: str, size: int, output: Any, input: Any) -> tuple[Any, Any]:
    """NCCL counts the elements of a gather's buffers. gloo compares their shapes as well."""
    if op in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        whole, part = (output, input) if op == "all_gather_into_tensor" else (input, output)
        if whole.numel() == size * part.numel() and whole.is_contiguous() and part.is_contiguous():
            return output.view(-1), input.view(-1)
    if op == "all_gather":
        (parts,), (mine,) = output, input
        if all(part.numel() == mine.numel() and part.is_contiguous() for part in parts):
            return [[part.view(mine.shape) for part in parts]], input
    return output, input
