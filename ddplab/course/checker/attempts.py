"""Launches a learner's answer on some inputs, and collects what it did on each.

A launch is slow compared with an answer, so one launch tries many inputs in a row. Afterwards, the
recorded calls and the results are split up again into one `Attempt` for each input.
"""

import functools
import inspect
import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ddplab._api.launch import run_function
from ddplab._api.run import report_of
from ddplab._launcher.job import Options
from ddplab._record.sources import Sources
from ddplab._trace.events import Call
from ddplab._trace.trace import Trace
from ddplab._trace.user_files import PACKAGE
from ddplab.course.checker.trial import try_each
from ddplab.course.exercises.kinds import Attempt, Case
from ddplab.patterns.transport import replace

# These findings guess at what a job was meant to do. We ignore them, because an exercise knows its
# right result.
_GUESSES = ("different-order", "replicas-diverged", "same-data", "repeated-samples", "same-shuffle")
# The timeout of one call and the deadline of the launch, in seconds. Fresh ranks are new
# interpreters, which need extra time to import torch.
_LIMITS = {"warm": (8, 15), "fresh": (60, 90)}


def attempt(
    answer: Callable[..., Any], use: Callable[..., Any], cases: list[Case], fresh: bool | None
) -> list[Attempt]:
    """Try the answer on all the cases in one launch. The cases must have the same world size."""
    options = Options(len(cases[0].given), fresh=fresh, ignore=_GUESSES)
    options.timeout, options.deadline = _LIMITS["fresh" if options.fresh else "warm"]
    inputs = [[_packed(mine) for mine in case.given] for case in cases]
    name = getattr(answer, "__name__", "your answer")
    run = run_function(_program(answer, use), (inputs,), options, {name: answer}, quiet=True)

    trace = report_of(run).trace
    calls = [_calls_by_input(trace, rank, len(cases)) for rank in range(run.world_size)]
    attempts = []
    for number, case in enumerate(cases):
        made = [mine[number] if number < len(mine) else [] for mine in calls]
        returned = [len(mine) > number + 1 for mine in calls]
        attempts.append(Attempt(case, run, made, returned))
        # A rank's result is None if it called sys.exit().
        if run.status == "ok" and None not in run.results:
            outcomes = [mine[number] for mine in run.results]
            attempts[-1].results = [result for result, _ in outcomes]
            attempts[-1].used = _ancestry(answer).union(*(called for _, called in outcomes))
    return attempts


def _packed(arguments: dict[str, Any]) -> bytes:
    """One rank's arguments, pickled.

    Tensors are cloned, because a view is pickled with its whole storage. That would let an answer
    read the other ranks' data without communicating.
    """
    return pickle.dumps(replace(list(arguments.values()), Tensor, lambda part, _: part.clone()))


def _program(answer: Callable[..., Any], use: Callable[..., Any]) -> Callable[..., Any]:
    """The `fn(rank, inputs)` to launch.

    A launch treats the file of its function as the user's code. So this one is made to look like a
    wrapper of the learner's function, and reports then quote the learner's lines.
    """
    parts = vars(answer).values() if isinstance(answer, type) else [inspect.unwrap(answer)]
    written = next(filter(inspect.isfunction, parts), None)
    if written is None or written.__code__.co_filename.startswith(PACKAGE):
        return functools.partial(try_each, answer, use, Sources())
    sources = Sources(own=(written.__code__.co_filename,))
    return functools.update_wrapper(functools.partial(try_each, answer, use, sources), written)


def _ancestry(answer: Callable[..., Any]) -> set[str]:
    """The modules that define the answer and its base classes.

    An exercise may forbid a library. Passing in that library's class, or a subclass, counts as use.
    """
    return {f"{getattr(part, '__module__', '')}." for part in getattr(answer, "__mro__", [answer])}


def _calls_by_input(trace: Trace, rank: int, inputs: int) -> list[list[Call]]:
    """Split a rank's calls into one list for each input that the rank began.

    If the rank finished its last input, one more empty list follows. So the rank returned from
    input n exactly if there are more than n + 1 lists.
    """
    state = trace.ranks[rank]
    calls = [trace.calls[call_id] for call_id in state.ids]
    # With several inputs, the rank's first call creates the checker's own process group. A barrier
    # in that group then marks the end of each input.
    checker_group = calls.pop(0).group if inputs > 1 and calls else None
    by_input: list[list[Call]] = [[]]
    for call in calls:
        if call.group == checker_group:
            by_input.append([])
        # Leave out the calls of a DDP constructor that the exercise, and not the answer, has run.
        elif call.stack or call.origin != "ddp-constructor":
            by_input[-1].append(call)
    if inputs == 1 and state.succeeded:
        by_input.append([])
    return by_input
