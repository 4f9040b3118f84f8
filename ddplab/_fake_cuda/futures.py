"""Gives each call on the simulated NCCL a future, and decides when its callbacks run.

On NCCL, `then()` runs its callback at once, and the GPU later runs the callback's kernels after the
call. On the CPU, a callback needs the call's result first. But waiting for that result inside
`then()` would hang this correct ring, since no rank would reach its receive:

    sent = dist.isend(mine, right).get_future().then(callback)
    dist.recv(theirs, left)     # The receive starts, then `callback` runs, then the rank waits.

So we defer a callback for as long as the rank only starts sends and receives. The callback runs
before the rank next waits or starts a collective, and at the latest when the program or cell ends.
A callback therefore never comes too late for a peer that needs it.

Where we see that deferring would change the program, or where we must wait for a call that the
program is not waiting for yet and the call does not finish, we raise NotSimulatedError.

Only this file completes these futures, so no callback is ever pending inside gloo. gloo would run
the callback on a thread of its own, and the callback's calls would race with the program's.
"""

import atexit
import contextlib
import functools
import inspect
import sys
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddplab._fake_cuda.callers import sees_gpus
from ddplab._fake_cuda.refusals import NotSimulatedError
from ddplab._record import private
from ddplab._record.patching import patch

_LONGEST_WAIT = 10.0  # seconds for which we wait for a call on behalf of its callback
DEFERRED = "NCCL runs a future's callback at once, but the simulation had to defer it"

Works = tuple[dist.Work, ...]


class _Callback(NamedTuple):
    function: Callable[..., object]
    needs: Works  # the calls that must finish before the callback can run
    variables: dict[str, object]  # the outer variables that it uses, as they were at `then()`
    overtaken_by: set[object]  # the routes of the messages that the program has started since


deferred: list[_Callback] = []  # the callbacks that have not run yet, oldest first


