"""The state that all the hooks in one process share, and a guard against errors in those hooks."""

import contextlib
import threading
import zlib
from collections.abc import Iterator

import torch

from ddplab._compare.records import RankRecord, RunConfig
from ddplab._record import checksums, private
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


def random_states() -> dict[str, int]:
    """A checksum of the state of each default generator."""
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return {
        "torch": zlib.crc32(b"".join(state.numpy().tobytes() for state in states)),
        "numpy": checksums.of_generator(private.get(private.NUMPY_GENERATOR)),
        "random": checksums.of_generator(private.get(private.PYTHON_GENERATOR)),
    }
