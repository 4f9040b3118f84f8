"""A Python kernel for each c10d operator, which sees every call, DDP's too.

Patching `dist.all_reduce` would miss the calls that DDP makes from C++. Everything passes
torch's dispatcher, though, where a kernel at the BackendSelect key runs just before gloo's.

The ways in which a program waits for an asynchronous call.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddplab._record import private
from ddplab._record.groups import Groups
from ddplab._record.observers import Made
from ddplab._record.operators import (
    LOCAL,
    OPERATORS,
    Arguments,
    Operator,
    arguments_of,
    first_tensor,
)
from ddplab._record.patching import never_compile, patch
from ddplab._record.recorder import Recorder
from ddplab._trace.events import Claimed, Group, Refused

_MOST_TENSORS = 1024


class Pending(NamedTuple):
    call: int
    senders: tuple[int, ...] = ()  # the group's ranks, for a receive from any of them


class Waits:
    def __init__(self, recorder: Recorder) -> None:
        self.plain_wait = dist.Work.wait
        self._recorder = recorder
        self._handles: weakref.WeakKeyDictionary[Any, Pending] = weakref.WeakKeyDictionary()
        self._latest = threading.local()
        self._tensors: dict[int, Pending] = {}  # by the address of the call's output
        self._backward: dict[int, list[int]] = {}  # the calls of each running backward pass

    def install(self) -> None:
        self._backward_pass = private.get(private.BACKWARD_PASS)
        work, future = "torch.distributed:Work", private.FUTURE
        patch(f"{work}.wait", f"{future}.wait")(self._wait)
        patch(f"{private.FAKE_WORK}.wait")(self._wait)
        patch(f"{work}.get_future", f"{future}.then")(self._derive)
        patch(f"{work}.is_completed")(self._poll)
        patch(private.BROADCAST_BUFFERS)(self._broadcast_buffers)

    @property
    def is_in_batch(self) -> bool:
        return getattr(self._latest, "is_in_batch", False)

    def expect(self, pending: Pending, work: dist.Work, output: torch.Tensor | None) -> None:
        # Keep the handle alive until the operator returns. The caller then gets this same Python
        # object, and we recognise it when the caller waits for it.
        self._latest.work = work
        self._handles[work] = pending
        if output is not None and output.layout is torch.strided:
            self._tensors[output.data_ptr()] = pending
            if len(self._tensors) > _MOST_TENSORS:
                self._tensors.pop(next(iter(self._tensors)), None)

    def expect_after_backward(self, call: int, task: int) -> None:
        """DDP waits for its gradients in C++, in a callback at the end of the backward pass.

        The engine runs callbacks in order. Ours is queued before DDP's, and queues one more,
        which therefore runs after DDP's: together they bracket the wait.
        """
        queue = private.get(private.AFTER_BACKWARD)

        def before() -> None:
            calls = tuple(self._backward.pop(task))
            self._latest.work = None
            thread = self._recorder.threads.current(in_backward=True)
            self._recorder.wait(calls, thread)
            queue(lambda: self._recorder.done(thread))

        if task not in self._backward:
            self._backward[task] = []
            queue(before)
        self._backward[task].append(call)

    def wait_tensor(self, wait: Callable[[], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
        """Functional collectives wait for a tensor, not for a handle."""
        pending = None
        with contextlib.suppress(RuntimeError):  # a tensor without storage, while compiling
            pending = self._tensors.pop(tensor.data_ptr(), None)
        if pending is None:
            return wait()
        return self._recorder.until_done(self._announce(pending, bounded=False), wait)

    def _announce(self, pending: Pending, bounded: bool) -> int:
        self._latest.work = None
        thread = self._recorder.threads.current(self._backward_pass() != -1)
        self._recorder.wait((pending.call,), thread, bounded)
        return thread

    def _broadcast_buffers(self, original: Any, /, *args: Any) -> Any:
        """DDP starts a broadcast for each dtype of its buffers, then waits for them all in C++."""
        self._latest.is_in_batch = True
        try:
            return self._recorder.until_done(self._recorder.threads.current(), original, *args)
        finally:
            self._latest.is_in_batch = False

    def _wait(self, original: Any, handle: Any, /, *args: Any, **kwargs: Any) -> Any:
        pending = self._handles.get(handle)
        if pending is None:
            return original(handle, *args, **kwargs)
        thread = self._announce(pending, bounded=any(args) or any(kwargs.values()))
        try:
            result = original(handle, *args, **kwargs)
        except BaseException:
            self._recorder.done(thread, failed=True)
            raise
        self._recorder.observers.tell("on_waited", pending.call)
        source = None
        if pending.senders:
            source = pending.senders[private.get(private.SOURCE_RANK)(handle)]
        self._recorder.done(thread, source=source)
        return result

    def _derive(self, original: Any, handle: Any, /, *args: Any, **kwargs: Any) -> Any:
        """To wait for a future that comes from a call's handle is to wait for the call."""
        future = original(handle, *args, **kwargs)
        if pending := self._handles.get(handle):
            self._handles[future] = Pending(pending.call)
            self._recorder.write(Claimed(pending.call))
        return future

    def _poll(self, original: Any, handle: Any) -> bool:
        is_done: bool = original(handle)
        if is_done and (pending := self._handles.get(handle)):
            self._recorder.write(Claimed(pending.call))
        return is_done


