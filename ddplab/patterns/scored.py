"""What the metrics of scores and 0/1 labels share: their checks, and one result for each label."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .metric_base import Metric, paired
from .tally import Curve
from .world import Group

CHUNK = 1 << 16  # elements at a time, so that temporary tensors stay small and in the cache
Average = Literal["macro"] | None
_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


def chunks(tensor: Tensor) -> Sequence[Tensor]:
    """A [samples, columns] tensor, in pieces of whole rows and about CHUNK elements."""
    if tensor.numel() <= CHUNK:
        return [tensor]
    return torch.split(tensor, max(CHUNK // tensor.shape[1], 1))


def _require_zero_or_one(labels: Tensor) -> None:
    if labels.dtype in _INTEGERS:  # For integers it is enough, and faster, to check the range.
        lowest, highest = labels.aminmax()
        if lowest.item() >= 0 and highest.item() <= 1:
            return
    for some in chunks(labels):
        if (is_bad := some != some.bool()).any():
            raise ValueError(f"labels must be 0 or 1, not {some[is_bad][0].item()}.")


class Scored(Metric):
    """`update(scores, labels)`: both [samples], or with `num_labels` both [samples, num_labels]."""

    def __init__(
        self, num_labels: int | None = None, *, average: Average = "macro", group: Group = None
    ) -> None:
        if num_labels is not None and num_labels < 1:
            raise ValueError(f"num_labels must be at least 1, not {num_labels}.")
        if average not in ("macro", None):
            raise ValueError(f'average must be "macro" or None, not {average!r}.')
        self.num_labels, self.average, self.columns = num_labels, average, num_labels or 1
        super().__init__(group)

    def extra_repr(self) -> str:
        return f"num_labels={self.num_labels}"

    def checked(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Both as [samples, columns].

        A call of torch takes a few microseconds however small its tensors are. With ordinary batch
        sizes that is most of the time of `update`, so we make as few calls as we can.
        """
        scores, labels = paired(scores, labels, "scores and labels")
        if scores.numel() and scores.shape[1:].numel() != self.columns:
            raise ValueError(
                f"scores have shape {list(scores.shape)}, but num_labels is {self.num_labels}. "
                "Give one column for each label, or flatten them."
            )
        scores, labels = scores.reshape(-1, self.columns), labels.reshape(-1, self.columns)
        has_values = scores.numel() > 0
        if scores.is_complex() or (
            has_values and scores.is_floating_point() and math.isnan(scores.max().item())
        ):
            raise ValueError("a score is NaN, or not a real number.")
        if has_values and labels.dtype != torch.bool:
            _require_zero_or_one(labels)
        return scores, labels

    def averaged(self, values: Iterable[Any]) -> Tensor:
        """The mean over the labels for which the value is defined."""
        each = torch.from_numpy(np.array(list(values), dtype=np.float64))
        self._warn(each.reshape(self.columns, -1).isnan().any(1).tolist())
        return each if self.num_labels and self.average is None else each.nanmean(0)

    def curves(self, curves: Iterable[Curve]) -> Any:
        """A curve as three tensors, or with `num_labels` a list of curves."""
        each = [tuple(map(torch.from_numpy, curve)) for curve in curves]
        self._warn([any(part.isnan().any() for part in curve) for curve in each])
        return each if self.num_labels else each[0]

    def _warn(self, is_nan: list[bool]) -> None:
        if any(is_nan):
            message = f"{type(self).__name__} is NaN"
            if self.num_labels:
                message += f" for labels {[i for i, nan in enumerate(is_nan) if nan]}"
            message += ": the data have no positives, or no negatives."
            if self.num_labels:
                message += " A mean over labels leaves these out."
            warnings.warn(message, stacklevel=5)
