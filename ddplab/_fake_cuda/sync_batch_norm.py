"""Lets torch's SyncBatchNorm run on the CPU.

SyncBatchNorm normalises with the mean and variance of all ranks' batches together. It calls five
functions that torch has only for GPUs, so this file supplies CPU versions of them. The layer itself
stays torch's, and so makes its real collectives: an all_gather of the statistics in forward(), and
an all_reduce in backward().
"""

import torch
from torch import Tensor

from ddplab._record import private
from ddplab._record.patching import nothing, patch


def install() -> None:
    patch(private.CHECK_SYNC_BATCH_NORM)(nothing)
    vars(torch).update(
        batch_norm_stats=_statistics,
        batch_norm_gather_stats_with_counts=_merged_statistics,
        batch_norm_elemt=_normalise,
        batch_norm_backward_reduce=_gradient_sums,
        batch_norm_backward_elemt=_input_gradient,
    )


def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(x), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _merged_statistics(
    x: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each of `means`, `inverse_stds` and `counts` has a row for each rank."""
    counts = counts.to(means.dtype)
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    y = (x - _along_channels(mean, x)) * _along_channels(scale, x)
    return (y if bias is None else y + _along_channels(bias, x)).to(x.dtype)


def _gradient_sums(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *needed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Two sums for the ranks to add up, and this rank's gradients of the weight and the bias."""
    sum_dy = _widened(dy).sum(_all_but_channels(x))
    sum_dy_centred = (dy * (x - _along_channels(mean, x))).sum(_all_but_channels(x))
    return sum_dy, sum_dy_centred, sum_dy_centred * invstd, sum_dy.clone()


def _input_gradient(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    through_mean = _along_channels(sum_dy / total, x)
    slope = _along_channels(invstd**2 * sum_dy_centred / total, x)
    through_variance = (x - _along_channels(mean, x)) * slope
    scale = invstd if weight is None else invstd * weight
    return ((dy - through_mean - through_variance) * _along_channels(scale, x)).to(x.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))
