"""Plain facts about training: each batch, forward, backward and step, and how long it took."""

import time
import weakref
from typing import Any

from ddplab._record.observers import Observer
from ddplab._record.recorder import Recorder
from ddplab._trace.events import Activity, Did, Model


class Activities(Observer):
    sees = "training steps"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._started: dict[Activity, float] = {}
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._count = 0

    def on_model(self, model: Any, group: str) -> None:
        self._recorder.write(Model(group))

    def on_start(self, what: Activity) -> None:
        self._started[what] = self._busy_clock()

    def on_end(self, what: Activity) -> None:
        if (start := self._started.pop(what, None)) is not None:
            seconds = round(max(self._busy_clock() - start, 0.0), 6)
            self._recorder.write(Did(what, self._recorder.calls, seconds))

    def on_step(self, optimizer: Any) -> None:
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = self._count
            self._count += 1
        self._recorder.write(Did("step", self._recorder.calls, 0.0, self._optimizers[optimizer]))

    def _busy_clock(self) -> float:
        """It stands still while the rank waits for others."""
        return time.time() - self._recorder.blocked
