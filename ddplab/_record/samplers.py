"""Facts about each pass through a DistributedSampler: its epoch, its order and its padding."""

import time
from typing import Any, NamedTuple

import torch

from ddplab._record import checksums
from ddplab._record.observers import Made, Observer
from ddplab._record.recorder import Recorder
from ddplab._trace.events import Activity, Counted, Pass, PassEnd

_SUMS_LOOKED_AT = 32  # after a padded pass
_LARGEST_SUM = 1 << 16


class _Begun(NamedTuple):
    number: int
    padded_length: int  # the dataset's, or 0 if it needs no padding
    without_grad: bool
    no_grads: int  # how often the program had entered no_grad
    backwards: int


class Samplers(Observer):
    sees = "samplers"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._begun: dict[object, _Begun] = {}
        self._passes = self._models = self._steps = self._no_grads = self._backwards = 0
        self._padded_length = 0  # of the dataset whose padded pass was the last to end
        self._sums_left = 0

    def on_model(self, model: Any, group: str) -> None:
        self._models += 1

    def on_step(self, optimizer: Any) -> None:
        self._steps += 1

    def on_end(self, what: Activity) -> None:
        if what == "backward":
            self._backwards += 1

    def on_no_grad(self) -> None:
        self._no_grads += 1

    def on_pass(self, sampler: Any, indices: list[int], token: object) -> None:
        place, length = self._recorder.here(), len(sampler.dataset)
        last_position = sampler.rank + (len(indices) - 1) * sampler.num_replicas
        self._recorder.write(
            Pass(
                time=time.time(),
                calls=self._recorder.calls,
                steps=self._steps,
                stack=place.stack,
                sampler=f"{length}/{sampler.seed}/{self._models}",
                length=length,
                epoch=int(sampler.epoch),
                order=checksums.of_text(indices[:1000]) if sampler.shuffle else None,
                repeats=tuple(indices[-1:]) if last_position >= length else (),
                is_prefetched=any(code.co_name == "_reset" for code in place.codes),
            )
        )
        padded = length if sampler.total_size > length else 0
        without_grad = not torch.is_grad_enabled()
        self._begun[token] = _Begun(
            self._passes, padded, without_grad, self._no_grads, self._backwards
        )
        self._passes += 1
        self._sums_left = 0

    def on_pass_end(self, token: object) -> None:
        begun = self._begun.pop(token)
        saw_no_grad = begun.without_grad or self._no_grads > begun.no_grads  # inside the loop
        calls, backwards = self._recorder.calls, self._backwards - begun.backwards
        self._recorder.write(PassEnd(begun.number, calls, self._steps, saw_no_grad, backwards))
        if saw_no_grad and begun.padded_length:
            self._padded_length, self._sums_left = begun.padded_length, _SUMS_LOOKED_AT

    def on_result(self, call: Made) -> None:
        if not self._sums_left or call.op not in ("all_reduce", "reduce"):
            return
        if checksums.is_capturing():
            return
        self._sums_left -= 1
        total = call.tensors[0]
        if checksums.is_plain(total) and total.numel() <= _LARGEST_SUM:
            values = total.detach().double()
            if (values == self._padded_length).any() or values.sum() == self._padded_length:
                self._recorder.write(Counted(call.number))
