"""Hooks on optimizer.step(), which count a job's steps and keep a record of each.

A step may get its gradients from a closure, and several optimizers may step after one backward
pass. These hooks find the moments just before and after each update, whatever form the step takes.
`replay.py` decides what happens to the gradients and weights at those moments.
"""

import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ddplab._compare.capture import tape
from ddplab._compare.capture.context import Context, random_states
from ddplab._compare.capture.draws import DrawHooks
from ddplab._compare.capture.forwards import ForwardHooks
from ddplab._compare.capture.replay import tape_user
from ddplab._compare.records import StepDifference, StepRecord
from ddplab._record import checksums
from ddplab._record.hooks import is_outermost
from ddplab._record.patching import patch

# A rank stops keeping a `StepRecord` for each step after this many steps, or this many samples.
_MAX_STEPS = 20_000
_MAX_SAMPLES = 2_000_000


class OptimizerHooks:
    """Notices each optimizer step, and adds a `StepRecord` for it to this rank's record."""

    def __init__(self, context: Context, forwards: ForwardHooks, draws: DrawHooks) -> None:
        self._context, self._record, self._forwards = context, context.record, forwards
        self._draws, self._tape_user = draws, tape_user(context, forwards)
        self.after_step: list[Callable[[], None]] = []
        self.has_optimizer = False
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._optimizers_made = self._samples = 0
        # This is how often the current step() has computed gradients. It is 1 for most optimizers.
        self._gradient_computations = 0
        self._loss = math.nan
        self._backwards = -1  # This many backward passes had run by the last step.
        self._losses_before = 0  # These backward passes ran before there was any optimizer.
        self._stepped: set[int] = set()  # These optimizers have stepped since the last backward().
        self._backward_squares: dict[int, float] = {}  # The keys are the parameters' ids.
        forwards.after_backward.append(self._after_backward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        patch("torch.optim:Optimizer.__init__")(self._construct)
        patch("torch.nn:Module.load_state_dict")(self._load)

    def finish(self) -> None:
        self._forwards.end_step()
        self._tape_user.finish()

    def note_rates(self) -> None:
        """Record the current learning rates, so that we recognise one that the job prints."""
        if len(self._record.rates) < _MAX_STEPS:
            groups = (group for one in self._optimizers for group in one.param_groups)
            self._record.rates.update(map(_rate, groups))

    def _construct(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.has_optimizer = True
        if self._context.is_recording:
            with self._context.guarded():
                self._optimizers.add(optimizer)
                if not self._optimizers_made:
                    self._losses_before = len(self._record.losses)
                self._optimizers_made += 1
                self._draws.start()
                self.note_rates()
                # Once the job has loaded weights, the reference run must not copy the ranks'
                # weights. A load that goes wrong on the ranks may be the bug that we are after.
                if not self._record.has_loaded_weights and not self._record.step_calls:
                    self._tape_user.on_new_optimizer(self._optimizers_made, _parameters(optimizer))

    def _load(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._record.has_loaded_weights = True
        return original(*args, **kwargs)

    def _after_backward(self) -> None:
        every = (p for optimizer in self._optimizers for p in _parameters(optimizer))
        taped = (p for p in every if self._context.rank == 0 or not checksums.is_plain(p))
        self._backward_squares = {id(p): tape.squares(p.grad) for p in taped}

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if not self._context.is_recording or not is_outermost(sys._getframe(1)):
            return None
        self._gradient_computations = 0
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._gradients_are_ready(optimizer)
            return None

        def run_closure() -> Any:  # Lightning runs its backward pass inside the closure.
            loss = closure()
            self._gradients_are_ready(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], run_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": run_closure}

    def _gradients_are_ready(self, optimizer: Any) -> None:
        self._gradient_computations += 1
        # An optimizer such as LBFGS calls its closure several times. Only the first call counts.
        if self._gradient_computations > 1:
            return
        with self._context.guarded():
            parameters = _parameters(optimizer)
            for parameter in (p for p in parameters if p.is_floating_point()):
                self._forwards.note_dtype(parameter)
            self._inputs, self._randomness = self._forwards.end_step(), self._draws.end_step()
            self.note_rates()
            self._squares_before = _weight_squares(optimizer)
            squares = [self._backward_squares.get(id(parameter), 0.0) for parameter in parameters]
            self._tape_user.before_update(optimizer, parameters, squares)
            self._random_state = random_states()
            if self._context.record.first_random_state is None:
                self._context.record.first_random_state = self._random_state["torch"]

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        computations = self._gradient_computations
        if not (self._context.is_recording and computations and is_outermost(sys._getframe(1))):
            return
        with self._context.guarded():
            parameters = _parameters(optimizer)
            is_repeatable = computations == 1 and random_states() == self._random_state
            difference = self._tape_user.after_update(optimizer, parameters, is_repeatable)
            if computations > 1:
                self._forwards.end_step()
            self._record_step(optimizer, difference)
            for listener in self.after_step:
                listener()
        stop_after = self._context.config.rerun.stop_after
        if stop_after is not None and self._record.step_calls > stop_after:
            sys.exit()

    def _record_step(self, optimizer: Any, difference: StepDifference | None) -> None:
        record = self._record
        # Optimizers that step after the same backward pass share one step number.
        if len(record.losses) != self._backwards or id(optimizer) in self._stepped:
            record.last_step_number += 1
            self._loss = sum(
                record.losses[max(self._backwards, self._losses_before) :] or [math.nan]
            )
            self._backwards, self._stepped = len(record.losses), set()
        self._stepped.add(id(optimizer))
        self._samples += len(self._inputs.samples)
        # The reference run records every step that is on the tape, however many samples it has.
        has_room = self._samples <= _MAX_SAMPLES or not record.steps or difference is not None
        if record.step_calls == len(record.steps) < _MAX_STEPS and has_room:
            step = StepRecord(
                record.last_step_number,
                id(optimizer),
                self._context.here(),
                self._forwards.backward_stack,
                self._inputs,
                self._randomness,
                self._loss,
                _rate(optimizer.param_groups[0]),
                self._squares_before,
                _weight_squares(optimizer),
                difference,
            )
            record.steps.append(step)
        record.step_calls += 1


def _weight_squares(optimizer: Any) -> float | None:
    parameters = _parameters(optimizer)
    some = parameters[:: len(parameters) // 4 + 1]
    return sum(map(tape.squares, some)) if all(map(checksums.is_plain, some)) else None


def _rate(group: dict[str, Any]) -> float:
    rate = group.get("lr")
    return float(rate) if isinstance(rate, int | float | torch.Tensor) else 0.0


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