# torch unregisters a kernel when its Library is freed, so we keep them all here.
kernels: list[tuple[torch.library.Library, Any, Callable[..., Any]]] = []


def install(recorder: Recorder, groups: Groups, waits: Waits) -> None:
    for name, overload in c10d_operators().items():
        if name in OPERATORS:
            register(overload, _Kernel(overload, OPERATORS[name], recorder, groups, waits).run)
        elif name not in LOCAL:
            register(overload, _unknown(overload, recorder))


@functools.cache
def c10d_operators() -> dict[str, Any]:
    """This torch's c10d operators, by name. Cached, since it scans thousands of operators."""
    every = (name.partition("::") for name in private.get(private.ALL_OPERATORS)())
    names = [name for namespace, _, name in every if namespace == "c10d" and "." not in name]
    return {name: getattr(torch.ops.c10d, name).default for name in names}


def _unknown(overload: Any, recorder: Recorder) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_on:
            reason = LookupError(f"it is new in torch {torch.__version__}. Upgrade ddplab")
            recorder.lose(f"calls of {overload.name()}", reason)
        return overload.redispatch(keys & _keys_below(), *args, **kwargs)

    return kernel


def install_functional(waits: Waits) -> None:
    wait_tensor, below = private.get(private.WAIT_TENSOR), _keys_below()

    def kernel(keys: Any, tensor: torch.Tensor) -> torch.Tensor:
        return waits.wait_tensor(lambda: wait_tensor.redispatch(keys & below, tensor), tensor)

    register(wait_tensor, kernel)


def register(overload: Any, kernel: Callable[..., Any]) -> None:
    library = torch.library.Library(overload.namespace, "IMPL")
    library.impl(overload, never_compile(kernel), "BackendSelect", with_keyset=True)
    kernels.append((library, overload, kernel))


def _keys_below() -> Any:
    return private.get(private.KEYS_AFTER)(private.get(private.DISPATCH_KEY).BackendSelect)


def _require_the_peer(op: str, given: dict[str, Any], group: Group) -> None:
    """gloo does not check it, and then crashes or blocks where no timeout reaches."""
    peer = given.get("dst", given.get("src", 0))
    if not 0 <= peer < len(group.ranks):
        raise ValueError(
            f"{op} names rank {peer}, but the ranks go from 0 to {len(group.ranks) - 1} "
            "(raised by ddplab, since the backend does not check it)"
        )


