"""Decides, from the calling frame, whether some code is told about the simulated GPUs.

`torch.cuda.is_available()` must return True to the user's script and to libraries such as
Lightning. We call that code "the program". The same function must return False inside torch, or
torch would try to run CUDA kernels.

The caller also decides how much the word "cpu" proves. If the program asks for the CPU, it would do
so on a cluster too. If torch asks for the CPU, that may be only because it sees no GPU.
"""

import enum
import functools
import os
from collections.abc import Mapping
from types import FrameType, ModuleType

import torch

from ddplab._record.cpython import override_for_callers
from ddplab._trace.user_files import PACKAGE, library_of


class Caller(enum.Enum):
    PROGRAM = enum.auto()  # the user's code and its libraries, which are told about the GPUs
    LAYER = enum.auto()  # torch's layers and optimizers, which use tensors where they find them
    SHARDING = enum.auto()  # FSDP, DTensor and the like, which would move tensors to the GPU
    TORCH = enum.auto()  # the rest of torch
    DDPLAB = enum.auto()  # the rest of ddplab, such as the recorder, which sees the real tensors
    PASS_THROUGH = enum.auto()  # code such as Module.to(), which only does what its caller asks


_TORCH = os.path.dirname(torch.__file__) + os.sep
_PASS_THROUGH_FILES = (
    *("nn/modules/", "nn/functional.py", "nn/parameter.py", "nn/init.py", "functional.py"),
    *("overrides.py", "_tensor.py", "_jit_internal.py", "utils/_device.py", "utils/_contextlib.py"),
)
# These functions of torch are told about the GPUs, as if they were part of the program.
_TORCH_FUNCTIONS_THAT_SEE_GPUS = (
    "SyncBatchNorm.forward",  # It raises an error for an input on the CPU.
    "DistributedDataParallel._check_comm_hook",  # It wants NCCL for the bfloat16 hooks.
    "PackedSequence.is_cuda",
    "get_default_device.<locals>._get_device_with_index",
)
_overrides: dict[ModuleType, dict[str, object]] = {}


def sees_gpus(frame: FrameType) -> bool:
    """Whether the code in this frame is told about the simulated GPUs."""
    return _role_of(frame.f_code.co_filename, frame.f_code.co_qualname) is Caller.PROGRAM


def caller(frame: FrameType | None) -> Caller:
    """Who is responsible for a call: the innermost frame whose role is not PASS_THROUGH."""
    while frame is not None:
        role = _role_of(frame.f_code.co_filename, frame.f_code.co_qualname)
        if role is not Caller.PASS_THROUGH:
            return role
        frame = frame.f_back
    return Caller.TORCH


@functools.cache
def _role_of(file: str, function: str) -> Caller:
    if file.startswith(_TORCH):
        return _role_in_torch(file.removeprefix(_TORCH).replace(os.sep, "/"), function)
    if file.startswith(PACKAGE + "_") and not file.startswith(PACKAGE + "_fake_cuda"):
        return Caller.DDPLAB
    if file == "<string>":  # The code comes from exec() or `python -c`.
        return Caller.PROGRAM
    # "Python" is the standard library. "torch" here is code that torch has generated elsewhere.
    others = {"Python": Caller.PASS_THROUGH, "torch": Caller.TORCH}
    return others.get(library_of(file), Caller.PROGRAM)


def _role_in_torch(file: str, function: str) -> Caller:
    if function in _TORCH_FUNCTIONS_THAT_SEE_GPUS:
        return Caller.PROGRAM
    if file.startswith("optim/") or (
        file.startswith("nn/modules/") and function.endswith(".forward")
    ):
        return Caller.LAYER
    if file.startswith(_PASS_THROUGH_FILES):
        return Caller.PASS_THROUGH
    is_in_a_subpackage = file.count("/") > 1
    return (
        Caller.SHARDING if file.startswith("distributed/") and is_in_a_subpackage else Caller.TORCH
    )


def override_for_program(module: ModuleType, attributes: Mapping[str, object]) -> None:
    """Show the program these attributes of a module, while torch still sees the real ones."""
    if module not in _overrides:
        _overrides[module] = {}
        override_for_callers(module, _overrides[module], applies_to=sees_gpus)
    _overrides[module].update(attributes)