class Futures:
    def __init__(self) -> None:
        self._unfinished: dict[dist.Work, torch.futures.Future[Any]] = {}
        # The calls behind each of our futures, and behind each future that is derived from ours.
        self._needs: weakref.WeakKeyDictionary[Any, Works] = weakref.WeakKeyDictionary()
        self._running: _Callback | None = None
        self._gap: NotSimulatedError | None = None
        future = private.FUTURE
        patch(f"{future}.then", f"{future}.add_done_callback")(self._add_callback)
        patch(f"{future}.wait", f"{future}.value")(self._wait)
        patch(f"{future}.done")(self._poll)
        patch("torch.futures:collect_all")(self._collect)
        patch("torch.nn.parallel:DistributedDataParallel.register_comm_hook")(self._register_hook)
        atexit.register(run_remaining_callbacks)

        @patch("torch.futures:wait_all")
        def wait_all(original: Any, futures: list[Any]) -> Any:
            self._finish_calls_of(*futures)  # torch would wait in C++, where we cannot see it.
            return original(futures)

        @patch(
            *("torch.cuda:synchronize", "threading:Event.wait", "queue:Queue.get"),
            "torch.distributed:destroy_process_group",
            "torch.distributed.distributed_c10d:destroy_process_group",
        )
        def after_callbacks(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if deferred and sees_gpus(sys._getframe(2)):  # ddplab's own threads wait too.
                self.run_callbacks()
            return original(*args, **kwargs)

    def of(self, work: dist.Work) -> torch.futures.Future[Any]:
        """The future of a call. It is completed by `finish`, after a wait for the call."""
        future = self._unfinished.setdefault(work, torch.futures.Future())
        self._needs[future] = (work,)
        return future

    def finish(self, work: dist.Work, outputs: list[torch.Tensor]) -> None:
        if (future := self._unfinished.pop(work, None)) is not None:
            future.set_result(outputs)  # This runs the callbacks, and catches their errors.
        gap, self._gap = self._gap, None
        if gap:
            raise gap

    def before_message(self, route: object) -> None:
        """Messages on one route pair up by their order, which deferring must not change."""
        if self._running and route in self._running.overtaken_by:
            raise NotSimulatedError(f"{DEFERRED}, and a later message overtook its message")
        for callback in deferred:
            callback.overtaken_by.add(route)

    def run_callbacks(self, wanted: Works = ()) -> None:
        """Run the deferred callbacks, before the program waits for the calls in `wanted`."""
        if not deferred:
            return
        callbacks, outer = deferred.copy(), self._running
        deferred.clear()
        for callback in callbacks:
            now = _outer_variables(callback.function)
            for name, value in callback.variables.items():
                if now.get(name) is not value:
                    raise NotSimulatedError(f"{DEFERRED}, and `{name}` has changed since")
        try:
            for self._running in callbacks:
                for work in self._open(self._running.needs):
                    # If the program waits for this call anyway, and no callback could run without
                    # the call, then a hang here is a hang on NCCL too.
                    if work in wanted and all(work in c.needs for c in callbacks if self._waits(c)):
                        work.wait()
                    else:
                        _wait_for_a_while(work)
                    self.run_callbacks()  # A callback may have added callbacks of its own.
        finally:
            self._running = outer

    def _open(self, works: Works) -> Works:
        return tuple(work for work in works if work in self._unfinished)

    def _waits(self, callback: _Callback) -> bool:
        return bool(self._open(callback.needs))

    def _calls_of(self, *futures: Any) -> Works:
        return self._open(tuple(work for one in futures for work in self._needs.get(one, ())))

    def _finish_calls_of(self, *futures: Any) -> None:
        self.run_callbacks(self._calls_of(*futures))
        for work in self._calls_of(*futures):
            work.wait()

    def _add_callback(self, original: Any, future: Any, callback: Any) -> Any:
        if not (needs := self._calls_of(future)):
            return original(future, callback)
        is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        def in_the_same_modes(finished: Any) -> Any:
            try:
                with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
                    return callback(finished)
            except NotSimulatedError as gap:  # torch would catch it, so `finish` raises it again.
                self._gap = gap
                raise

        deferred.append(_Callback(callback, needs, _outer_variables(callback), set()))
        if (derived := original(future, in_the_same_modes)) is not None:
            self._needs[derived] = needs
        if threading.current_thread() is not threading.main_thread():
            self.run_callbacks()  # The main thread may be waiting for this callback already.
        return derived

    def _collect(self, original: Any, futures: list[Any]) -> Any:
        collected = original(futures)
        self._needs[collected] = self._calls_of(*futures)
        return collected

    def _wait(self, original: Any, future: Any) -> Any:
        self._finish_calls_of(future)
        return original(future)

    def _poll(self, original: Any, future: Any) -> Any:
        self.run_callbacks()
        for work in self._calls_of(future):
            work.is_completed()  # If the call has finished, this completes its future.
        return original(future)

    def _register_hook(self, original: Any, ddp: Any, state: object, hook: Any) -> None:
        """DDP waits for a hook's future in C++, so complete that future when the hook returns."""

        @functools.wraps(hook)
        def completed(*args: Any) -> Any:
            future = hook(*args)
            if isinstance(future, private.get(private.FUTURE)):
                self._finish_calls_of(future)
            return future

        original(ddp, state, completed if callable(hook) else hook)


def run_remaining_callbacks() -> None:
    """The rank will start no more calls, so a call that does not finish now is a real hang."""
    while deferred:
        callbacks = deferred.copy()
        deferred.clear()
        for callback in callbacks:
            for work in callback.needs:
                work.wait()


def _wait_for_a_while(work: dist.Work) -> None:
    start = time.monotonic()
    try:
        work.wait(timedelta(seconds=_LONGEST_WAIT))
    except RuntimeError:
        if time.monotonic() - start < _LONGEST_WAIT:
            raise
        raise NotSimulatedError(f"{DEFERRED}, and its call has not finished") from None


def _outer_variables(function: Callable[..., object]) -> dict[str, object]:
    """In a loop, `lambda future: parts[i]` would see a later `i` if it ran later."""
    variables: dict[str, object] = {"torch.cuda.current_device()": torch.cuda.current_device()}
    with contextlib.suppress(TypeError, ValueError):  # It is no function, or a variable is unset.
        found = inspect.getclosurevars(function)
        variables |= {**found.globals, **found.nonlocals}
    return variables
