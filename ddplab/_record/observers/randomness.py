"""Records checksums of the default random generators, to see if the ranks draw the same numbers.

After `torch.manual_seed(0)` on every rank, all ranks add the same noise to their different samples.
We see that as generators whose states are equal on all ranks, and change from step to step.

A DataLoader's worker has generators of its own, which are seeded from the rank's. So a worker also
records the states with which it began, if loading its first batch changed them.
"""

import os
import zlib
from typing import Any

import torch

from ddplab._record import checksums, private
from ddplab._record.observers import Observer
from ddplab._record.patching import patch
from ddplab._record.recorder import Recorder
from ddplab._trace.events import RandomStates

_STEPS = 8  # We look at this many of the first optimizer steps.


class Randomness(Observer):
    sees = "the random generators"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._steps = recorder, 0
        self._is_worker_watched = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._watch_the_worker)

    def on_reopen(self) -> None:
        self._steps = 0

    def on_step(self, optimizer: Any) -> None:
        self._steps += 1
        if self._steps <= _STEPS and not checksums.is_capturing():
            self._recorder.write(RandomStates(self._steps, _states()))

    def _watch_the_worker(self) -> None:
        """This runs in each forked child. Only a worker ever fetches a batch there."""
        # An evaluation's workers are of no interest, and a job has more of those as it goes on.
        if self._recorder.is_on and not self._steps and not self._is_worker_watched:
            self._is_worker_watched = True
            patch(private.FETCH_BY_INDEX, private.FETCH_FROM_STREAM)(self._fetch)

    def _fetch(self, original: Any, /, *args: Any) -> Any:
        worker = torch.utils.data.get_worker_info()
        if not (self._is_worker_watched and worker and worker.id == 0):
            return original(*args)
        self._is_worker_watched = False
        before, batch, after = _states(), original(*args), _states()
        if used := {name: state for name, state in before.items() if state != after[name]}:
            self._recorder.write_from_child(RandomStates(0, used))
        return batch


def _states() -> dict[str, int]:
    found = {
        "torch": checksums.of_generator(torch.default_generator),
        "NumPy": checksums.of_generator(private.get(private.NUMPY_GENERATOR)),
        "Python": checksums.of_generator(private.get(private.PYTHON_GENERATOR)),
    }
    if torch.cuda.is_initialized() and torch.cuda.default_generators:
        found["CUDA"] = zlib.crc32(torch.cuda.get_rng_state().numpy().tobytes())
    return found
