"""Observers note facts beside the calls. One that raises is switched off, and the job goes on."""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from ddplab._record.call_sites import Place
from ddplab._record.operators import Arguments
from ddplab._trace.events import Activity, Stack


class Made(NamedTuple):
    """A call that has been written down."""

    number: int
    op: str
    group: str
    given: Arguments
    tensors: Any  # its first argument
    place: Place
    frame: FrameType | None
    in_backward: bool


class Observer:
    """Override what you need, and list the class in `hooks`."""

    sees = ""  # what the report says was lost if this observer fails, such as "training steps"

    def on_pause(self) -> None:
        """The main thread is about to make a call, to wait for one, or to end."""

    def on_before_call(self, op: str, stack: Stack) -> None:
        """A call is about to be written down."""

    def on_call(self, call: Made) -> None:
        """The call is about to start."""

    def on_result(self, call: Made) -> None:
        """A blocking call has ended."""

    def on_waited(self, call: int) -> None:
        """A wait for the handle of this call has ended."""

    def on_model(self, model: Any, group: str) -> None:
        """A model has been wrapped in DDP."""

    def on_forward(self, model: Any, inputs: object) -> None:
        """A DDP model is called, with gradients on."""

    def on_sharded_forward(self, inputs: object) -> None:
        """A model under FSDP is called, with gradients on."""

    def on_any_forward(self, inputs: object) -> None:
        """A module is called, after an observer has asked to hear of that once."""

    def on_start(self, what: Activity) -> None:
        """The rank starts to load a batch, to run a DDP model, or to run a backward pass."""

    def on_end(self, what: Activity) -> None:
        """The activity that `on_start` announced has ended."""

    def on_before_step(self, optimizer: Any) -> None:
        """The outermost `optimizer.step()` begins."""

    def on_step(self, optimizer: Any) -> None:
        """The outermost `optimizer.step()` has ended."""

    def on_subset(self, subset: Any) -> None:
        """A Subset of a dataset has been made, as by `random_split`."""

    def on_pass(self, sampler: Any, indices: list[int], token: object) -> None:
        """A DistributedSampler starts to give out these indices."""

    def on_pass_end(self, token: object) -> None:
        """It has given out the last of them."""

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
