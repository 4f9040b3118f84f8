"""Installs the hooks. A Python kernel for each c10d operator sees every call, DDP's too.

Patching `dist.all_reduce` would miss the calls that DDP makes from C++. Everything passes
torch's dispatcher, though, where a kernel at the BackendSelect key runs just before gloo's.
"""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ddplab._record.groups import Groups
from ddplab._record.operators import (
    IN_PLACE,
    MIXING,
    OPERATORS,
    Operator,
    dtype_and_shape,
    first_tensor,
    has_gaps,
    pieces,
)
from ddplab._record.recorder import Arguments, Recorder
from ddplab._record.samplers import Samplers
from ddplab._record.training import Training
from ddplab._record.waits import Pending, Waits
from ddplab._trace.events import Group, Refused

_KEY = "BackendSelect"
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_ALL_REDUCE, _KIND = inspect.unwrap(dist.all_reduce).__code__, dist.ReduceOp.RedOpType
_NO_TIMEOUT_MS = 30 * 60 * 1000  # what torch passes where the program gave none
# A kernel goes when its library is freed.
kernels: list[tuple[torch.library.Library, Any, Callable[..., Any]]] = []


def install(recorder: Recorder, timeout: timedelta | None) -> Groups:
    """Record from now on. `timeout` is for groups to which the program gives none."""
    groups, waits = Groups(recorder, timeout), Waits(recorder)
    training = Training(recorder, groups)
    samplers = Samplers(recorder, training)

    def calls() -> None:
        for name, operator in OPERATORS.items():
            if packet := getattr(torch.ops.c10d, name, None):
                watchers = recorder, groups, waits, training, samplers
                register(packet.default, _kernel(packet.default, operator, *watchers))

    def functional() -> None:
        wait_tensor = torch.ops._c10d_functional.wait_tensor.default

        def kernel(keys: Any, tensor: torch.Tensor) -> torch.Tensor:
            return waits.wait_tensor(lambda: wait_tensor.redispatch(keys & _BELOW, tensor), tensor)

        register(wait_tensor, kernel)

    # Each rests on private parts of torch or Python, which another version may not have.
    parts: dict[str, Callable[[], list[Callable[..., Any]] | None]] = {
        "the creation of groups": groups.install,
        "waits for asynchronous calls": waits.install,
        "collectives": calls,
        "waits for functional collectives": functional,
        "DDP's batches and optimizer steps": training.install,
        "samplers": samplers.install,
        "threads": lambda: _follow_threads(recorder),
    }
    for lost, part in parts.items():
        try:
            for wrapper in part() or ():
                _never_compile(wrapper)
        except (AttributeError, TypeError, RuntimeError) as error:
            print(
                f"ddplab cannot see {lost} in torch {torch.__version__}: {error}", file=sys.stderr
            )
    if hasattr(os, "register_at_fork"):  # A DataLoader worker is not the rank.
        os.register_at_fork(after_in_child=lambda: setattr(recorder, "is_on", False))
    return groups


def register(overload: Any, kernel: Callable[..., Any]) -> None:
    _never_compile(kernel)
    library = torch.library.Library(overload.namespace, "IMPL")
    library.impl(overload, kernel, _KEY, with_keyset=True)
    kernels.append((library, overload, kernel))


