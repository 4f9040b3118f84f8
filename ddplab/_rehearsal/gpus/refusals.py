"""What CUDA and NCCL refuse, in their words. We refuse only where both devices are certain."""

import torch

from ddplab._record.sources import Sources
from ddplab._rehearsal.gpus.marks import Mark, Marks, tensors_in
from ddplab._rehearsal.gpus.operations import Operation
from ddplab._trace.events import Misplaced, Misuse

LABEL = "(raised by ddplab's pretend GPUs)"
_TWO_DEVICES = "Expected all tensors to be on the same device, but found at least two devices"
_ATTRIBUTE = "ddplab_misplaced"


class Refusals:
    def __init__(self, marks: Marks, sources: Sources, *, is_on: bool) -> None:
        self._marks, self._sources, self._is_on = marks, sources, is_on

    def check(
        self, operation: Operation, args: tuple[object, ...], tensors: list[torch.Tensor]
    ) -> None:
        if operation.wants_one_device and len(tensors) > 1:
            self._check_mixture(operation, tensors)
        elif operation.name in ("getitem", "setitem"):
            self._check_indices(tensors[0], tensors_in(args[1]))

    def check_lengths(self, lengths: torch.Tensor) -> None:
        if (mark := self._marks.of(lengths)).is_surely_gpu:
            message = f"'lengths' argument should be a 1D CPU int64 tensor, but got cuda:{mark.gpu}"
            self._refuse(RuntimeError, message, "lengths", "pack_padded_sequence", mark)

    def check_generator(self, name: str, generator: torch.Generator, result: Mark) -> None:
        found, expected = generator.device.type, "cuda" if result.is_gpu else "cpu"
        if result.is_certain and found != expected:
            message = f"Expected a '{expected}' device type for generator but found '{found}'"
            self._refuse(RuntimeError, message, "generator", name, result._replace(made=()))

    def check_numpy(self, tensor: torch.Tensor) -> None:
        if (mark := self._marks.of(tensor)).is_surely_gpu:
            message = (
                f"can't convert cuda:{mark.gpu} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
            self._refuse(TypeError, message, "numpy", "numpy", mark)

    def check_nccl(self, name: str, tensors: list[torch.Tensor]) -> None:
        for mark in map(self._marks.of, tensors):
            if mark.is_surely_cpu:
                message = "No backend type associated with device type cpu"
                self._refuse(RuntimeError, message, "nccl", name, mark)

    def check_device_ids(self, parameters: list[torch.Tensor], device_ids: object) -> None:
        for mark in map(self._marks.of, parameters):
            if mark.is_surely_cpu:
                message = (
                    "DistributedDataParallel device_ids and output_device arguments only work with "
                    "single-device/multiple-device GPU modules or CPU modules, but got device_ids "
                    f"{device_ids} and module parameters on the CPU."
                )
                self._refuse(ValueError, message, "model", "DistributedDataParallel", mark)

    def _check_mixture(self, operation: Operation, tensors: list[torch.Tensor]) -> None:
        marks = [self._marks.of(tensor) for tensor in tensors]
        gpu = next((mark.gpu for mark in marks if mark.is_surely_gpu), None)
        if gpu is None:
            return
        for place, (tensor, mark) in enumerate(zip(tensors, marks, strict=True)):
            if mark.is_surely_gpu and mark.gpu != gpu:
                message = f"{_TWO_DEVICES}, cuda:{gpu} and cuda:{mark.gpu}!"
                self._refuse(RuntimeError, message, "two GPUs", operation.name, mark)
            # CUDA reads a CPU scalar as a number, but cannot write to it or stack it.
            needs_memory = (operation.is_in_place and place == 0) or operation.name == "stack"
            if mark.is_surely_cpu and tensor.numel() and (tensor.dim() or needs_memory):
                message = f"{_TWO_DEVICES}, cuda:{gpu} and cpu!"
                self._refuse(RuntimeError, message, "mixture", operation.name, mark)

    def _check_indices(self, tensor: torch.Tensor, indices: list[torch.Tensor]) -> None:
        mark = self._marks.of(tensor)
        if mark.is_surely_cpu and any(i.dim() and self._marks.of(i).is_surely_gpu for i in indices):
            message = (
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
            self._refuse(RuntimeError, message, "indices", "indexing", mark)

    def _refuse(
        self, kind: type[Exception], message: str, how: Misuse, name: str, mark: Mark
    ) -> None:
        if self._is_on:
            error = kind(f"{message} {LABEL}")
            here, made = self._sources.here(), self._sources.stack(mark.made)
            setattr(error, _ATTRIBUTE, Misplaced(how, name, here, made))
            raise error


def behind(error: BaseException | None) -> Misplaced | None:
    """The refusal that led to an exception. torchmetrics, for one, raises its own in its place."""
    seen = set()
    while error is not None and id(error) not in seen:
        if hasattr(error, _ATTRIBUTE):
            found: Misplaced = getattr(error, _ATTRIBUTE)
            return found
        seen.add(id(error))
        error = error.__cause__
    return None
