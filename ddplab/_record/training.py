"""Facts about training: which batches went into a DDP model, and its weights after a step."""

import functools
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddplab._record import checksums
from ddplab._record.groups import Groups
from ddplab._record.operators import first_tensor
from ddplab._record.recorder import Recorder
from ddplab._trace.events import Stack, Step

_LONGEST_GAP = 1000  # steps between two checksums
_MEANT_TO_DIFFER = ("PostLocalSGDOptimizer",)


@dataclass
class _Replica:
    group: str
    number: int
    every_step_until: int
    steps: int = 0
    next_checked: int = 1
    calls: int = -1  # the rank's, at the last step
    place: int = 0
    # Since the last step:
    forwards: int = 0
    synced: int = 0
    forward: Stack = ()
    batch: int | None = 0
    gradient: int | None = None

    @property
    def is_due(self) -> bool:
        return self.steps + 1 == self.next_checked


class Training:
    def __init__(self, recorder: Recorder, groups: Groups) -> None:
        self.steps = 0
        self.models: Counter[str] = Counter()  # by group
        self._recorder, self._groups = recorder, groups
        self._replicas: weakref.WeakKeyDictionary[Any, _Replica] = weakref.WeakKeyDictionary()
        self._trains: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._awaits_gradient: _Replica | None = None

    def install(self) -> list[Callable[..., Any]]:
        ddp: Any = DistributedDataParallel
        # _pre_forward is private. A wrapper round forward() would stand in torch.compile's way.
        construct, prepare = ddp.__init__, ddp._pre_forward

        @functools.wraps(construct)
        def __init__(model: Any, *args: Any, **kwargs: Any) -> None:
            construct(model, *args, **kwargs)
            if self._recorder.is_on:
                self._add(model)

        @functools.wraps(prepare)
        def _pre_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and torch.is_grad_enabled():
                self._forward(model, (args, kwargs))
            return prepare(model, *args, **kwargs)

        def after_step(optimizer: Any, *_: Any) -> None:
            if not torch.compiler.is_compiling() and self._recorder.is_on:
                self._step(optimizer, sys._getframe(1))

        ddp.__init__, ddp._pre_forward = __init__, _pre_forward
        register_optimizer_step_post_hook(after_step)
        return [_pre_forward, after_step]

    def saw_gradient(self, tensors: Any) -> None:
        if replica := self._awaits_gradient:
            self._awaits_gradient = None
            if (tensor := first_tensor(tensors)) is not None and checksums.is_plain(tensor):
                replica.gradient = checksums.of_tensor(tensor)

    def _add(self, model: Any) -> None:
        if group := self._groups.find(model.process_group):
            # The more a checksum costs, the sooner they thin out.
            size = sum(parameter.numel() for parameter in model.parameters())
            until = 200 if size < 100_000 else 20 if size < 10_000_000 else 4
            self._replicas[model] = _Replica(group.name, self.models[group.name], until)
            self.models[group.name] += 1
            self._trains.clear()

    def _forward(self, model: Any, inputs: object) -> None:
        replica = self._replicas.get(model)
        if replica and replica.is_due and self._recorder.is_on:
            replica.forwards += 1
            replica.synced += model.require_backward_grad_sync
            if replica.forwards <= 4 and replica.batch is not None:
                replica.batch = checksums.of_batch(inputs, replica.batch)
                replica.forward = self._recorder.here().stack
                self._awaits_gradient = replica

    def _step(self, optimizer: Any, wrapper: FrameType) -> None:
        """`wrapper` is torch's frame round step(). ZeRO and others call one step() in another."""
        frame = wrapper.f_back
        while frame is not None:
            if frame.f_code is wrapper.f_code or frame.f_code.co_qualname.startswith(
                _MEANT_TO_DIFFER
            ):
                return
            frame = frame.f_back
        self.steps += 1
        trained = self._trains.get(optimizer)
        if trained is None:
            ids = {id(p) for group in optimizer.param_groups for p in group["params"]}
            models = [m for m in self._replicas if not ids.isdisjoint(map(id, m.parameters()))]
            trained = self._trains[optimizer] = [
                (weakref.ref(m), self._replicas[m]) for m in models
            ]
        for reference, replica in trained:
            if (model := reference()) is not None:
                self._step_of(model, replica, optimizer)

    def _step_of(self, model: Any, replica: _Replica, optimizer: Any) -> None:
        calls, is_due = self._recorder.calls, replica.is_due
        replica.place = replica.place + 1 if calls == replica.calls else 0
        replica.steps, replica.calls = replica.steps + 1, calls
        if not is_due:
            return
        parameters = {
            name: checksums.of_tensor(parameter)
            for name, parameter in model.module.named_parameters()
            if name not in model.parameters_to_ignore
            and parameter.requires_grad
            and checksums.is_plain(parameter)
        }
        settings = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        self._recorder.write(
            Step(
                time=time.time(),
                calls=calls,
                group=replica.group,
                model=replica.number,
                number=replica.steps,
                place=replica.place,
                stack=self._recorder.here().stack,
                parameters=parameters,
                settings=checksums.of_text(settings),
                forwards=replica.forwards,
                synced=replica.synced,
                forward=replica.forward,
                batch=replica.batch if replica.forwards else None,
                gradient=replica.gradient,
            )
        )
        gap = 1 if replica.steps < replica.every_step_until else replica.steps // 2
        replica.next_checked += min(gap, _LONGEST_GAP)
        replica.forwards = replica.synced = replica.batch = 0
        replica.gradient = None
