"""Makes gloo, torch's communication backend for CPUs, behave like NCCL, the backend for GPUs.

If the program asks for "nccl", it gets a gloo group that claims to be NCCL. Like a real NCCL group,
that group rejects CPU tensors. The two backends also differ in these reductions:

| Reduction | NCCL | gloo |
|---|---|---|
| AVG of integers | Sums them, then divides and rounds towards zero | Refuses |
| SUM of bools | Takes the maximum, which is a logical or | Adds the bytes |
| PREMUL_SUM of floats | Multiplies each rank's tensor by a factor, then sums | Refuses |
| Any of float8 | Accepts e4m3fn and e5m2 | Refuses |
| AVG of bools, and the bitwise ones | Refuses | Accepts the bitwise ones |

The sources are `getNcclReduceOp` in PyTorch's ProcessGroupNCCL.cpp, the table of dtypes in its
NCCLUtils.hpp, and `FuncSumPostDiv` in NCCL's reduce_kernel.h.

Where NCCL refuses, we raise its error. In the other cases, `_Reductions` computes NCCL's result.
"""

import functools
import inspect
import sys
import threading
import types
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ddplab._fake_cuda.callers import override_for_program, sees_gpus
from ddplab._fake_cuda.marks import Marks, tensor_arguments
from ddplab._fake_cuda.refusals import LABEL, Refusals
from ddplab._record import private
from ddplab._record.groups import Groups
from ddplab._record.operators import REDUCE_OPS
from ddplab._record.patching import patch

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
# The operators of these collectives return their tensors and a Work handle. The operators of the
# other reductions return only the handle.
_ALSO_RETURN_TENSORS = ("all_reduce", "reduce_scatter", "reduce_scatter_tensor")