class _Kernel:
    def __init__(
        self, overload: Any, operator: Operator, recorder: Recorder, groups: Groups, waits: Waits
    ) -> None:
        self._operator, self._redispatch = operator, overload.redispatch
        self._recorder, self._groups, self._waits = recorder, groups, waits
        schema = private.get(private.SCHEMA)(overload.name(), "")
        self._names = [argument.name for argument in schema.arguments]
        self._returns_work = bool(schema.returns)  # monitored_barrier blocks, and returns nothing
        self._below, self._meta = _keys_below(), private.get(private.DISPATCH_KEY).Meta
        self._backward_pass = private.get(private.BACKWARD_PASS)
        self._buckets: dict[object, Arguments] = {}

    def run(self, keys: Any, *args: Any) -> Any:
        recorder, waits = self._recorder, self._waits
        onward: Callable[[], Any] = functools.partial(self._redispatch, keys & self._below, *args)
        given = dict(zip(self._names, args, strict=False))  # Trailing defaults are left out.
        handle = dist.ProcessGroup.unbox(given["process_group"])
        if self._groups.adapt:
            operator = functools.partial(self._redispatch, keys & self._below)
            onward = self._groups.adapt(self._operator.op, handle, given, operator)
        group = self._groups.find(handle) if recorder.is_on else None
        if not group or keys.has(self._meta):
            return onward()
        if self._groups.checks_peers:
            _require_the_peer(self._operator.op, given, group)

        task = self._backward_pass()
        thread = recorder.threads.current(in_backward=task != -1)
        try:
            call, is_async = self._begin(given, group, thread, sys._getframe().f_back, task != -1)
        except Exception as error:
            recorder.lose(f"a call of {self._operator.op}", error, missed_calls=True)
            return onward()
        recorder.observers.tell("on_call", call)
        if not self._returns_work:
            return recorder.until_done(thread, onward)
        try:
            result = onward()
        except Exception:
            recorder.write(Refused(call.number, thread))
            raise

        if waits.is_in_batch:
            return result
        if is_async and call.place.is_autograds:
            waits.expect_after_backward(call.number, task)
            return result
        # The call has only been queued. The caller of a synchronous one is about to wait for it,
        # so we wait here, where the end can be recorded. A backend that orders such calls on a GPU
        # stream gives no handle, and `bool` then serves as a wait that does nothing.
        work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        if not is_async:
            recorder.until_done(thread, bool if work is None else waits.plain_wait, work)
            recorder.observers.tell("on_result", call)
        elif work is not None:
            from_anyone = call.op == "recv" and "src" not in given
            pending = Pending(call.number, group.ranks if from_anyone else ())
            waits.expect(pending, work, first_tensor(args[0]))
            if call.in_backward and call.op not in ("send", "recv"):
                waits.expect_after_backward(call.number, task)
        return result

    def _begin(
        self,
        given: dict[str, Any],
        group: Group,
        thread: int,
        frame: FrameType | None,
        in_backward: bool,
    ) -> tuple[Made, bool]:
        """Write the call down, and say whether its caller goes on without waiting."""
        op = self._operator.op
        place, continues = self._recorder.place(frame, in_backward)
        is_async = given.get("async_op", True) and self._returns_work
        is_batched = self._waits.is_in_batch  # DDP's buffers
        is_async = is_async and not (is_batched or place.waited_in_cpp)
        source = place.origin, place.via
        if in_backward and is_async and op == "all_reduce":
            source = "gradients", "backward"
        elif in_backward:
            source = "library" if place.origin == "user" else place.origin, "backward"
        if (place.is_autograds and op == "all_reduce") or (is_batched and op == "broadcast"):
            arguments = self._bucket(given, group)
        else:
            arguments = arguments_of(self._operator, given, group, frame)
        if self._groups.may_time_out(group, place):
            arguments = arguments._replace(bounded=True)
        number = self._recorder.begin(arguments, place, source, continues, thread, not is_async)
        tensors = given[self._names[0]]
        return Made(number, op, group.name, arguments, tensors, place, frame, in_backward), is_async

    def _bucket(self, given: dict[str, Any], group: Group) -> Arguments:
        """Cache the arguments of DDP's own calls: they are slow to read, and never change."""
        bucket = given["tensors"][0]
        key = group.name, given.get("root_rank"), bucket.dtype, bucket.shape
        if key not in self._buckets:
            self._buckets[key] = arguments_of(self._operator, given, group, None)
        return self._buckets[key]
