"""Makes the handle of an asynchronous call behave like NCCL's.

Some simulated collectives run on a copy, and have a last step that writes the result into the
caller's tensors. A callback on gloo's future could take that step, but a callback that is still
pending at exit aborts the rank. So the step is taken when the program asks for the result:

    work = dist.reduce_scatter_tensor(part, whole, async_op=True)   # gloo reduces a copy of `whole`
    work.wait()                                                     # now `part` is written

Every handle of NCCL also has a future, and can be polled. gloo's handles for sends and receives
have neither, and only `wait()` completes them. futures.py makes the futures.
"""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ddplab._fake_cuda.futures import Futures
from ddplab._fake_cuda.marks import mark_holder
from ddplab._fake_cuda.refusals import NotSimulatedError
from ddplab._record import private
from ddplab._record.patching import patch

_LONGEST_POLL = 2.0  # seconds for which a program may poll a send or a receive


class Handles:
    def __init__(self, futures: Futures) -> None:
        self._futures = futures
        self._outputs: weakref.WeakKeyDictionary[dist.Work, list[Tensor]]
        self._outputs = weakref.WeakKeyDictionary()
        self._plain: weakref.WeakSet[dist.Work] = weakref.WeakSet()
        self._last_steps: dict[dist.Work, Callable[[], None]] = {}
        # For each send and receive, whether the program has waited for it.
        self._messages: weakref.WeakKeyDictionary[dist.Work, bool] = weakref.WeakKeyDictionary()
        self._first_polls: weakref.WeakKeyDictionary[dist.Work, float] = weakref.WeakKeyDictionary()
        self._latest = threading.local()
        patch("torch.distributed:Work.wait")(self._wait)
        patch("torch.distributed:Work.is_completed")(self._poll)
        patch("torch.distributed:Work.get_future")(self._get_future)
        patch("ddplab._record.calls:Waits.wait_tensor")(self._wait_tensor)

    def add_message(self, work: dist.Work, tensors: list[Tensor]) -> None:
        """Take over the handle of a send or a receive."""
        self._messages[work] = False
        self._add(work, tensors)

    def add_plain(self, work: dist.Work, outputs: list[Tensor]) -> None:
        """Take over the handle of a collective that gloo runs just as NCCL would."""
        self._plain.add(work)
        self._add(work, outputs)

    def add_collective(
        self, work: dist.Work, outputs: list[Tensor], last_step: Callable[[], None], is_async: bool
    ) -> None:
        """Have `last_step` run once gloo has finished, and before the program sees `outputs`."""

        def finish(future: Any = None) -> None:
            if future is not None:
                future.value()  # It raises if the call has failed.
            # Inference mode may write to parameters and inference tensors too.
            with torch.inference_mode(), private.get(private.WITHOUT_MODES)():
                last_step()

        if is_async:
            self._last_steps[work] = finish
            self._add(work, outputs)
        else:  # The caller blocks until gloo has run this callback, so it cannot stay pending.
            work.get_future().then(finish)

    def _add(self, work: dist.Work, outputs: list[Tensor]) -> None:
        self._outputs[work] = outputs
        self._latest.work = work  # Keep it alive, so that the caller gets this same Python object.

    def _finish(self, work: dist.Work) -> None:
        if last_step := self._last_steps.pop(work, None):
            last_step()
        self._futures.finish(work, self._outputs.get(work, []))

    def _wait(self, original: Any, work: dist.Work, /, *args: Any, **kwargs: Any) -> Any:
        self._futures.run_callbacks(wanted=() if args or kwargs else (work,))
        if self._messages.get(work):  # gloo would wait for a second message.
            return True
        result = original(work, *args, **kwargs)
        if work in self._messages:
            self._messages[work] = True
        self._plain.discard(work)
        self._finish(work)
        return result

    def _poll(self, original: Any, work: dist.Work) -> bool:
        self._futures.run_callbacks()
        if self._messages.get(work) is False:
            # The answer stays False, so a loop that waits for True would never end.
            now = time.monotonic()
            if now - self._first_polls.setdefault(work, now) > _LONGEST_POLL:
                raise NotSimulatedError("gloo cannot poll a send or a receive, as NCCL can")
        is_done: bool = original(work)
        if is_done and (work in self._last_steps or work in self._plain):
            work.wait()  # It returns at once, or raises if the call has failed.
        return is_done

    def _get_future(self, original: Any, work: dist.Work) -> Any:
        if work not in self._outputs:
            return original(work)
        future = self._futures.of(work)
        if work in self._plain:
            original(work)  # The recorder counts this as a wait, as it would on NCCL.
        elif self._messages.get(work, work not in self._last_steps):  # It has been waited for.
            self._finish(work)
        return future

    def _wait_tensor(self, original: Any, waits: object, wait: object, tensor: Tensor) -> Any:
        """A functional collective has no handle in Python. The program waits for its output."""
        self._futures.run_callbacks()
        result, memory = original(waits, wait, tensor), mark_holder(tensor)
        for work in list(self._last_steps):
            if any(mark_holder(output) is memory for output in self._outputs[work]):
                self._finish(work)
        return result
