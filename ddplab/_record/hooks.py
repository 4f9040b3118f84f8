"""Installs the hooks and the observers. Each part may fail alone, and the report then says so.

Hooks on models, optimizers and samplers. They only tell the observers what happens.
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
from ddplab._record.observers.samplers import Samplers
from ddplab._record.observers.training import (
    Activities,
    Replicas,
    ShardedBatches,
    UnwrappedParameters,
)
from ddplab._record.observers.value_names import Names
from ddplab._record.patching import never_compile, patch
from ddplab._record.recorder import Recorder
from ddplab._record.startup.ddplab_imports import after_import
from ddplab._trace.events import Activity


def watch_models(recorder: Recorder, groups: Groups) -> None:
    @patch("torch.nn.parallel:DistributedDataParallel.__init__")
    def construct(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        if recorder.is_on and (group := groups.find(model.process_group)):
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


def watch_sharded_models(recorder: Recorder) -> None:
    def before_forward(original: Any, state: Any, module: Any, /, *inputs: Any) -> Any:
        if not torch.compiler.is_compiling() and recorder.is_on and torch.is_grad_enabled():
            recorder.observers.tell("on_sharded_forward", inputs)
        return original(state, module, *inputs)

    def install(_: object) -> None:
        try:
            patch(private.BEFORE_SHARDED_FORWARD)(before_forward)
        except AttributeError as error:
            recorder.lose("FSDP's batches", error)

    after_import(private.FSDP_STATE.partition(":")[0], install)  # It is slow to import.


def watch_activities(recorder: Recorder) -> None:
    backward_pass = private.get(private.BACKWARD_PASS)

    def timed(what: Activity, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Checkpointing runs one backward pass inside another.
        if torch.compiler.is_compiling() or not recorder.is_on or backward_pass() != -1:
            return original(*args, **kwargs)
        recorder.observers.tell("on_start", what)
        result = original(*args, **kwargs)
        recorder.observers.tell("on_end", what)
        return result

    patch(private.NEXT_BATCH)(functools.partial(timed, "data loading"))
    patch("torch.autograd:backward")(functools.partial(timed, "backward"))


def watch_optimizers(recorder: Recorder) -> None:
    def before_step(optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and recorder.is_on and is_outermost(sys._getframe(1)):
            recorder.observers.tell("on_before_step", optimizer)

    def after_step(optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and recorder.is_on and is_outermost(sys._getframe(1)):
            recorder.observers.tell("on_step", optimizer)

    register_optimizer_step_pre_hook(never_compile(before_step))
    register_optimizer_step_post_hook(never_compile(after_step))


def is_outermost(wrapper: FrameType) -> bool:
    """False if this step() runs inside another optimizer's, as it does under ZeRO.

    `wrapper` is the frame that torch puts round step(). PostLocalSGDOptimizer has no such frame,
    so it is recognised by name. Its steps are never reported: its replicas are meant to differ.
    """
    frame = wrapper.f_back
    while frame is not None:
        if frame.f_code is wrapper.f_code or frame.f_code.co_qualname.startswith("PostLocalSGD"):
            return False
        frame = frame.f_back
    return True


def watch_samplers(recorder: Recorder) -> None:
    def end(token: object) -> Iterator[int]:
        recorder.observers.tell("on_pass_end", token)
        yield from ()

    @patch("torch.utils.data:DistributedSampler.__iter__")
    def iterate(original: Any, sampler: Any) -> Any:
        if not recorder.is_on:
            return original(sampler)
        indices, token = list(original(sampler)), object()
        recorder.observers.tell("on_pass", sampler, indices, token)
        return itertools.chain(indices, end(token))

    @patch("torch.utils.data:Subset.__init__")
    def construct(original: Any, subset: Any, /, *args: Any, **kwargs: Any) -> None:
        original(subset, *args, **kwargs)
        recorder.observers.tell("on_subset", subset)

    @patch("torch:no_grad.__enter__", "torch:inference_mode.__enter__")
    def enter(original: Any, context: Any) -> Any:
        recorder.observers.tell("on_no_grad")
        return original(context)


OBSERVERS = (Activities, Names, Replicas, Samplers, ShardedBatches, UnwrappedParameters)


def install(recorder: Recorder, timeout: timedelta | None) -> Groups:
    """Record from now on. `timeout` is for groups to which the program gives none."""
    groups, waits = Groups(recorder, timeout), Waits(recorder)
    for observer in OBSERVERS:
        recorder.observers.add(observer(recorder))

    # Each rests on private parts of torch or Python, which another version may not have.
    parts: dict[str, Callable[[], None]] = {
        "the creation of groups": groups.install,
        "waits for asynchronous calls": waits.install,
        "collectives": lambda: calls.install(recorder, groups, waits),
        "waits for functional collectives": lambda: calls.install_functional(waits),
        "DDP's models": lambda: watch_models(recorder, groups),
        "FSDP's batches": lambda: watch_sharded_models(recorder),
        "optimizers": lambda: watch_optimizers(recorder),
        "samplers": lambda: watch_samplers(recorder),
        "data loading and backward passes": lambda: watch_activities(recorder),
        "threads": lambda: recorder.threads.install(recorder.sources),
    }
    for what, part in parts.items():
        try:
            part()
        except (AttributeError, ImportError, TypeError, RuntimeError) as error:
            recorder.lose(what, error)
    if hasattr(os, "register_at_fork"):  # A DataLoader worker is not the rank.
        os.register_at_fork(after_in_child=recorder.stop)
    return groups
