"""Runs a call that is meant for NCCL on gloo, with NCCL's result or NCCL's error.

| Call | NCCL | gloo |
|---|---|---|
| AVG of integers | Sums them, then divides and rounds towards zero | Refuses |
| SUM of bools | Takes the maximum, which is a logical or | Adds the bytes |
| PREMUL_SUM of floats | Multiplies each rank's tensor by a factor, then sums | Refuses |
| Any reduction of float8 | Accepts e4m3fn and e5m2 | Refuses |
| Reduce-scatter | Counts elements, and has a future | Checks shapes, and has no future |
| Lists of different sizes in all_gather or all_to_all | Accepts | Refuses |
| Send or receive | Ignores the tag, and accepts a transposed tensor | Does neither |
| All that `_refuse` lists, and the bitwise reductions | Refuses | Accepts |

The sources are the operators and `getNcclReduceOp` in PyTorch's ProcessGroupNCCL.cpp, the table of
dtypes in its NCCLUtils.hpp, and `FuncSumPostDiv` in NCCL's reduce_kernel.h.
tests/rehearsal/rules.py has an example of each row, which can also run on real GPUs.
"""

import functools
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ddplab._fake_cuda.futures import Futures
from ddplab._fake_cuda.handles import Handles
from ddplab._fake_cuda.marks import tensor_arguments
from ddplab._fake_cuda.refusals import LABEL, NotSimulatedError
from ddplab._record import private
from ddplab._record.operators import REDUCE_OPS, has_gaps, in_memory_order

