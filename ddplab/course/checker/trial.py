"""The checker's code in each rank, which calls the learner's answer on one input after another.

The answer runs under `sys.settrace`, for two reasons. An endless loop can be stopped at the line
where it is. And we see which functions the answer calls, since some exercises forbid a shortcut.
"""

import functools
import os
import pickle
import runpy
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import cloudpickle
import torch.distributed as dist

from ddplab._record.sources import Sources

# Pairs of (count, seconds). A loop is stopped once one of its instructions has run that many times,
# over that many seconds, on one input. The second pair catches a loop that sleeps. A right answer
# takes less than a tenth of a second.
_ENDLESS = ((2000, 2.0), (4, 5.0))
# One rank is delayed on the first inputs, so that an answer which reads the result of an
# asynchronous call without waiting for it gets a wrong value.
_LATE_INPUTS, _LATE_SECONDS = 2, 0.02

_Spot = tuple[CodeType, int, str]  # a function, an instruction in it, and a kind of trace event


class EndlessLoop(BaseException):
    """Stops a loop. It is not an Exception, so that `except Exception` cannot swallow it."""


@dataclass
class Unpicklable:
    """Takes the place of a result that cannot be pickled, such as a generator."""

    kind: str

    def __repr__(self) -> str:
        return f"a {self.kind}"


@dataclass
class Script:
    """An answer that is a file. Calling it runs the file, and then the file's `main`.

    Only the ranks run the file. The notebook never does, because the file may hang.
    """

    path: str

    @classmethod
    def at(cls, path: object) -> "Script":
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"check needs the name of the script's file here, not {path!r}.")
        if not os.path.isfile(path):
            raise FileNotFoundError(f"There is no file {path}. Run the cell that writes it first.")
        return cls(os.path.abspath(path))

    def __call__(self, *args: object) -> object:
        os.chdir(os.path.dirname(self.path))  # The script writes its files next to itself.
        names = runpy.run_path(self.path)
        if "main" not in names:
            raise NameError("the script must keep its function `main`")
        return names["main"](*args)


def try_each(
    answer: Callable[..., Any],
    use: Callable[..., Any],
    sources: Sources,
    rank: int,
    inputs: list[list[bytes]],
) -> list[tuple[Any, set[str]]]:
    """For each input, the answer's result and the functions that the learner's lines called.

    An input holds each rank's pickled arguments, so that no two inputs share a tensor.
    """
    # The barrier between inputs has its own process group. Otherwise an extra call in the answer
    # could be matched with that barrier.
    checker_group = dist.new_group() if len(inputs) > 1 else None
    outcomes = []
    for number, arguments in enumerate(inputs):
        mine = pickle.loads(arguments[rank])
        if number < _LATE_INPUTS and rank == (number + 1) % len(arguments):
            time.sleep(_LATE_SECONDS)
        watch = _Watch(sources)
        sys.settrace(watch.on_call)
        try:
            result = use(answer, *mine)
        finally:
            sys.settrace(None)
        outcomes.append((_snapshot(result), watch.called))
        if checker_group:
            dist.barrier(checker_group)
    return outcomes


def _snapshot(result: Any) -> Any:
    """A copy of the result, because the answer may overwrite its tensor on the next input."""
    try:
        return pickle.loads(cloudpickle.dumps(result))
    except Exception:
        return Unpicklable(type(result).__name__)


class _Watch:
    """The trace function for one input. It follows only the lines that the learner wrote."""

    def __init__(self, sources: Sources) -> None:
        self.called: set[str] = set()  # "module.function"
        self._is_learners = functools.cache(sources.is_users)
        self._counts: Counter[_Spot] = Counter()
        self._first_run: dict[_Spot, float] = {}

    def on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if frame.f_back and self._is_learners(frame.f_back.f_code.co_filename):
            self.called.add(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}")
        if not self._is_learners(frame.f_code.co_filename):
            return None
        # Trace each instruction, because a one-line loop like `while True: pass` starts no new
        # line.
        frame.f_trace_opcodes = True
        return self._on_step

    def _on_step(self, frame: FrameType, event: str, _: object) -> Any:
        spot, now = (frame.f_code, frame.f_lasti, event), time.monotonic()
        count = self._counts[spot] = self._counts[spot] + 1
        seconds = now - self._first_run.setdefault(spot, now)
        for often, long in _ENDLESS:
            if count >= often and seconds >= long:
                line = frame.f_lineno
                raise EndlessLoop(f"line {line} ran {count:,} times in {seconds:.0f} seconds")
        return self._on_step
