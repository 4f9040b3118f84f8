"""Observers record facts other than calls, such as checksums of the weights or a sampler's epoch.

A hook announces what happens with, for example, `observers.tell("on_step", optimizer)`. That calls
`on_step` of every observer that overrides it. An observer that raises an exception is switched off,
so a bug in ddplab cannot end the user's job.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from ddplab._record.call_sites import CallSite
from ddplab._record.operators import Arguments
from ddplab._trace.events import Activity, Stack


class RecordedCall(NamedTuple):
    """A call that has just been recorded, as observers see it."""

    number: int
    op: str
    group: str
    given: Arguments
    tensors: Any  # the operator's first argument, which is a tensor or a list of them
    inputs: Any  # what this rank puts in. For a gather, `tensors` is the output instead.
    place: CallSite
    frame: FrameType | None
    in_backward: bool


class Observer:
    """To add an observer, override the methods that you need and list it in `hooks.OBSERVERS`."""

    sees = ""  # If this observer fails, the report says "ddplab could not see", and then this text.

    def on_reopen(self) -> None:
        """Live ranks begin a new cell. Its recording counts calls and steps from zero again."""

    def on_pause(self) -> None:
        """The main thread is about to make a call, to wait for one, or to end."""

    def on_program_end(self) -> None:
        """The program or cell has run its last line, under ddplab's launcher."""

    def on_before_call(self, op: str, stack: Stack) -> None:
        """A call is about to be recorded."""

    def on_call(self, call: RecordedCall) -> None:
        """A call has been recorded, and is about to start."""

    def on_result(self, call: RecordedCall) -> None:
        """A blocking call has ended."""

    def on_waited(self, call: int) -> None:
        """`wait()` has returned for the asynchronous call with this number."""

    def on_model(self, model: Any, group: str) -> None:
        """A model has been wrapped in DDP."""

    def on_forward(self, model: Any, inputs: object) -> None:
        """A DDP model is called, with gradients on."""

    def on_sharded_forward(self, inputs: object) -> None:
        """A model under FSDP is called, with gradients on."""

    def on_any_forward(self, inputs: object) -> None:
        """Any module is called. This is sent only while `UnwrappedParameters` waits for a batch."""

    def on_start(self, what: Activity) -> None:
        """The rank starts to load a batch, to run a DDP model, or to run a backward pass."""

    def on_end(self, what: Activity) -> None:
        """The activity that `on_start` announced has ended."""

    def on_optimizer(self, optimizer: Any) -> None:
        """An optimizer is about to be created."""

    def on_before_step(self, optimizer: Any) -> None:
        """`optimizer.step()` begins. A step inside another optimizer's step does not count."""

    def on_step(self, optimizer: Any) -> None:
        """`optimizer.step()` has ended. A step inside another optimizer's step does not count."""

    def on_scaled_step(self, scaler: Any) -> None:
        """A GradScaler is about to step an optimizer."""

    def on_load(self, module: Any) -> None:
        """`load_state_dict()` is called on a module."""

    def on_subset(self, subset: Any) -> None:
        """A Subset of a dataset has been made, as by `random_split`."""

    def on_pass(self, sampler: Any, indices: list[int], token: object) -> None:
        """A DistributedSampler starts an epoch with these indices. `token` identifies this pass."""

    def on_pass_end(self, token: object) -> None:
        """The sampler has given out the last index of the pass that `token` identifies."""

    def on_no_grad(self) -> None:
        """The program enters `no_grad` or `inference_mode`."""


class Observers:
    def __init__(self, on_loss: Callable[[str, Exception], None]) -> None:
        self._on_loss = on_loss
        self._by_event: dict[str, tuple[Observer, ...]] = {}

    def add(self, observer: Observer) -> None:
        for event, nothing in vars(Observer).items():
            if event.startswith("on_") and getattr(type(observer), event) is not nothing:
                self._by_event[event] = (*self._by_event.get(event, ()), observer)

    def drop(self, *kinds: type[Observer]) -> None:
        for observer in {one for observers in self._by_event.values() for one in observers}:
            if isinstance(observer, kinds):
                self._remove(observer)

    def tell(self, event: str, *facts: object) -> None:
        for observer in self._by_event.get(event, ()):
            try:
                getattr(observer, event)(*facts)
            except Exception as error:
                self._remove(observer)
                self._on_loss(observer.sees, error)

    def _remove(self, lost: Observer) -> None:
        self._by_event = {
            event: tuple(observer for observer in observers if observer is not lost)
            for event, observers in self._by_event.items()
        }
