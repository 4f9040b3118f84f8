"""Facts about each pass through a DistributedSampler: its epoch, its order and its padding."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from ddplab._record import checksums
from ddplab._record.recorder import Recorder
from ddplab._record.training import Training
from ddplab._trace.events import Counted, Pass, PassEnd

_SUMS_LOOKED_AT = 32  # after a padded pass
_LARGEST_SUM = 1 << 16


class Samplers:
    def __init__(self, recorder: Recorder, training: Training) -> None:
        self.padded_length = 0  # of the dataset whose padded pass was the last to end
        self._recorder, self._training = recorder, training
        self._numbers = itertools.count()
        self._sums_left = 0
        self._no_grads = 0

    def install(self) -> list[Callable[..., Any]]:
        sampler: Any = DistributedSampler
        original = sampler.__iter__

        @functools.wraps(original)
        def __iter__(sampler: Any) -> Any:
            indices = original(sampler)
            return self._watch(sampler, list(indices)) if self._recorder.is_on else indices

        sampler.__iter__ = __iter__
        for mode in (torch.no_grad, torch.inference_mode):  # which may stand inside the loop
            self._count_entries(mode)
        return [__iter__]

    def saw_sum(self, call: int, total: torch.Tensor) -> None:
        if checksums.is_plain(total) and total.numel() <= _LARGEST_SUM:
            values = total.detach().double()
            if (values == self.padded_length).any() or values.sum() == self.padded_length:
                self._recorder.write(Counted(call))
        self._sums_left -= 1
        if not self._sums_left:
            self.padded_length = 0

    def _count_entries(self, mode: Any) -> None:
        enter = mode.__enter__

        @functools.wraps(enter)
        def __enter__(context: Any) -> Any:
            self._no_grads += 1
            return enter(context)

        mode.__enter__ = __enter__

    def _watch(self, sampler: Any, indices: list[int]) -> Iterator[int]:
        recorder, training, place = self._recorder, self._training, self._recorder.here()
        length, number, no_grads = len(sampler.dataset), next(self._numbers), self._no_grads
        last_position = sampler.rank + (len(indices) - 1) * sampler.num_replicas
        without_grad, self.padded_length = not torch.is_grad_enabled(), 0
        recorder.write(
            Pass(
                time=time.time(),
                calls=recorder.calls,
                steps=training.steps,
                stack=place.stack,
                sampler=f"{length}/{sampler.seed}/{training.models.total()}",
                length=length,
                epoch=int(sampler.epoch),
                order=checksums.of_text(indices[:1000]) if sampler.shuffle else None,
                repeats=tuple(indices[-1:]) if last_position >= length else (),
                is_prefetched=any(code.co_name == "_reset" for code in place.codes),
            )
        )

        def end() -> Iterator[int]:
            saw_no_grad = without_grad or self._no_grads > no_grads
            recorder.write(PassEnd(number, recorder.calls, training.steps, saw_no_grad))
            if saw_no_grad and sampler.total_size > length:
                self.padded_length, self._sums_left = length, _SUMS_LOOKED_AT
            yield from ()

        return itertools.chain(indices, end())
