"""Removes from both runs what would make even a correct job differ, such as dropout.

In a rerun, the job's own code reads other clocks, so that each duration that it prints changes.

A duration with few digits may otherwise be the same in two runs, and be taken for a result.
"""

import functools
import random
import sys
import time
from typing import Any

import numpy as np
import torch

from ddplab._compare.capture.context import Context, random_state
from ddplab._compare.capture.forwards import Forwards
from ddplab._compare.capture.steps import Steps
from ddplab._compare.records import SEED, Clocks
from ddplab._record.patching import patch

_NAMES = ("time", "perf_counter", "monotonic", "process_time")
_PACE = 1 / 3  # Not faster, or a job with a time budget would end early.


def distort_clocks(context: Context, clocks: Clocks) -> None:
    leaps = 0

    def read(start: float, second: int, original: Any) -> Any:
        nonlocal leaps
        now = original()
        if not context.recorder.sources.is_users(sys._getframe(2).f_code.co_filename):
            return now
        if context.account.count in clocks.steps:
            leaps += 1
            context.account.has_leapt = True
        return start + type(now)(_PACE * (now - start) + leaps * clocks.leap * second)

    for name in _NAMES:
        for whole_name, second in ((name, 1), (f"{name}_ns", 10**9)):
            start = getattr(time, whole_name)()
            patch(f"time:{whole_name}")(functools.partial(read, start, second))


_FUNCTIONAL = "torch.nn.functional:"
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_DROPOUT_OFF = "switched dropout off"
_LOSS_SCALE = 256.0


def make(context: Context, forwards: Forwards, steps: Steps) -> None:
    # Each rank gets its own seed by default, because unseeded ranks differ on a cluster too, and
    # that may be the bug. One process gets rank 0's.
    seed = _seed(context)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    _switch_dropout_off(context, steps)
    _watch_batchnorm(context, forwards)
    _hold_the_loss_scale(context)
    _do_not_compile(context)
    if context.part.rerun.clocks:
        distort_clocks(context, context.part.rerun.clocks)


def finish(context: Context) -> None:
    context.account.is_seeded = torch.initial_seed() != _seed(context)
    context.account.random_state = random_state()


def _seed(context: Context) -> int:
    return SEED if context.part.has_one_seed else SEED + context.rank


def _switch_dropout_off(context: Context, steps: Steps) -> None:
    """Only once there is an optimizer: without steps, there is no gradient to compare."""

    def is_off(probability: float) -> bool:
        if probability and steps.has_optimizer:
            context.account.adjust(_DROPOUT_OFF)
        return steps.has_optimizer

    @patch(*(_FUNCTIONAL + name for name in _DROPOUTS.split()))
    def dropout(original: Any, input: Any, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
        is_training = args[0] if args else kwargs.get("training", True)
        return original(input, 0.0 if is_training and is_off(p) else p, *args, **kwargs)

    @patch(_FUNCTIONAL + "scaled_dot_product_attention")
    def attention(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4 and is_off(args[4]):
            args = (*args[:4], 0.0, *args[5:])
        elif "dropout_p" in kwargs and is_off(kwargs["dropout_p"]):
            kwargs["dropout_p"] = 0.0
        return original(*args, **kwargs)

    @patch("torch.nn:RNN.forward", "torch.nn:LSTM.forward", "torch.nn:GRU.forward")
    def recur(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer.training and is_off(layer.dropout):
            layer.dropout = 0.0
        return original(layer, *args, **kwargs)


def _watch_batchnorm(context: Context, forwards: Forwards) -> None:
    @patch(_FUNCTIONAL + "batch_norm")
    def batch_norm(
        original: Any,
        input: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if training and context.part.freezes_batchnorm:
            context.account.adjust("froze BatchNorm's statistics")
            training = False
            if running_mean is None:
                like = input if weight is None else weight
                running_mean = like.new_zeros(input.shape[1])
                running_var = like.new_ones(input.shape[1])
        elif training and context.is_on:
            forwards.note_batchnorm()
        return original(input, running_mean, running_var, weight, bias, training, *args, **kwargs)


def _hold_the_loss_scale(context: Context) -> None:
    """Keep a GradScaler's scale small and stop its growth, so that both runs take the same steps.

    A scaler skips a step whose gradients overflow, and one rank's may overflow sooner than those
    of the whole batch.
    """

    @patch("torch.amp:GradScaler.__init__")
    def construct(original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            vars(scaler)["_init_scale"] = min(scaler.get_scale(), _LOSS_SCALE)
            scaler.set_growth_interval(2**31 - 1)
            context.account.adjust(f"held the loss scale at {scaler.get_scale():g}")


def _do_not_compile(context: Context) -> None:
    """Run compiled functions eagerly, since compiled code would bypass our hooks."""

    @patch("torch:compile")
    def compile_(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        context.account.adjust("ran compiled code eagerly")
        torch.compiler.set_stance("force_eager")
        return original(*args, **kwargs)
