"""The ways in which a program waits for an asynchronous call."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddplab._record.recorder import Recorder
from ddplab._trace.events import Claimed, Done, Wait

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

    def install(self) -> list[Callable[..., Any]]:
        """Wrap the methods of Work and Future, and return the wrappers."""
        work: Any = dist.Work
        future: Any = torch._C.Future  # the base of torch.futures.Future, and what Work gives
        work.wait, future.wait = self._watched(work.wait), self._watched(future.wait)
        work.get_future, future.then = (
            self._passed_on(work.get_future),
            self._passed_on(future.then),
        )
        work.is_completed = self._polled(work.is_completed)
        module: Any = dist
        module._broadcast_coalesced = self._batched(module._broadcast_coalesced)
        return [work.wait, work.get_future, module._broadcast_coalesced]

    @property
    def is_in_batch(self) -> bool:
        return getattr(self._latest, "is_in_batch", False)

    def expect(self, pending: Pending, work: dist.Work, output: torch.Tensor | None) -> None:
        # The caller gets this very object, provided that it lives until the operator returns.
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
        queue = torch.autograd.Variable._execution_engine.queue_callback

        def before() -> None:
            calls = tuple(self._backward.pop(task))
            self._latest.work = None
            thread = self._recorder.thread(in_backward=True)
            self._recorder.write(Wait(calls, time.time(), thread))
            queue(lambda: self._recorder.write(Done(time.time(), thread)))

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
        thread = self._recorder.thread(torch._C._current_graph_task_id() != -1)
        self._recorder.write(Wait((pending.call,), time.time(), thread, bounded))
        return thread

    def _batched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """DDP starts a broadcast for each dtype of its buffers, then waits for them all in C++."""

        @functools.wraps(original)
        def broadcast(*args: Any) -> Any:
            self._latest.is_in_batch = True
            try:
                return self._recorder.until_done(self._recorder.thread(), original, *args)
            finally:
                self._latest.is_in_batch = False

        return broadcast

    def _watched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wait(handle: Any, *args: Any, **kwargs: Any) -> Any:
            pending = self._handles.get(handle)
            if pending is None:
                return original(handle, *args, **kwargs)
            thread = self._announce(pending, bounded=any(args) or any(kwargs.values()))
            done = Done(0.0, thread, failed=True)
            try:
                result = original(handle, *args, **kwargs)
                done.failed = False
                if pending.senders:
                    done.source = pending.senders[handle._source_rank()]
                return result
            finally:
                done.time = time.time()
                self._recorder.write(done)

        return wait

    def _passed_on(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def derive(handle: Any, *args: Any, **kwargs: Any) -> Any:
            future = original(handle, *args, **kwargs)
            if pending := self._handles.get(handle):
                self._handles[future] = Pending(pending.call)
                self._recorder.write(Claimed(pending.call))
            return future

        return derive

    def _polled(self, original: Callable[[Any], bool]) -> Callable[[Any], bool]:
        def is_completed(handle: Any) -> bool:
            is_done = original(handle)
            if is_done and (pending := self._handles.get(handle)):
                self._recorder.write(Claimed(pending.call))
            return is_done

        return is_completed
