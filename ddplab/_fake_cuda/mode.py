"""Sees every call of torch's, runs it on the CPU, and marks where its results would be.

autocast and GradScaler are on, as on a GPU, but the arithmetic stays in float32.

Half precision is slow on most CPUs. torch.compile runs its function eagerly, since it could not
trace the hooks that pretend that there are GPUs.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ddplab._fake_cuda import tensors
from ddplab._fake_cuda.callers import Caller, believes, caller
from ddplab._fake_cuda.marks import PROBABLY_CPU, Mark, Marks, holder, tensors_in
from ddplab._fake_cuda.random_numbers import GpuGenerator
from ddplab._fake_cuda.refusals import Operation, Refusals, operation_of
from ddplab._fake_cuda.tensors import QUESTIONS, answer, pin
from ddplab._record import private
from ddplab._record.patching import patch

_HALVES = (torch.float16, torch.bfloat16)


def install_mixed_precision() -> None:
    patch(private.HAS_NO_AMP)(lambda original: False)

    @patch("torch:compile")
    def compile_(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        torch.compiler.set_stance("force_eager")
        return original(*args, **kwargs)


def as_autocast_allows(
    operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Under autocast, a layer in half precision takes float32, and the other way round."""
    if not torch.is_autocast_enabled("cuda") or operation.is_in_place or "out" in kwargs:
        return args, kwargs
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if len(dtypes) < 2 or operation.name == "batch_norm":  # It updates its statistics in place.
        return args, kwargs

    def widen(value: object) -> object:
        return (
            value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALVES else value
        )

    return tuple(map(widen, args)), {name: widen(value) for name, value in kwargs.items()}


Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_FROM_DATA = ("tensor", "as_tensor", "asarray")
_WITH_LENGTHS = ("pack_padded_sequence", "pad_packed_sequence")  # Lengths stay on the CPU.


