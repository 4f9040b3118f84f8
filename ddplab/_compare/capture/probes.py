"""Disturbs one thing in a repeated run, to show which reported numbers depend on that thing.

We cannot tell from a line such as "epoch 3: 0.412 0.87 12.5" what its numbers mean. But we can
measure it. If the clock is changed, 12.5 changes, so it is a duration. If noise is added to the
model's outputs during the evaluation, 0.87 changes, so it is a result. If noise is added during
rank 0's training passes, 0.412 changes, so it is a training loss.
"""

import datetime
import functools
import os
import random
import sys
import time
from types import FrameType
from typing import Any

import numpy as np
import torch

from ddplab._compare.capture.context import Context
from ddplab._compare.capture.forwards import Forward, ForwardHooks
from ddplab._compare.capture.steps import OptimizerHooks
from ddplab._compare.records import Probe
from ddplab._record import cpython
from ddplab._record.patching import patch

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
# Distorted clocks run slowly. If they ran fast, a job with a time limit would end early.
_CLOCK_SPEED = 1 / 3
_JUMP_SECONDS = 3671.3  # This changes the hours, the minutes and the seconds of a duration.
_OTHER_TIME_ZONE = "UTC+23:37:29"  # This changes every field of a time of day, and the date.
_BALLAST_BYTES = 64 << 20
_ballast: list[bytes] = []


def apply(context: Context, forwards: ForwardHooks, optimizers: OptimizerHooks) -> None:
    rerun = context.config.rerun
    if rerun.clocks != "real":
        _distort_clocks(context, _JUMP_SECONDS if rerun.clocks == "jumping" else 0)
    if rerun.probe is None:
        return
    if rerun.probe.influence == "machine":
        _ballast.append(b"1" * _BALLAST_BYTES)  # A report of the memory in use must change too.
    elif rerun.probe.influence == "chance":
        shift = functools.partial(_shift_generators, rerun.probe.generators)
        forwards.before_forward.append(shift)
        optimizers.after_step.append(shift)
    else:
        noise = torch.Generator().manual_seed(1000 * rerun.probe.seed + context.rank)
        forwards.disturb = functools.partial(_add_noise, rerun.probe, context.rank, noise)


def _add_noise(
    probe: Probe, rank: int, noise: torch.Generator, forward: Forward, outputs: list[torch.Tensor]
) -> None:
    """Replace most of a layer's outputs with noise of the same size, if the probe is about them."""
    training = "others' training" if rank else "rank 0's training"
    if probe.influence != ("evaluation" if forward.site in probe.evaluation_sites else training):
        return
    for data in (tensor.data for tensor in outputs if _is_a_new_tensor(tensor)):
        size = data.float().square().mean().sqrt().item() or 1.0
        data.mul_(0.3).add_(torch.randn(data.shape, generator=noise).to(data), alpha=size)


def _is_a_new_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor can safely be changed in place.

    It must not be a parameter or a view of one, and its elements must not share memory.
    """
    base = getattr(tensor, "_base", None)
    is_shared = isinstance(tensor, torch.nn.Parameter) or isinstance(base, torch.nn.Parameter)
    return not is_shared and tensor.numel() > 0 and 0 not in tensor.stride()


def _shift_generators(names: frozenset[str]) -> None:
    """Draw a number from these default generators, so that the job's later numbers change."""
    if "torch" in names:
        torch.rand(1)
        if torch.cuda.is_initialized():
            torch.rand(1, device="cuda")
    if "numpy" in names:
        np.random.rand()
    if "random" in names:
        random.random()


def _distort_clocks(context: Context, jump_seconds: float) -> None:
    """Make the clocks give other readings, but only to the user's own code.

    A duration with few digits, such as "0.3", could otherwise be equal in two runs by chance. It
    would then look like a repeatable result. Libraries keep the real clocks for their timeouts.
    """
    jumps = 0

    def is_users(caller: FrameType) -> bool:
        return context.recorder.sources.is_users(caller.f_code.co_filename)

    def error(seconds_since_start: float, caller: FrameType) -> float:
        nonlocal jumps
        if not is_users(caller):
            return 0
        jumps += 1
        return (_CLOCK_SPEED - 1) * seconds_since_start + jumps * jump_seconds

    def read(start: float, ticks_per_second: int, original: Any) -> Any:
        now = original()
        seconds = error((now - start) / ticks_per_second, sys._getframe(2))
        return now + type(now)(seconds * ticks_per_second)

    for name in _CLOCKS:
        for function, ticks_per_second in ((name, 1), (f"{name}_ns", 10**9)):
            start = getattr(time, function)()
            patch(f"time:{function}")(functools.partial(read, start, ticks_per_second))

    # `datetime` reads the clock in C, and its class cannot be patched. So the user's code gets a
    # subclass. Libraries must get the real class, since compiled ones such as pandas would crash.
    real, began = datetime.datetime, time.time()

    class AnyDatetime(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

    class Datetime(datetime.datetime, metaclass=AnyDatetime):
        @classmethod
        def now(cls, tz: Any = None) -> Any:
            seconds = error(time.time() - began, sys._getframe(1))
            return real.now(tz) + datetime.timedelta(seconds=seconds)

    cpython.override_for_callers(datetime, {"datetime": Datetime}, is_users)
    if hasattr(time, "tzset"):
        os.environ["TZ"] = _OTHER_TIME_ZONE
        time.tzset()