_MODULES = ("torch.distributed", "torch.distributed.distributed_c10d")
_SENT_AS_BYTES = (*_FLOAT8, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


class ProcessGroupNCCL:
    """Lets a program build NCCL's options, although torch may have been built without NCCL."""

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = types.SimpleNamespace()


def install(marks: Marks, refusals: Refusals, groups: Groups) -> Callable[[Any], bool]:
    """Returns a function that tells whether NCCL is the only backend of a group."""
    asked: dict[str, str] = {}  # the backend that the program asked for, by the group's name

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
        if not (sees_gpus(sys._getframe(2)) and "nccl" in backend_of(group)):
            return truth
        is_by_device = original.__name__ == "get_backend_config" and is_nccl(group)
        return "cuda:nccl" if is_by_device else backend_of(group)

    for module in _MODULES:
        patch(f"{module}:init_process_group", f"{module}:new_group")(create)
        patch(f"{module}:get_backend", f"{module}:get_backend_config")(get_backend)
        _ignore_device_ids_in_barrier(module)
        attributes = {"is_nccl_available": lambda: True, "ProcessGroupNCCL": ProcessGroupNCCL}
        override_for_program(sys.modules[module], attributes)

    def reaches_nccl(group: Any, tensor: torch.Tensor) -> bool:
        """Whether NCCL would get this tensor. By default, NCCL gets only GPU tensors."""
        if not dist.is_initialized() or tensor.is_meta:
            return False
        has_nccl = "nccl" in (backend_of(group) or "nccl")
        return is_nccl(group) or (has_nccl and marks.of(tensor).is_surely_gpu)

    reductions = _Reductions()

    def adapt(name: str, group: Any, given: dict[str, Any], operator: Any) -> Callable[[], Any]:
        args = list(given.values())
        tensors = tensor_arguments(*args)
        if is_nccl(group):
            refusals.check_nccl(name, tensors)
        if not (tensors and reaches_nccl(group, tensors[0])):
            return functools.partial(operator, *args)
        if "reduce_op" in given:
            op, factor = _op_and_factor(given["reduce_op"], _caller_of_the_operator())
            if _differs_on_gloo(op, factor, tensors[0].dtype):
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
    """The frame outside `adapt` and the recorder's kernel, or the kernel's if there is none."""
    kernel = sys._getframe(2)
    return kernel.f_back or kernel


def _float8_as_bytes(value: Any) -> Any:
    """NCCL can send float8 tensors. gloo cannot, but it can send the same memory as bytes."""
    if isinstance(value, list):
        return [_float8_as_bytes(part) for part in value]
    is_float8 = isinstance(value, torch.Tensor) and value.dtype in _SENT_AS_BYTES
    return value.view(torch.uint8) if is_float8 else value


def _shaped_for_gloo(op: str, size: int, output: Any, input: Any) -> tuple[Any, Any]:
    """Reshape a call's tensors for gloo, which checks shapes where NCCL only counts elements."""
    if op in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        whole, part = (output, input) if op == "all_gather_into_tensor" else (input, output)
        if whole.numel() == size * part.numel() and whole.is_contiguous() and part.is_contiguous():
            return output.view(-1), input.view(-1)
    if op == "all_gather":
        (parts,), (mine,) = output, input
        if all(part.numel() == mine.numel() and part.is_contiguous() for part in parts):
            return [[part.view(mine.shape) for part in parts]], input
    return output, input


def _op_and_factor(boxed: Any, caller: FrameType) -> tuple[str, Any]:
    """The name of a reduction, such as "AVG", and the factor if the reduction is PREMUL_SUM.

    The operator gets the reduction inside a C++ wrapper, `boxed`. That hides the factor, and in
    torch 2.9 the name too. So if the caller is a function of torch.distributed, we read its `op`
    argument.
    """
    op = caller.f_locals.get("op") if caller.f_globals is vars(dist.distributed_c10d) else None
    if type(op) is dist.ReduceOp.RedOpType:
        return op.name, None
    if type(op) is dist.ReduceOp:
        kind, factor = cast("tuple[Any, Any]", op.__getstate__())
        return REDUCE_OPS[int(kind)], factor
    return REDUCE_OPS[boxed.op()] if hasattr(boxed, "op") else "", None


def _differs_on_gloo(op: str, factor: Any, dtype: torch.dtype) -> bool:
    """Whether `_Reductions.start` must do this reduction. Raises where NCCL would."""
    if op in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{op} with NCCL {LABEL}")
    if op == "AVG" and dtype == torch.bool:
        raise TypeError(f"Cannot use ReduceOp.AVG with boolean inputs {LABEL}")
    if op == "PREMUL_SUM":
        return dtype in _FLOATS and factor is not None
    is_or = op == "SUM" and dtype == torch.bool
    return is_or or (op == "AVG" and dtype in _INTEGERS) or (op != "" and dtype in _FLOAT8)


class _Reductions:
    """Computes the reductions that gloo refuses, or for which it has another result than NCCL.

    Every such collective becomes one all_reduce of a copy that gloo accepts. When that has
    finished, each rank writes its share of the result into the caller's tensors.
    """

    def __init__(self) -> None:
        self._results: weakref.WeakKeyDictionary[dist.Work, Any] = weakref.WeakKeyDictionary()
        self._latest = threading.local()
        patch("torch.distributed:Work.get_future")(self._get_future)

    def _get_future(self, original: Any, work: dist.Work) -> Any:
        """The future of one of our calls must hold the caller's tensors, and not our copy."""
        future, result = original(work), self._results.get(work)
        return future if result is None else future.then(lambda _: result.wait())

    def start(self, name: str, group: Any, given: dict[str, Any], op: str, factor: Any) -> Any:
        """Start the collective `name`, and return what torch's operator for it would return."""
        first, second = list(given.values())[:2]
        is_scattered = name.startswith("reduce_scatter")
        outputs, inputs = (
            tensor_arguments(first),
            tensor_arguments(second if is_scattered else first),
        )
        dtype, size, rank = inputs[0].dtype, group.size(), group.rank()
        lengths = [output.numel() * (size if is_scattered else 1) for output in outputs]
        if name == "reduce_scatter":  # It takes a list of pieces, whose lengths may differ.
            lengths = [piece.numel() for piece in inputs]
        copy = torch.cat([tensor.detach().flatten() for tensor in inputs])
        copy = copy.float() if dtype in _FLOAT8 else copy
        if op == "PREMUL_SUM":
            copy *= factor
        shares = copy.split(lengths)  # These are views, so they will hold the result.
        if name == "reduce_scatter":
            shares = shares[rank : rank + 1]
        elif is_scattered:
            shares = [share.tensor_split(size)[rank] for share in shares]
        pairs = [(out, share.view(out.shape)) for out, share in zip(outputs, shares, strict=True)]

        @torch.inference_mode()  # This mode may write to parameters and inference tensors too.
        def finish(future: Any) -> list[Tensor]:
            future.value()  # It raises if the all_reduce failed.
            if op == "AVG":
                copy.div_(size, rounding_mode=None if dtype.is_floating_point else "trunc")
            if given.get("root_rank", rank) == rank:
                for output, share in pairs:
                    output.copy_(share)
            return outputs

        on_gloo = "SUM" if op in ("AVG", "PREMUL_SUM") else "MAX" if dtype == torch.bool else op
        # A call on the backend itself does not pass the dispatcher, so it is not recorded again.
        backend = private.get(private.BACKEND_OF)(group, torch.device("cpu"))
        work = backend.allreduce([copy], getattr(dist.ReduceOp, on_gloo))
        # gloo runs a future's callbacks before it lets `work.wait()` return.
        self._results[work] = work.get_future().then(finish)
        self._latest.work = work  # Keep it alive, so that the caller gets this same Python object.
        return (first, work.boxed()) if name in _ALSO_RETURN_TENSORS else work.boxed()