def _never_compile(function: Callable[..., Any]) -> None:
    """As torch.compiler.disable, which would cost each new interpreter seconds of imports."""
    with contextlib.suppress(AttributeError):  # Without it, only torch.compile is the worse.
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _kernel(
    overload: Any,
    operator: Operator,
    recorder: Recorder,
    groups: Groups,
    waits: Waits,
    training: Training,
    samplers: Samplers,
) -> Callable[..., Any]:
    names = [argument.name for argument in overload._schema.arguments]
    redispatch = overload.redispatch
    returns_work = bool(overload._schema.returns)  # monitored_barrier blocks, and returns nothing
    reduce_ops: dict[object, int] = {}

    def kernel(keys: Any, *args: Any) -> Any:
        given = dict(zip(names, args, strict=False))  # Trailing defaults are left out.
        group = recorder.is_on and groups.find(dist.ProcessGroup.unbox(given["process_group"]))
        if not group or keys.has(torch._C.DispatchKey.Meta):
            return redispatch(keys & _BELOW, *args)

        task = torch._C._current_graph_task_id()
        in_backward = task != -1
        place, continues = recorder.place(sys._getframe().f_back, in_backward)
        thread = recorder.thread(in_backward)
        is_batched = waits.is_in_batch
        is_async = given.get("async_op", True) and returns_work
        is_async = is_async and not (is_batched or place.waited_in_cpp)
        name = place.name
        if in_backward:
            is_gradient = is_async and operator.op == "all_reduce"
            name = "gradient {op} in backward()" if is_gradient else "{op} in backward()"
        arguments = _arguments(operator, given, group, reduce_ops if place.is_autograds else {})
        call = recorder.begin(arguments, place, name, continues, thread, blocks=not is_async)
        if in_backward:
            training.saw_gradient(args[0])
        elif operator.op in MIXING and not place.waited_in_cpp:
            recorder.note_names(call, place, sys._getframe().f_back)
        if not returns_work:
            return recorder.until_done(thread, redispatch, keys & _BELOW, *args)
        try:
            result = redispatch(keys & _BELOW, *args)
        except Exception:
            recorder.write(Refused(call, thread))
            raise

        if is_batched:
            return result
        if is_async and place.is_autograds:
            waits.expect_after_backward(call, task)
            return result
        # The call has only been queued. The caller of a synchronous one is about to wait for it,
        # so we may as well. A backend that orders such calls on a GPU stream gives no handle.
        work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        if not is_async:
            recorder.until_done(thread, bool if work is None else waits.plain_wait, work)
            if samplers.padded_length and operator.op in ("all_reduce", "reduce"):
                samplers.saw_sum(call, args[0][0])
        elif work is not None:
            from_anyone = operator.op == "recv" and arguments.peer is None
            pending = Pending(call, group.ranks if from_anyone else ())
            waits.expect(pending, work, first_tensor(args[0]))
            if in_backward and operator.op not in ("send", "recv"):
                waits.expect_after_backward(call, task)
        return result

    return kernel


def _arguments(
    operator: Operator, given: dict[str, Any], group: Group, reduce_ops: dict[object, int]
) -> Arguments:
    """`reduce_ops` remembers the op of a gradient bucket, which is slow to ask torch for."""
    dtype, shape = dtype_and_shape(given[operator.tensor]) if operator.tensor else (None, ())
    peer = given.get("root_rank", given.get("dst", given.get("src")))
    reduce = given.get("reduce_op")
    if reduce is not None:
        bucket = group.name, shape
        reduce = reduce_ops[bucket] = reduce_ops[bucket] if bucket in reduce_ops else _op_of(reduce)
    members = len(group.ranks)
    return Arguments(
        operator.op,
        group.name,
        dtype,
        shape,
        group.ranks[peer] if peer is not None and 0 <= peer < members else peer,
        reduce,
        given.get("tag", 0),
        pieces(given, operator.sends, members),
        pieces(given, operator.expects, members),
        0 < given.get("timeout", 0) < _NO_TIMEOUT_MS,
        operator.op in IN_PLACE and any(map(has_gaps, given[operator.tensor or ""])),
    )


def _op_of(boxed: Any) -> int:
    """Asking torch is slow. The usual caller knows it too."""
    caller = sys._getframe(2).f_back  # of the kernel
    if caller and caller.f_code is _ALL_REDUCE and type(op := caller.f_locals["op"]) is _KIND:
        return int(op.value)
    try:
        return int(boxed.op())
    except AttributeError:  # Torch 2.9 cannot say, so only all_reduce's ops are compared there.
        return int(_KIND.__members__["SUM"].value)


def _follow_threads(recorder: Recorder) -> None:
    """A rank is not stuck while another of its threads could still send."""
    thread: Any = threading.Thread
    original = thread._bootstrap_inner  # private; start() returns only once it has begun

    @functools.wraps(original)
    def bootstrap(self: threading.Thread) -> None:
        if not recorder.is_on:  # After a fork, the recorder's lock may be held for ever.
            original(self)
            return
        recorder.thread_started(threading.get_ident(), self.daemon)
        try:
            original(self)
        finally:
            if recorder.is_on:
                recorder.thread_ended(threading.get_ident())

    thread._bootstrap_inner = bootstrap
