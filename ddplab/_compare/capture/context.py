"""What the parts of a watch share."""

import contextlib
import random
import threading
import zlib
from collections.abc import Iterator

import numpy as np
import torch

from ddplab._compare.records import Account, Part
from ddplab._record.recorder import Recorder
from ddplab._trace.events import Stack


class Context:
    def __init__(self, part: Part, rank: int, recorder: Recorder) -> None:
        self.part, self.rank, self.recorder = part, rank, recorder
        self.account = Account()

    @property
    def is_on(self) -> bool:
        """Not in a DataLoader's worker, nor in another thread."""
        is_main = threading.current_thread() is threading.main_thread()
        return self.recorder.is_on and is_main and not self.account.lost

    def here(self) -> Stack:
        return self.recorder.here().stack

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """An error of ours makes the comparison inconclusive, and the job goes on."""
        try:
            yield
        except Exception as error:
            said = str(self.recorder.sources.error(error)).partition("\n")[0][:200]
            self.account.lost = self.account.lost or said


def random_state() -> int:
    """A checksum that changes when torch's, NumPy's or Python's default generator is used."""
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    _, keys, position, *_ = np.random.get_state()
    mixed = zlib.crc32(np.asarray(keys).tobytes(), int(position))
    for state in states:
        mixed = zlib.crc32(state.numpy().tobytes(), mixed)
    return hash((mixed, random.getstate()[1]))
