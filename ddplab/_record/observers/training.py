"""Facts about training: which batches went into a DDP model, and its weights after a step.

Facts about which batches went into a model under `fully_shard`.

Facts about parameters that an optimizer trains, and that are in no DDP model.

Plain facts about training: each batch, forward, backward and step, and how long it took.
"""

import sys
import time
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ddplab._record import checksums
from ddplab._record.observers import Made, Observer
from ddplab._record.operators import first_tensor
from ddplab._record.patching import never_compile
from ddplab._record.recorder import Recorder
from ddplab._trace.events import Activity, Did, Fed, Model, Stack, Step, Unwrapped

_LONGEST_GAP = 1000  # steps between two checksums


@dataclass
class _Replica:
    group: str
    number: int
    every_step_until: int
    wrapped: set[int]  # ids: torch refuses to swap a tensor that has a weak reference
    steps: int = 0
    next_checked: int = 1
    calls: int = -1  # the rank's count of collectives in that group, at the last step
    place: int = 0  # steps in a row before this one with no collective of the group in between
    # Since the last step:
    forwards: int = 0
    synced: int = 0
    forward: Stack = ()
    batch: int | None = 0
    gradient: int | None = None

    @property
    def is_due(self) -> bool:
        return self.steps + 1 == self.next_checked


class Replicas(Observer):
    sees = "DDP's replicas and batches"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._models: Counter[str] = Counter()  # by group
        self._replicas: weakref.WeakKeyDictionary[Any, _Replica] = weakref.WeakKeyDictionary()
        self._trains: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._collectives: Counter[str] = Counter()  # by group
        self._steps = 0
        self._awaits_gradient: _Replica | None = None

    def on_model(self, model: Any, group: str) -> None:
        # A larger model costs more to checksum, so we stop checking every step sooner.
        size = sum(parameter.numel() for parameter in model.parameters())
        until = 200 if size < 100_000 else 20 if size < 10_000_000 else 4
        wrapped = set(map(id, model.parameters()))
        self._replicas[model] = _Replica(group, self._models[group], until, wrapped)
        self._models[group] += 1
        self._trains.clear()

    def on_forward(self, model: Any, inputs: object) -> None:
        replica = self._replicas.get(model)
        if replica and replica.is_due and not checksums.is_capturing():
            replica.forwards += 1
            replica.synced += model.require_backward_grad_sync
            if replica.forwards <= 4 and replica.batch is not None:
                replica.batch = checksums.of_batch(inputs, replica.batch)
                replica.forward = self._recorder.here().stack
                self._awaits_gradient = replica

    def on_call(self, call: Made) -> None:
        if call.op not in ("send", "recv"):
            self._collectives[call.group] += 1
        if call.in_backward and (replica := self._awaits_gradient):
            self._awaits_gradient = None
            tensor = first_tensor(call.tensors)
            if tensor is not None and checksums.is_plain(tensor) and not checksums.is_capturing():
                replica.gradient = checksums.of_tensor(tensor)

    def on_step(self, optimizer: Any) -> None:
        self._steps += 1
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
        calls, is_due = self._collectives[replica.group], replica.is_due
        replica.place = replica.place + 1 if calls == replica.calls else 0
        replica.steps, replica.calls = replica.steps + 1, calls
        if not is_due:
            return
        if checksums.is_capturing():
            replica.next_checked += 1
            return
        parameters = {
            name: parameter
            for name, parameter in model.module.named_parameters()
            if name not in model.parameters_to_ignore
            and parameter.requires_grad
            and checksums.is_plain(parameter)
        }
        self._recorder.write(
            Step(
                time=time.time(),
                calls=self._recorder.calls,
                group=replica.group,
                model=replica.number,
                number=replica.steps,
                place=replica.place,
                stack=self._recorder.here().stack,
                parameters={name: checksums.of_tensor(p) for name, p in parameters.items()},
                settings=checksums.of_settings(optimizer),
                forwards=replica.forwards,
                synced=replica.synced,
                forward=replica.forward,
                batch=replica.batch if replica.forwards else None,
                gradient=replica.gradient,
                steps=self._steps,
                strangers=tuple(n for n, p in parameters.items() if id(p) not in replica.wrapped),
            )
        )
        gap = 1 if replica.steps < replica.every_step_until else replica.steps // 2
        replica.next_checked += min(gap, _LONGEST_GAP)
        replica.forwards = replica.synced = replica.batch = 0
        replica.gradient = None


_EVERY_SHARDED_STEP_UNTIL = 50
_LONGEST_SHARDED_GAP = 1000


