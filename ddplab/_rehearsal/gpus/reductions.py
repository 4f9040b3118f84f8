"""The reductions in which NCCL and gloo differ, done on gloo with NCCL's result.

| Reduction | NCCL | gloo |
|---|---|---|
| AVG of integers | Sums them, then divides and rounds towards zero | Refuses |
| SUM of bools | Takes the maximum, which is a logical or | Adds the bytes |
| PREMUL_SUM of floats | Multiplies each rank's tensor by a factor, then sums | Refuses |
| Any of float8 | Accepts e4m3fn and e5m2 | Refuses |
| AVG of bools, and the bitwise ones | Refuses | Accepts the bitwise ones |

The sources are `getNcclReduceOp` in PyTorch's ProcessGroupNCCL.cpp, the table of dtypes in its
NCCLUtils.hpp, and `FuncSumPostDiv` in NCCL's reduce_kernel.h.

Every such collective becomes one all_reduce of a copy that gloo accepts. When that has finished,
each rank writes its share of the result into the caller's tensors.
"""

import threading
import weakref
from types import FrameType
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ddplab._record import private
from ddplab._record.operators import REDUCE_OPS
from ddplab._record.patching import patch
from ddplab._rehearsal.gpus.marks import tensors_in
from ddplab._rehearsal.gpus.refusals import LABEL

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
# The other reducing operators return only a Work.
_ALSO_RETURN_TENSORS = ("all_reduce", "reduce_scatter", "reduce_scatter_tensor")


class Reductions:
    def __init__(self) -> None:
        self._results: weakref.WeakKeyDictionary[dist.Work, Any] = weakref.WeakKeyDictionary()
        self._latest = threading.local()
        patch("torch.distributed:Work.get_future")(self._get_future)

    def _get_future(self, original: Any, work: dist.Work) -> Any:
        """The future of one of our calls must hold the caller's tensors, and not our copy."""
        future, result = original(work), self._results.get(work)
        return future if result is None else future.then(lambda _: result.wait())

    def start(self, name: str, group: Any, given: dict[str, Any], op: str, factor: Any) -> Any:
        """Start the collective `name`, and return what its c10d operator would."""
        first, second = list(given.values())[:2]
        is_scattered = name.startswith("reduce_scatter")
        outputs, inputs = tensors_in(first), tensors_in(second if is_scattered else first)
        dtype, size, rank = inputs[0].dtype, group.size(), group.rank()
        lengths = [output.numel() * (size if is_scattered else 1) for output in outputs]
        if name == "reduce_scatter":  # It takes a list of pieces, whose lengths may differ.
            lengths = [piece.numel() for piece in inputs]
        copy = torch.cat([tensor.detach().flatten() for tensor in inputs])
        copy = copy.float() if dtype in FLOAT8 else copy
        if op == "PREMUL_SUM":
            copy *= factor
        shares = copy.split(lengths)  # These are views, so they will hold the result.
        if name == "reduce_scatter":
            shares = shares[rank : rank + 1]
        elif is_scattered:
            shares = [share.tensor_split(size)[rank] for share in shares]
        pairs = [(out, share.view(out.shape)) for out, share in zip(outputs, shares, strict=True)]

        @torch.inference_mode()  # This runs on gloo's thread, and may write to any kind of tensor.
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
        self._latest.work = work  # While it is alive, the caller gets this same Python object.
        return (first, work.boxed()) if name in _ALSO_RETURN_TENSORS else work.boxed()


def op_and_factor(boxed: Any, caller: FrameType) -> tuple[str, Any]:
    """The name of a reduction, and PREMUL_SUM's factor.

    The dispatcher hides the factor, and in torch 2.9 the name too. So if the caller is a function
    of torch.distributed, such as all_reduce, we read its `op` argument instead.
    """
    op = caller.f_locals.get("op") if caller.f_globals is vars(dist.distributed_c10d) else None
    if type(op) is dist.ReduceOp.RedOpType:
        return op.name, None
    if type(op) is dist.ReduceOp:
        kind, factor = cast("tuple[Any, Any]", op.__getstate__())
        return REDUCE_OPS[int(kind)], factor
    return REDUCE_OPS[boxed.op()] if hasattr(boxed, "op") else "", None


def differs_on_gloo(op: str, factor: Any, dtype: torch.dtype) -> bool:
    """Whether `Reductions.start` must do this reduction. Raises where NCCL would."""
    if op in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{op} with NCCL {LABEL}")
    if op == "AVG" and dtype == torch.bool:
        raise TypeError(f"Cannot use ReduceOp.AVG with boolean inputs {LABEL}")
    if op == "PREMUL_SUM":
        return dtype in _FLOATS and factor is not None
    is_or = op == "SUM" and dtype == torch.bool
    return is_or or (op == "AVG" and dtype in _INTEGERS) or (op != "" and dtype in FLOAT8)
