"""Installs all the recorder's hooks in a rank.

The hooks on calls and on process groups are in calls.py and groups.py. The hooks in this file watch
training: models, optimizers, data loading and samplers. They only tell the observers what happens,
and the observers decide what to record.

Most hooks depend on private parts of torch, which another version may lack. So each hook is
installed separately. If one fails, the job still runs, and its report says what ddplab could not
see.
"""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ddplab._record import calls, private
from ddplab._record.calls import Waits
from ddplab._record.groups import Groups
from ddplab._record.observers.gathers import Gathers
from ddplab._record.observers.randomness import Randomness
from ddplab._record.observers.samplers import Samplers
from ddplab._record.observers.training import (
    Activities,
    Replicas,
    ShardedBatches,
    UnwrappedParameters,
)
from ddplab._record.observers.value_names import ValueNames
from ddplab._record.patching import never_compile, patch
from ddplab._record.recorder import Recorder
from ddplab._record.startup.ddplab_imports import after_import
from ddplab._trace.events import Activity

OBSERVERS = (
    Activities,
    ValueNames,
    Replicas,
    Samplers,
    ShardedBatches,
    UnwrappedParameters,
    Randomness,
    Gathers,
)


def install(recorder: Recorder, timeout: timedelta | None) -> Groups:
    """Install the hooks. `timeout` applies to each process group that the program gives none."""
    groups, waits = Groups(recorder, timeout), Waits(recorder)
    for observer in OBSERVERS:
        recorder.observers.add(observer(recorder))
    recorder.observers.add(groups)
    recorder.observers.add(waits)

    # If a part cannot be installed, the report says "ddplab could not see", followed by its key.
    parts: dict[str, Callable[[], None]] = {
        "the creation of groups": groups.install,
        "waits for asynchronous calls": waits.install,
        "collectives": lambda: calls.install(recorder, groups, waits),
        "waits for functional collectives": lambda: calls.install_functional(waits),
        "DDP's models": lambda: _watch_models(recorder, groups),
        "FSDP's batches": lambda: _watch_sharded_models(recorder),
        "optimizers": lambda: _watch_optimizers(recorder),
        "samplers": lambda: _watch_samplers(recorder),
        "data loading and backward passes": lambda: _watch_activities(recorder),
        "threads": lambda: recorder.threads.install(recorder.sources),
    }
    for what, part in parts.items():
        try:
            part()
        except (AttributeError, ImportError, TypeError, RuntimeError) as error:
            recorder.lose(what, error)
    if hasattr(os, "register_at_fork"):  # A forked DataLoader worker must not record as the rank.
        os.register_at_fork(after_in_child=recorder.stop)
    return groups


def _watch_models(recorder: Recorder, groups: Groups) -> None:
    @patch("torch.nn.parallel:DistributedDataParallel.__init__")
    def construct(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        if recorder.is_on and (group := groups.describe(model.process_group)):
            groups.handles.used_by(model)
            recorder.observers.tell("on_model", model, group.name)

    @patch(private.BEFORE_FORWARD)
    def before_forward(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and recorder.is_on:
            if torch.is_grad_enabled():
                recorder.observers.tell("on_forward", model, (args, kwargs))
            recorder.observers.tell("on_start", "forward")
        return original(model, *args, **kwargs)

    @patch(private.AFTER_FORWARD)
    def after_forward(original: Any, /, *args: Any) -> Any:
        if not torch.compiler.is_compiling() and recorder.is_on:
            recorder.observers.tell("on_end", "forward")
        return original(*args)


def _watch_sharded_models(recorder: Recorder) -> None:
    def before_forward(original: Any, state: Any, module: Any, /, *inputs: Any) -> Any:
        if not torch.compiler.is_compiling() and recorder.is_on and torch.is_grad_enabled():
            recorder.observers.tell("on_sharded_forward", inputs)
        return original(state, module, *inputs)

    def install(_: object) -> None:
        try:
            patch(private.BEFORE_SHARDED_FORWARD)(before_forward)
        except AttributeError as error:
            recorder.lose("FSDP's batches", error)

    after_import(private.FSDP_STATE.partition(":")[0], install)  # FSDP is slow to import.


def _watch_activities(recorder: Recorder) -> None:
    backward_pass = private.get(private.BACKWARD_PASS)

    def timed(what: Activity, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Activation checkpointing runs one backward pass inside another. Only the outer one counts.
        if torch.compiler.is_compiling() or not recorder.is_on or backward_pass() != -1:
            return original(*args, **kwargs)
        recorder.observers.tell("on_start", what)
        result = original(*args, **kwargs)
        recorder.observers.tell("on_end", what)
        return result

    patch(private.NEXT_BATCH)(functools.partial(timed, "data loading"))
    patch("torch.autograd:backward")(functools.partial(timed, "backward"))


def _watch_optimizers(recorder: Recorder) -> None:
    def before_step(optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and recorder.is_on and is_outermost(sys._getframe(1)):
            recorder.observers.tell("on_before_step", optimizer)

    def after_step(optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and recorder.is_on and is_outermost(sys._getframe(1)):
            recorder.observers.tell("on_step", optimizer)

    register_optimizer_step_pre_hook(never_compile(before_step))
    register_optimizer_step_post_hook(never_compile(after_step))

    def announce(event: str, original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_on:
            recorder.observers.tell(event, owner)
        return original(owner, *args, **kwargs)

    patch("torch.optim:Optimizer.__init__")(functools.partial(announce, "on_optimizer"))
    patch("torch.amp:GradScaler.step")(functools.partial(announce, "on_scaled_step"))
    patch("torch.nn:Module.load_state_dict")(functools.partial(announce, "on_load"))


def is_outermost(wrapper: FrameType) -> bool:
    """False if this step() runs inside another optimizer's, as under ZeroRedundancyOptimizer.

    `wrapper` is the frame of the function that torch wraps around every step().
    PostLocalSGDOptimizer has no such wrapper, so we recognise it by name. Its steps are never
    reported, because it lets the ranks' weights differ on purpose.
    """
    frame = wrapper.f_back
    while frame is not None:
        if frame.f_code is wrapper.f_code or frame.f_code.co_qualname.startswith("PostLocalSGD"):
            return False
        frame = frame.f_back
    return True


class _WatchedIndices(itertools.chain[int]):
    """A sampler's indices, followed by our generator. A generator cannot be pickled or copied."""

    rest: Iterator[int]

    def __reduce__(self) -> Any:
        return self.rest.__reduce__()


def _watch_samplers(recorder: Recorder) -> None:
    def end(token: object) -> Iterator[int]:
        recorder.observers.tell("on_pass_end", token)
        yield from ()

    @patch("torch.utils.data:DistributedSampler.__iter__")
    def iterate(original: Any, sampler: Any) -> Any:
        if not recorder.is_on:
            return original(sampler)
        indices, token = list(original(sampler)), object()
        recorder.observers.tell("on_pass", sampler, indices, token)
        rest = iter(indices)
        watched = _WatchedIndices(rest, end(token))
        watched.rest = rest
        return watched

    @patch("torch.utils.data:Subset.__init__")
    def construct(original: Any, subset: Any, /, *args: Any, **kwargs: Any) -> None:
        original(subset, *args, **kwargs)
        recorder.observers.tell("on_subset", subset)

    @patch("torch:no_grad.__enter__", "torch:inference_mode.__enter__")
    def enter(original: Any, context: Any) -> Any:
        recorder.observers.tell("on_no_grad")
        return original(context)
