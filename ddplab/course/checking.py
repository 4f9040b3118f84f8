"""Runs a learner's answer on real ranks, smallest world and simplest input first."""

import copy
import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from ddplab._api.run import Run
from ddplab._trace import words
from ddplab.course.exercises import EXERCISES
from ddplab.course.exercises.kinds import Break, Case, Solve
from ddplab.course.runs import quietly
from ddplab.show import html
from ddplab.testing import differences

_MARK = "\x1e"  # in a rank's output, once for each input that all ranks have got through
_LIMITS = {"timeout": 20, "deadline": 30}


@dataclass
class Verdict:
    """True if the answer passed. `run` is the run in which it failed."""

    passed: bool
    message: str
    run: Run | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.message

    def _repr_html_(self) -> str:
        return html.verdict(self.message, self.passed, self.run is not None)


def check(name: str, fn: Callable[..., Any]) -> Verdict:
    """Try your answer to the exercise of this name."""
    if name not in EXERCISES:
        close = difflib.get_close_matches(str(name), EXERCISES, n=1, cutoff=0)
        raise KeyError(f"There is no exercise named {name!r}. Did you mean {close[0]!r}?")
    if not callable(fn):
        raise TypeError(f"check needs your function itself, without brackets, not {fn!r}.")
    parts = vars(fn).values() if isinstance(fn, type) else [fn]
    if any("NotImplementedError" in p.__code__.co_names for p in parts if hasattr(p, "__code__")):
        advice = "Write your code in place of `raise NotImplementedError`, and run the cell again."
        return Verdict(False, f"Not solved yet.\n{advice}")
    exercise = EXERCISES[name]
    return _solved(exercise, fn) if isinstance(exercise, Solve) else _broken(exercise, fn)


def _solved(exercise: Solve, fn: Callable[..., Any]) -> Verdict:
    count = 0
    for size in exercise.sizes:
        cases = list(exercise.cases(size))
        count += len(cases)
        run = quietly(_try, size, fn, exercise.use, cases, **_LIMITS)
        if (
            run.status != "ok"
        ):  # Once more, alone, so that the trace holds only the learner's calls.
            case = cases[min(len(cases) - 1, *(output.count(_MARK) for output in run.outputs))]
            alone = quietly(_try, size, fn, exercise.use, [case], **_LIMITS)
            run = alone if alone.findings else run
            return _failed(case, _from_trace(run), run)
        if run.findings and run.findings[0].kind == "unwaited":  # The values are down to luck.
            return _failed(cases[0], _from_trace(run), run)
        for number, case in enumerate(cases):
            for rank, expected in enumerate(case.expected):
                for wrong in differences(run.results[rank][number], expected, 1e-5, 1e-7):
                    told = _from_trace(run) or [f"Hint: {exercise.hint}"]
                    return _failed(case, [f"On rank {rank}, the {wrong}.", *told], run)
        if run.findings:
            return _failed(cases[0], _from_trace(run), run)
        made = [call for call in run._report.trace.calls if call.stack]
        if banned := sorted({call.op for call in made if call.op in exercise.without}):
            return Verdict(
                False, f"Not yet: the result is right, but do it without {banned[0]}.", run
            )
    sizes = words.listing(list(map(str, exercise.sizes)))
    return Verdict(True, f"Passed, on {count} input{'s' * (count > 1)} with world size {sizes}.")


def _try(
    rank: int, fn: Callable[..., Any], use: Callable[..., Any], cases: list[Case]
) -> list[Any]:
    # A group of our own, so that a stray call of the learner's cannot pair with our barrier.
    ours, results = dist.new_group() if len(cases) > 1 else None, []
    for case in cases:
        results.append(use(fn, *copy.deepcopy(case.arguments[rank])))
        if ours:
            dist.barrier(ours)
            os.write(1, _MARK.encode())
    return results


def _from_trace(run: Run) -> list[str]:
    for finding in run.findings:
        lines = [f"    line {f.line}: {f.source}" for f in finding.sites[0].stack[:1]]
        lead = "It hangs: " if run.status == "hung" else "The trace shows that "
        return [lead + finding.message, *lines, f"Hint: {finding.fix}"]
    return []


def _failed(case: Case, lines: list[str], run: Run) -> Verdict:
    given = [
        f"    rank {rank} got {_short(arguments)}" for rank, arguments in enumerate(case.arguments)
    ]
    heading = f"Not yet. The smallest input that fails has world size {len(given)}:"
    return Verdict(False, "\n".join([heading, *given, *lines]), run)


def _short(arguments: tuple[Any, ...]) -> str:
    return " ".join(", ".join(map(repr, arguments)).split())[:150] or "nothing"


def _broken(exercise: Break, fn: Callable[..., Any]) -> Verdict:
    """The learner's function gives the input that should break our program."""
    given = fn()
    limits = exercise.limits
    is_valid = isinstance(given, dict) and given.keys() == limits.keys()
    if not is_valid or any(given[key] not in allowed for key, allowed in limits.items()):
        wanted = ", ".join(f"{key} from {r[0]} to {r[-1]}" for key, r in limits.items())
        return Verdict(False, f"Not yet: return a dict with {wanted}.")
    settings = {key: value for key, value in given.items() if key != "world_size"}
    run = quietly(exercise.program, given["world_size"], settings, **_LIMITS)
    if exercise.is_broken(run):
        return Verdict(True, f"Passed: you broke it.\n{exercise.moral}", run)
    return Verdict(False, f"Not yet: it survives {given}.\nHint: {exercise.hint}", run)