Given = dict[str, Any]  # an operator's arguments, by name

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_SENT_AS_BYTES = (*_FLOAT8, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
_UNKNOWN_TO_NCCL = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
# The operators of these collectives return their tensors and a Work handle. The operators of the
# other collectives that we emulate return only the handle.
_ALSO_RETURN_TENSORS = (
    *("all_reduce", "reduce_scatter", "reduce_scatter_tensor", "all_gather", "all_to_all"),
)
# The arguments that ProcessGroupNCCL wants contiguous.
_CONTIGUOUS = {
    "all_reduce": ("tensors",),
    "broadcast": ("tensors",),
    "reduce": ("tensors",),
    "all_gather": ("input_tensors",),
    "all_gather_into_tensor": ("output_tensor", "input_tensor"),
    "reduce_scatter": ("output_tensors",),
    "all_to_all_single": ("output", "input"),
    # NCCL does not always check these two, but is reported to give wrong numbers.
    "reduce_scatter_tensor": ("output_tensor", "input_tensor"),
}
# In these arguments a transposed tensor can work, but one with gaps cannot.
_WITHOUT_GAPS = {
    "gather": ("input_tensors",),
    "scatter": ("output_tensors",),
    "all_to_all": ("output_tensors", "input_tensors"),
}


class Collectives:
    def __init__(self, futures: Futures) -> None:
        self._handles = Handles(futures)

    def adapt(
        self, name: str, group: Any, given: Given, operator: Any, caller: FrameType
    ) -> Callable[[], Any]:
        """Raise NCCL's error for a call, or return a function that starts the call on gloo."""
        _refuse(name, group, given)
        if name in ("send", "recv"):
            given["tag"] = 0  # The recorder reads `given` after us, so it ignores the tag too.
            return functools.partial(self._message, given, operator)
        args = list(given.values())
        if "reduce_op" in given:
            op, factor = _op_and_factor(given["reduce_op"], caller)
            is_special = _differs_on_gloo(op, factor, tensor_arguments(*args)[0].dtype)
            if is_special or (name.startswith("reduce_scatter") and op not in ("", "PREMUL_SUM")):
                return functools.partial(self._reduce, name, group, given, op, factor)
            return functools.partial(self._as_it_is, given, operator, args)
        is_uneven = name == "all_gather" and len({part.numel() for part in args[0][0]}) > 1
        # In all_to_all, a rank cannot tell from its own lists whether another rank's are uneven.
        if is_uneven or name == "all_to_all":
            return functools.partial(self._exchange, name, group, given)
        args = _float8_as_bytes(args)
        args[:2] = _shaped_for_gloo(name, group.size(), *args[:2])
        return functools.partial(self._as_it_is, given, operator, args)

    def _as_it_is(self, given: Given, operator: Any, args: list[Any]) -> Any:
        result = operator(*args)
        if result is not None and given.get("async_op", True):
            work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            self._handles.add_plain(work, tensor_arguments(next(iter(given.values()))))
        return result

    def _message(self, given: Given, operator: Any) -> Any:
        tensors, *others = given.values()
        boxed = operator(_float8_as_bytes([in_memory_order(t) for t in tensors]), *others)
        self._handles.add_message(dist.Work.unbox(boxed), tensors)
        return boxed

    def _reduce(self, name: str, group: Any, given: Given, op: str, factor: Any) -> Any:
        """Do any reduction as one all_reduce of a copy, from which each rank takes its share."""
        first, second = list(given.values())[:2]
        is_scattered = name.startswith("reduce_scatter")
        outputs = tensor_arguments(first)
        inputs = tensor_arguments(second if is_scattered else first)
        dtype, size, rank = inputs[0].dtype, group.size(), group.rank()
        copy = _joined(inputs)
        copy = copy.float() if dtype in _FLOAT8 else copy
        if op == "PREMUL_SUM":
            copy *= factor
        shares = copy.split([tensor.numel() for tensor in inputs])  # These views get the result.
        if name == "reduce_scatter":  # It takes a list of pieces, whose lengths may differ.
            shares = shares[rank : rank + 1]
        elif is_scattered:
            shares = [share.tensor_split(size)[rank] for share in shares]
        pairs = [(out, share.view(out.shape)) for out, share in zip(outputs, shares, strict=True)]

        def last_step() -> None:
            if op == "AVG":
                copy.div_(size, rounding_mode="trunc" if dtype in _INTEGERS else None)
            if given.get("root_rank", rank) == rank:
                _write(pairs)

        on_gloo = "SUM" if op in ("AVG", "PREMUL_SUM") else op
        on_gloo = "MAX" if (on_gloo, dtype) == ("SUM", torch.bool) else on_gloo
        work = _gloo(group).allreduce([copy], getattr(dist.ReduceOp, on_gloo))
        return self._started(name, given, work, last_step)

    def _exchange(self, name: str, group: Any, given: Given) -> Any:
        """Send each rank its piece with gloo's all_to_all_single, which allows any sizes."""
        outputs, inputs = map(tensor_arguments, list(given.values())[:2])
        inputs = inputs * group.size() if name == "all_gather" else inputs
        sends, expects = ([t.numel() for t in tensors] for tensors in (inputs, outputs))
        sent = _joined(inputs)
        received = sent.new_empty(sum(expects))
        pieces = zip(outputs, received.split(expects), strict=True)
        pairs = [(output, piece.view(output.shape)) for output, piece in pieces]
        work = _gloo(group).alltoall_base(*_float8_as_bytes([received, sent]), expects, sends)
        return self._started(name, given, work, lambda: _write(pairs))

    def _started(self, name: str, given: Given, work: Any, last_step: Callable[[], None]) -> Any:
        """What torch's operator for the collective `name` would return."""
        first, is_async = next(iter(given.values())), given.get("async_op", True)
        self._handles.add_collective(work, tensor_arguments(first), last_step, is_async)
        return (first, work.boxed()) if name in _ALSO_RETURN_TENSORS else work.boxed()


def _gloo(group: Any) -> Any:
    """A call on the backend itself does not pass the dispatcher, so it is not recorded again."""
    return private.get(private.BACKEND_OF)(group, torch.device("cpu"))


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _write(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for output, result in pairs:
        output.data.copy_(result)  # With `.data`, autograd does not count this as a change.


def _refuse(name: str, group: Any, given: Given) -> None:
    """Raise the error that ProcessGroupNCCL raises for these arguments, if there is one."""
    first, second = map(tensor_arguments, list(given.values())[:2])
    if name == "recv" and "src" not in given:
        raise NotImplementedError(f"ProcessGroupNCCL does not support recvAnysource {LABEL}")
    if "output_lists" in given:
        raise NotImplementedError(f"ProcessGroupNCCL does not support allgather_coalesced {LABEL}")
    if name == "all_reduce" and first[0].is_sparse:
        raise RuntimeError(f"NCCL does not support all_reduce with sparse tensors. {LABEL}")
    if first and first[0].dtype in _UNKNOWN_TO_NCCL:
        message = "Input tensor data type is not supported for NCCL process group"
        raise TypeError(f"{message}: {first[0].dtype} {LABEL}")
    ordered, dense = (
        tensor_arguments(*map(given.get, table.get(name, ())))
        for table in (_CONTIGUOUS, _WITHOUT_GAPS)
    )
    if not all(map(_is_contiguous, ordered)) or any(map(has_gaps, dense)):
        raise ValueError(f"Tensors must be contiguous {LABEL}")
    if name in ("send", "recv"):
        if has_gaps(first[0]):
            raise ValueError(f"Tensors for P2P must be non-overlapping and dense {LABEL}")
        if given.get("dst", given.get("src")) == group.rank():
            raise NotSimulatedError("gloo cannot send a message from a rank to itself")
    if name == "reduce_scatter_tensor":
        if first[0].dtype != second[0].dtype:
            raise TypeError(f"input tensor must be the same type as the output tensor. {LABEL}")
        if first[0].numel() * group.size() != second[0].numel():
            message = "input tensor must be the same size as output size times world size"
            raise ValueError(f"{message} {LABEL}")
    # NCCL may not check this, but it cannot give a right result either.
    if name in ("all_gather", "all_to_all", "reduce_scatter"):
        lists = {"all_gather": [first], "reduce_scatter": [second]}.get(name, [first, second])
        if any(len(pieces) != group.size() for pieces in lists):
            raise ValueError(f"{name} needs a list with one tensor for each rank {LABEL}")


def _is_contiguous(tensor: Tensor) -> bool:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=one) for one in formats)


def _float8_as_bytes(value: Any) -> Any:
    """NCCL can send float8 tensors. gloo cannot, but it can send the same memory as bytes."""
    if isinstance(value, list):
        return [_float8_as_bytes(part) for part in value]
    is_float8 = isinstance(value, torch.Tensor) and value.dtype in _SENT_AS_BYTES
    return value.view(torch.uint8) if is_float8 else value


def _shaped_for_gloo(op: str, size: int, output: Any, input: Any) -> tuple[Any, Any]:
    """Reshape a call's tensors for gloo, which checks shapes where NCCL only counts elements."""
    if op == "all_gather_into_tensor" and output.numel() == size * input.numel():
        return in_memory_order(output).view(-1), in_memory_order(input).view(-1)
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
    """Whether gloo lacks this reduction, or has another result. Raises where NCCL would."""
    if op in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{op} with NCCL {LABEL}")
    if op == "AVG" and dtype == torch.bool:
        raise TypeError(f"Cannot use ReduceOp.AVG with boolean inputs {LABEL}")
    if op == "PREMUL_SUM":
        return dtype in _FLOATS and factor is not None
    is_or = op == "SUM" and dtype == torch.bool
    return is_or or (op == "AVG" and dtype in _INTEGERS) or (op != "" and dtype in _FLOAT8)