class ShardedBatches(Observer):
    sees = "FSDP's batches"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps = self._next_checked = 0

    def on_step(self, optimizer: Any) -> None:
        self._steps += 1

    def on_sharded_forward(self, inputs: object) -> None:
        steps, recorder = self._steps, self._recorder
        if steps >= self._next_checked and not checksums.is_capturing():
            gap = 1 if steps < _EVERY_SHARDED_STEP_UNTIL else min(steps // 2, _LONGEST_SHARDED_GAP)
            self._next_checked = steps + gap
            batch = checksums.of_batch(inputs, 0)
            recorder.write(Fed(time.time(), recorder.calls, steps, recorder.here().stack, batch))


_EVERY_STEP_UNTIL = 20
_MOST_PARAMETERS = 16  # evenly spread
_MOST_ROWS = 64  # of one batch


@dataclass
class _Count:
    optimizer: int
    steps: int = 0
    next_checked: int = 1


class UnwrappedParameters(Observer):
    sees = "parameters outside DDP"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._counts: weakref.WeakKeyDictionary[Any, _Count] = weakref.WeakKeyDictionary()
        self._optimizers = self._steps = 0
        self._rows: tuple[int, ...] = ()
        self._hook: Any = None
        self._needs_rows = True  # until there is a DDP model, whose batches `Replicas` checks

    def on_model(self, model: Any, group: str) -> None:
        self._models.add(model)
        self._needs_rows = False

    def on_before_step(self, optimizer: Any) -> None:
        if optimizer not in self._counts:
            self._counts[optimizer] = _Count(self._optimizers)
            self._optimizers += 1
            if not self._write(optimizer):
                self._counts[optimizer].next_checked = 0  # never

    def on_step(self, optimizer: Any) -> None:
        self._steps += 1
        if (count := self._counts.get(optimizer)) is None:
            return
        count.steps += 1
        if count.steps == count.next_checked:
            count.next_checked += 1 if count.steps < _EVERY_STEP_UNTIL else count.steps // 2
            self._write(optimizer)
            if self._needs_rows and count.steps < _EVERY_STEP_UNTIL:
                self._read_the_next_batch()

    def _write(self, optimizer: Any) -> bool:
        """False if there is nothing to watch."""
        if self._recorder.identity[1] == 1 or checksums.is_capturing():
            return False
        wrapped = {id(parameter) for model in self._models for parameter in model.parameters()}
        given = (parameter for group in optimizer.param_groups for parameter in group["params"])
        loose = [p for p in given if id(p) not in wrapped and p.requires_grad]
        loose = list(filter(checksums.is_plain, loose))
        count = self._counts[optimizer]
        if loose or count.steps:
            checked = loose[:: len(loose) // _MOST_PARAMETERS + 1]
            self._recorder.write(
                Unwrapped(
                    time=time.time(),
                    calls=self._recorder.calls,
                    steps=self._steps,
                    optimizer=count.optimizer,
                    number=count.steps,
                    stack=self._recorder.here().stack,
                    shapes=() if count.steps else tuple(tuple(p.shape) for p in loose),
                    parameters=tuple(map(checksums.of_tensor, checked)),
                    settings=checksums.of_settings(optimizer),
                    rows=self._rows,
                )
            )
        self._rows = ()
        return bool(loose)

    def _read_the_next_batch(self) -> None:
        """A global forward hook slows every module, so ours is removed after its first call."""
        has_compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("frames")
        if self._hook is None and not has_compiled:

            def before_forward(_: object, inputs: object) -> None:
                if not torch.compiler.is_compiling():
                    self._recorder.observers.tell("on_any_forward", inputs)

            self._hook = register_module_forward_pre_hook(never_compile(before_forward))

    def on_any_forward(self, inputs: object) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
            if torch.is_grad_enabled() and not checksums.is_capturing():
                self._rows = tuple(checksums.of_rows(inputs, _MOST_ROWS))


class Activities(Observer):
    sees = "training steps"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._started: dict[Activity, float] = {}
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._count = 0

    def on_model(self, model: Any, group: str) -> None:
        self._recorder.write(Model(group))

    def on_start(self, what: Activity) -> None:
        self._started[what] = self._busy_clock()

    def on_end(self, what: Activity) -> None:
        if (start := self._started.pop(what, None)) is not None:
            seconds = round(max(self._busy_clock() - start, 0.0), 6)
            self._recorder.write(Did(what, self._recorder.calls, seconds))

    def on_step(self, optimizer: Any) -> None:
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = self._count
            self._count += 1
        self._recorder.write(Did("step", self._recorder.calls, 0.0, self._optimizers[optimizer]))

    def _busy_clock(self) -> float:
        """It stands still while the rank waits for others."""
        return time.time() - self._recorder.blocked
