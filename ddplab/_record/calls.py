"""Sees every collective, send and receive that a rank makes, and every wait for one.

Patching `dist.all_reduce` would miss the calls that DDP makes from C++. But every call passes
through torch's dispatcher, which picks the function, or "kernel", that runs an operator. A call
goes through a series of dispatch keys, and each key may have a kernel. We register a Python kernel
at the key BackendSelect, which comes just before the backend's kernel:

    dist.all_reduce(), or DDP's C++  ──▶  our kernel  ──▶  gloo or NCCL

Our kernel records the call, and passes it on. A call with `async_op=True` returns at once, and the
rank blocks only later, for example in `work.wait()`. `Waits` records those waits.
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
from ddplab._record.observers import Observer, RecordedCall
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

_MOST_TENSORS = 1024  # `Waits` remembers the output tensors of this many asynchronous calls.


class _Pending(NamedTuple):
    """An asynchronous call that the program may wait for later."""

    call: int
    senders: tuple[int, ...] = ()  # the ranks that may answer a `recv` that names no source


class Waits(Observer):
    """Records when the rank waits for an asynchronous call, in whichever way it does so."""

    sees = "waits for asynchronous calls"

    def __init__(self, recorder: Recorder) -> None:
        self.plain_wait = dist.Work.wait
        self._recorder = recorder
        self._handles: weakref.WeakKeyDictionary[Any, _Pending] = weakref.WeakKeyDictionary()
        self._latest = threading.local()
        self._tensors: dict[int, _Pending] = {}  # by the address of the call's output
        self._backward: dict[int, list[int]] = {}  # the calls made by each running backward pass
        # For each callback that has not finished, an event that it will set, and its future.
        self._callbacks: dict[threading.Event, Any] = {}

    def install(self) -> None:
        self._backward_pass = private.get(private.BACKWARD_PASS)
        work, future = "torch.distributed:Work", private.FUTURE
        patch(f"{work}.wait", f"{future}.wait")(self._wait)
        patch(f"{private.FAKE_WORK}.wait")(self._wait)
        patch(f"{work}.get_future", f"{future}.then")(self._derive_future)
        if not self._recorder.is_standalone:
            patch(f"{future}.then", f"{future}.add_done_callback")(self._add_callback)
        patch(f"{work}.is_completed")(self._poll)
        patch(private.BROADCAST_BUFFERS)(self._broadcast_buffers)

    def on_reopen(self) -> None:
        self._handles.clear()
        self._tensors.clear()

    def on_program_end(self) -> None:
        """gloo runs callbacks on its own threads. Let them finish, since they may make calls."""
        while self._callbacks:
            for finished, future in self._callbacks.copy().items():
                with contextlib.suppress(RuntimeError):  # The callback runs after an error too.
                    future.wait()
                finished.wait()

    @property
    def is_in_batch(self) -> bool:
        """Whether DDP is broadcasting its buffers, with several calls that share one wait."""
        return getattr(self._latest, "is_in_batch", False)

    def expect(self, pending: _Pending, work: dist.Work, output: torch.Tensor | None) -> None:
        """Remember a call's handle and output, so that we recognise a later wait for either one."""
        # Keep the handle alive until the operator returns. The caller then gets this same Python
        # object, and not a new wrapper around the C++ handle.
        self._latest.work = work
        self._handles[work] = pending
        if output is not None and output.layout is torch.strided:
            self._tensors[output.data_ptr()] = pending
            if len(self._tensors) > _MOST_TENSORS:
                self._tensors.pop(next(iter(self._tensors)), None)

    def expect_after_backward(self, call: int, task: int) -> None:
        """Record the wait for a call at the end of the backward pass whose id is `task`.

        DDP waits for its gradients in C++, in a callback that autograd runs at the end of
        backward(). Autograd runs callbacks in order. Our first callback is queued before DDP's, and
        records that the wait begins. It queues a second callback, which runs after DDP's and
        records that the wait is over.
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
        """Functional collectives return no handle, so the program waits for the output tensor."""
        pending = None
        with contextlib.suppress(RuntimeError):  # Under torch.compile, it may have no storage.
            pending = self._tensors.pop(tensor.data_ptr(), None)
        if pending is None:
            return wait()
        return self._recorder.until_done(self._write_wait(pending, bounded=False), wait)

    def _write_wait(self, pending: _Pending, bounded: bool) -> int:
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
        thread = self._write_wait(pending, bounded=any(args) or any(kwargs.values()))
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

    def _derive_future(self, original: Any, handle: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Note a future that comes from a call's handle. Waiting for it is waiting for the call."""
        future = original(handle, *args, **kwargs)
        if pending := self._handles.get(handle):
            self._handles[future] = _Pending(pending.call)
            self._recorder.write(Claimed(pending.call))
        return future

    def _add_callback(self, original: Any, future: Any, callback: Any) -> Any:
        if future not in self._handles:
            return original(future, callback)
        finished = threading.Event()

        def watched(done: Any) -> Any:
            try:
                return callback(done)
            finally:
                del self._callbacks[finished]
                finished.set()

        self._callbacks[finished] = future
        return original(future, watched)

    def _poll(self, original: Any, handle: Any) -> bool:
        """A program that has seen `is_completed()` return True need not call `wait()` too."""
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
            register(overload, _unknown_operator_kernel(overload, recorder))