class SimulatedGpus(TorchFunctionMode):
    def __init__(self, marks: Marks, refusals: Refusals, generator: GpuGenerator) -> None:
        self._marks, self._refusals, self._generator = marks, refusals, generator

    def install(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

        # A mode belongs to one thread, and is off inside a call that it handles, such as
        # backward(). So enter it again in each new thread, and for the hooks of a backward pass.
        @patch(private.RUN_THREAD, private.RUN_BACKWARD)
        def run(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self in private.get(private.MODES)():
                return original(*args, **kwargs)
            with self:
                return original(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        frame, kwargs = sys._getframe(1), dict(kwargs or {})
        while frame.f_code.co_name == "__torch_function__" and frame.f_back:  # another mode's
            frame = frame.f_back
        who = caller(frame)
        if who is Caller.DDPLAB:
            return func(*args, **kwargs)
        operation, marks = operation_of(func), self._marks
        tensors = tensors_in(*args, *kwargs.values())
        if who is Caller.SHARDING:
            self._forget_the_cpu(tensors)
        if func in QUESTIONS or (operation.name == "type" and len(args) + len(kwargs) == 1):
            return answer(marks, func, args, kwargs, for_believer=believes(frame))
        if who in (Caller.BELIEVER, Caller.LAYER):
            if operation.name in ("numpy", "array") and not kwargs.get("force"):
                self._refusals.check_numpy(args[0])
            self._refusals.check(operation, args, tensors)

        is_pinned = kwargs.pop("pin_memory", False)
        func, args, target = self._take_the_device_out(operation, func, args, kwargs, who)
        mark = target or self._follow(operation, tensors)
        if who is Caller.BELIEVER and mark and kwargs.get("generator"):
            self._refusals.check_generator(operation.name, kwargs["generator"], mark)
        if operation.name == "pack_padded_sequence":
            self._refusals.check_lengths(args[1])
        if operation.wants_one_device and not operation.is_pointwise:
            args, kwargs = as_autocast_allows(operation, args, kwargs, tensors)
        if operation.is_random and mark and mark.is_gpu:
            with self._generator.in_place_of_the_cpus(), _kernel_for(operation, tensors):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)

        if is_pinned:
            pin(result)
        if operation.name in _WITH_LENGTHS:
            marks.put_if_new(result[1], PROBABLY_CPU)
        if target and isinstance(result, torch.Tensor):
            return self._moved(result, target, operation, tensors)
        if mark:
            for tensor in tensors_in(result):
                marks.put_if_new(tensor, mark)
        return result

    def _forget_the_cpu(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if self._marks.of(tensor).is_surely_cpu:
                self._marks.put(tensor, None)

    def _take_the_device_out(
        self, operation: Operation, func: Any, args: Args, kwargs: Kwargs, who: Caller
    ) -> tuple[Any, Args, Mark | None]:
        """The same call for the CPU, and the device that it named, if any."""
        marks, name = self._marks, operation.name

        def meaning(device: object) -> Mark | None:
            mark = marks.meaning(device, by_believer=who is Caller.BELIEVER)
            is_its_gpu = who is Caller.SHARDING and mark == PROBABLY_CPU and name != "cpu"
            return marks.guess() if is_its_gpu else mark

        if func in (torch.Tensor.cuda, torch.Tensor.cpu):
            device = args[1] if args[1:] else kwargs.pop("device", None)
            kwargs.pop("non_blocking", None)
            return torch.Tensor.cpu, args[:1], meaning(name if device is None else device)
        if name in ("to", "type_as") and args[1:] and isinstance(args[1], torch.Tensor):
            return func, args, marks.of(args[1]) if args[1].is_cpu else None
        if name == "to" and args[1:] and (target := meaning(args[1])):
            return func, (args[0], "cpu", *args[2:]), target
        if name == "type" and args[1:] and (legacy := tensors.meaning_of_type(args[1])):
            return func, (args[0], legacy.dtype, *args[2:]), meaning(legacy.device)

        device = kwargs.get("device")
        if device is None and operation.is_factory:
            device = tensors.default_device()
            is_a_copy = name in _FROM_DATA and args and isinstance(args[0], torch.Tensor)
            if device is None and not is_a_copy:
                return func, args, meaning("cpu")
        if device is not None and (target := meaning(device)):
            kwargs["device"] = "cpu"
            return func, args, target
        return func, args, None

    def _follow(self, operation: Operation, tensors: list[torch.Tensor]) -> Mark | None:
        """The mark for the results of a call that names no device, judged by its inputs."""
        if not tensors:  # as in normal(0, 1, size)
            return PROBABLY_CPU if operation.is_random else None
        if len(tensors) == 1 or operation.name == "getitem" or operation.is_in_place:
            return self._marks.of(tensors[0])
        marks = [self._marks.of(tensor) for tensor in tensors]
        if not any(mark.is_gpu for mark in marks):
            return marks[0] if all(mark.is_certain for mark in marks) else PROBABLY_CPU
        surest = max((mark for mark in marks if mark.is_gpu), key=lambda mark: mark.is_certain)
        # A function that accepts CPU and GPU tensors together may return some results on the CPU.
        is_known = operation.wants_one_device or all(mark == surest for mark in marks)
        return surest if is_known else surest.doubted()

    def _moved(
        self, result: torch.Tensor, target: Mark, operation: Operation, given: list[torch.Tensor]
    ) -> torch.Tensor:
        """Between devices a tensor is copied, and so stops sharing memory with its source."""
        marks = self._marks
        if not result.is_cpu:
            return result
        if given and holder(result) is holder(given[0]):
            source = marks.of(result)
            if source.gpu == target.gpu:
                return result
            if source.is_gpu and target.is_gpu and not (source.is_certain and target.is_certain):
                return result
            result = result.clone()
        elif operation.name in ("as_tensor", "asarray") and target.is_gpu:
            result = result.clone()  # It may lie in a NumPy array's memory.
        marks.put(result, target)
        return result


@contextlib.contextmanager
def _kernel_for(operation: Operation, tensors: list[torch.Tensor]) -> Iterator[None]:
    """DTensor knows how to shard the GPU's fused attention, but not the CPU's."""
    if operation.name == "scaled_dot_product_attention" and hasattr(tensors[0], "device_mesh"):
        from torch.distributed.tensor.experimental import implicit_replication

        with sdpa_kernel(SDPBackend.MATH), implicit_replication():  # of the causal mask
            yield
    else:
        yield
