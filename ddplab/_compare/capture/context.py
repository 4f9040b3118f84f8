"""The state that all the hooks in one process share, and a guard against errors in those hooks."""

import contextlib
import random
import threading
import zlib
from collections.abc import Iterator

import numpy as np
import torch

from ddplab._compare.records import RankRecord, RunConfig
from ddplab._record.recorder import Recorder
from ddplab._trace.events import Stack


class Context:
    def __init__(self, config: RunConfig, rank: int, recorder: Recorder) -> None:
        self.config, self.rank, self.recorder = config, rank, recorder
        self.record = RankRecord()

    @property
    def is_recording(self) -> bool:
        """False in a DataLoader's worker, in other threads, and after one of our hooks failed."""
        is_main = threading.current_thread() is threading.main_thread()
        return self.recorder.is_on and is_main and not self.record.hook_error

    def here(self) -> Stack:
        """The lines of the user's code that are running now."""
        return self.recorder.here().stack

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Catch any error in ddplab's own hook code, so that the error does not reach the job.

        The job then runs on unrecorded, and the comparison is reported as inconclusive.
        """
        try:
            yield
        except Exception as error:
            message = str(self.recorder.sources.error(error)).partition("\n")[0][:200]
            self.record.hook_error = self.record.hook_error or message


def random_state() -> int:
    """A checksum that changes when torch's, NumPy's or Python's default generator is used."""
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return hash((random_state_outside_torch(), *(zlib.crc32(s.numpy().tobytes()) for s in states)))


def random_state_outside_torch() -> int:
    _, keys, position, *_ = np.random.get_state()
    return hash((zlib.crc32(np.asarray(keys).tobytes(), int(position)), random.getstate()[1]))
