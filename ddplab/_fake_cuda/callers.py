"""Classifies the code that calls into torch.

A *believer* is code that is told that there are GPUs: the user's and its libraries'. Most of torch
is told the truth. The caller's role also decides whether a "cpu" that it names is taken as certain.
"""

import enum
import functools
import os
import sys
from collections.abc import Mapping
from types import FrameType, ModuleType
from typing import Any

import torch

from ddplab._trace.user_files import PACKAGE, library_of


class Caller(enum.Enum):
    BELIEVER = enum.auto()  # the user's code, or a library's: it does what it would do on a GPU
    LAYER = enum.auto()  # torch's layers and optimizers, which move no tensor by themselves
    SHARDING = enum.auto()  # FSDP, DTensor and the like, which would move tensors to the GPU
    TORCH = enum.auto()  # the rest of torch. When it says "cpu", it may be for lack of a GPU.
    DDPLAB = enum.auto()  # our recorder, which only looks
    MESSENGER = enum.auto()  # it acts for its own caller, as Module.to() does


_TORCH = os.path.dirname(torch.__file__) + os.sep
_MESSENGERS = (
    *("nn/modules/", "nn/functional.py", "nn/parameter.py", "nn/init.py", "functional.py"),
    *("overrides.py", "_tensor.py", "_jit_internal.py", "utils/_device.py", "utils/_contextlib.py"),
)
_TORCHS_BELIEVERS = (
    "SyncBatchNorm.forward",  # It refuses to run anywhere else.
    "DistributedDataParallel._check_comm_hook",  # It wants NCCL for the bfloat16 hooks.
    "PackedSequence.is_cuda",
    "get_default_device.<locals>._get_device_with_index",
)
_answers: dict[ModuleType, dict[str, object]] = {}


def believes(frame: FrameType) -> bool:
    return _own_role(frame.f_code.co_filename, frame.f_code.co_qualname) is Caller.BELIEVER


def caller(frame: FrameType | None) -> Caller:
    """The first from this frame outwards that is no messenger."""
    while frame is not None:
        role = _own_role(frame.f_code.co_filename, frame.f_code.co_qualname)
        if role is not Caller.MESSENGER:
            return role
        frame = frame.f_back
    return Caller.TORCH


@functools.cache
def _own_role(file: str, function: str) -> Caller:
    if file.startswith(_TORCH):
        return _role_in_torch(file.removeprefix(_TORCH).replace(os.sep, "/"), function)
    if file.startswith(PACKAGE + "_") and not file.startswith(PACKAGE + "_fake_cuda"):
        return Caller.DDPLAB
    if file == "<string>":  # as under `python -c`
        return Caller.BELIEVER
    others = {"Python": Caller.MESSENGER, "torch": Caller.TORCH}  # code that torch generated
    return others.get(library_of(file), Caller.BELIEVER)


def _role_in_torch(file: str, function: str) -> Caller:
    if function in _TORCHS_BELIEVERS:
        return Caller.BELIEVER
    if file.startswith("optim/") or (
        file.startswith("nn/modules/") and function.endswith(".forward")
    ):
        return Caller.LAYER
    if file.startswith(_MESSENGERS):
        return Caller.MESSENGER
    is_in_a_subpackage = file.count("/") > 1
    return (
        Caller.SHARDING if file.startswith("distributed/") and is_in_a_subpackage else Caller.TORCH
    )


def show_believers(module: ModuleType, answers: Mapping[str, object]) -> None:
    """Give a module other attributes for believers than for torch."""

    if module not in _answers:
        module.__class__ = type("TwoFaced", (_TwoFaced, type(module)), {})
    _answers.setdefault(module, {}).update(answers)


class _TwoFaced(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        if name in _answers.get(self, ()) and believes(sys._getframe(1)):
            return _answers[self][name]
        return super().__getattribute__(name)
