"""Changes the job, in both runs, wherever even a correct job would otherwise differ.

Dropout is an example. Two ranks and one process draw different dropout masks, so their gradients
differ. `draws.py` could copy the masks, but they are as large as the activations, and fused kernels
never show theirs. The comparison therefore switches dropout off. Changes of that kind are noted in
the `RankRecord`, so that the report can tell the user about them.
"""

import os
import random
from typing import Any

import numpy as np
import torch

from ddplab._compare.capture.context import Context, random_states
from ddplab._compare.capture.forwards import ForwardHooks
from ddplab._compare.capture.steps import OptimizerHooks
from ddplab._record.patching import patch

_SEED = 1_234_000  # A job that sets no seed starts from this one.
_FUNCTIONAL = "torch.nn.functional:"
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_LOSS_SCALE = 256.0


def apply(context: Context, forwards: ForwardHooks, optimizers: OptimizerHooks) -> None:
    # By default each rank gets a different seed. Unseeded ranks differ on a real cluster too, and
    # that may be the bug that we are looking for. The reference run gets rank 0's seed.
    seed = _seed(context)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    context.record.random_states = random_states()
    context.record.was_given_one_seed = context.config.has_one_seed
    os.environ["WANDB_MODE"] = "disabled"  # Otherwise wandb.login() would ask for a key.
    _switch_dropout_off(context, optimizers)
    _hook_batchnorm(context, forwards)
    _hold_the_loss_scale(context)
    _do_not_compile(context)


def finish(context: Context) -> None:
    """Record whether the job replaced our seed with its own, and its final random states."""
    context.record.is_seeded = torch.initial_seed() != _seed(context)
    first, last = context.record.random_states, random_states()
    context.record.random_states = {name: last[name] for name in last if last[name] != first[name]}


def _seed(context: Context) -> int:
    return _SEED if context.config.has_one_seed else _SEED + context.rank


def _switch_dropout_off(context: Context, optimizers: OptimizerHooks) -> None:
    """Set every dropout probability to 0, from the moment that the job makes an optimizer.

    A job without an optimizer has no gradients to compare, so its dropout is left alone.
    """

    def is_off(probability: float) -> bool:
        if probability and optimizers.has_optimizer:
            context.record.has_dropout = True
            context.record.note_adjustment("switched dropout off")
        return optimizers.has_optimizer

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


def _hook_batchnorm(context: Context, forwards: ForwardHooks) -> None:
    """Record where BatchNorm uses a batch's statistics, or freeze it if the user asked for that."""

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
        if training and context.config.freezes_batchnorm:
            context.record.note_adjustment("froze BatchNorm's statistics")
            training = False
            if running_mean is None:
                like = input if weight is None else weight
                running_mean = like.new_zeros(input.shape[1])
                running_var = like.new_ones(input.shape[1])
        elif training and context.is_recording:
            forwards.note_batchnorm()
        return original(input, running_mean, running_var, weight, bias, training, *args, **kwargs)


def _hold_the_loss_scale(context: Context) -> None:
    """Keep a GradScaler's scale small and stop its growth, so that both runs take the same steps.

    A scaler skips any step whose gradients overflow. With a large scale, one rank's gradients might
    overflow in a step where the gradients of the whole batch do not.
    """

    @patch("torch.amp:GradScaler.__init__")
    def construct(original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            vars(scaler)["_init_scale"] = min(scaler.get_scale(), _LOSS_SCALE)
            scaler.set_growth_interval(2**31 - 1)
            context.record.note_adjustment(f"held the loss scale at {scaler.get_scale():g}")


def _do_not_compile(context: Context) -> None:
    """Run compiled functions eagerly, since compiled code would bypass our hooks."""

    @patch("torch:compile")
    def compile_(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        context.record.note_adjustment("ran compiled code eagerly")
        torch.compiler.set_stance("force_eager")
        return original(*args, **kwargs)