@functools.cache
def c10d_operators() -> dict[str, Any]:
    """This torch's c10d operators, by name. Cached, since it scans thousands of operators."""
    every = (name.partition("::") for name in private.get(private.ALL_OPERATORS)())
    names = [name for namespace, _, name in every if namespace == "c10d" and "." not in name]
    return {name: getattr(torch.ops.c10d, name).default for name in names}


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
    """The dispatch keys after ours. Redispatching with only these passes a call to the backend."""
    return private.get(private.KEYS_AFTER)(private.get(private.DISPATCH_KEY).BackendSelect)


def _unknown_operator_kernel(overload: Any, recorder: Recorder) -> Callable[..., Any]:
    """A kernel for an operator that ddplab does not know. It warns, and passes the call on."""

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_on:
            reason = LookupError(f"it is new in torch {torch.__version__}. Upgrade ddplab")
            recorder.lose(f"calls of {overload.name()}", reason)
        return overload.redispatch(keys & _keys_below(), *args, **kwargs)

    return kernel


class _Kernel:
    """The kernel for one operator. `run` is on the path of every call, so it must stay fast."""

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
        group = self._groups.describe(handle) if recorder.is_on else None
        if not group or keys.has(self._meta):
            return onward()
        group = self._groups.for_device(group, args[0])
        if self._groups.checks_peers:
            _require_the_peer(self._operator.op, given, group)

        task = self._backward_pass()
        thread = recorder.threads.current(in_backward=task != -1)
        try:
            caller, is_batched = sys._getframe().f_back, waits.is_in_batch
            call, is_async = self._begin(given, group, thread, caller, task != -1, is_batched)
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

        if is_batched:
            return result
        if is_async and call.place.by_autograd:
            waits.expect_after_backward(call.number, task)
            return result
        # So far the backend has only queued the call. If the call is synchronous, the caller is
        # about to wait for it, so we wait here instead, where we can record the end. NCCL returns
        # no handle for a synchronous call, and `bool` then serves as a wait that does nothing.
        work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        if not is_async:
            recorder.until_done(thread, bool if work is None else waits.plain_wait, work)
            recorder.observers.tell("on_result", call)
        elif work is not None:
            from_anyone = call.op == "recv" and "src" not in given
            pending = _Pending(call.number, group.ranks if from_anyone else ())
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
        is_batched: bool,
    ) -> tuple[RecordedCall, bool]:
        """Record that the call starts. Also return whether its caller goes on without waiting."""
        op = self._operator.op
        site, continues = self._recorder.call_site(frame, in_backward)
        is_async = given.get("async_op", True) and self._returns_work
        is_async = is_async and not (is_batched or site.waited_in_cpp)
        source = site.origin, site.via
        if in_backward and is_async and op == "all_reduce":
            source = "gradients", "backward"
        elif in_backward:
            source = "library" if site.origin == "user" else site.origin, "backward"
        if (site.by_autograd and op == "all_reduce") or (is_batched and op == "broadcast"):
            arguments = self._bucket_arguments(given, group)
        else:
            arguments = arguments_of(self._operator, given, group, frame)
        if arguments.tag and group.backend in ("nccl", "cuda:nccl"):  # NCCL ignores tags.
            arguments = arguments._replace(tag=0)
        if self._groups.may_time_out(group, site):
            arguments = arguments._replace(bounded=True)
        number = self._recorder.begin(arguments, site, source, continues, thread, not is_async)
        tensors, inputs = given[self._names[0]], given.get(self._operator.tensor or "")
        return RecordedCall(
            number, op, group.name, arguments, tensors, inputs, site, frame, in_backward
        ), is_async

    def _bucket_arguments(self, given: dict[str, Any], group: Group) -> Arguments:
        """The arguments of a call for one of DDP's buckets, the flat tensors that DDP sends.

        They are cached, because they are slow to read and are the same in every step.
        """
        bucket = given["tensors"][0]
        key = group.name, given.get("root_rank"), bucket.dtype, bucket.shape
        if key not in self._buckets:
            self._buckets[key] = arguments_of(self._operator, given, group, None)
        return self._buckets[key]


def _require_the_peer(op: str, given: dict[str, Any], group: Group) -> None:
    """Reject a send or receive that names a missing rank. gloo would crash, or block for ever."""
    peer = given.get("dst", given.get("src", 0))
    if not 0 <= peer < len(group.ranks):
        raise ValueError(
            f"{op} names rank {peer}, but the ranks go from 0 to {len(group.ranks) - 1} "
            "(raised by ddplab, since the backend does not check it)"
        )
