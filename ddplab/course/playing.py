"""Running a mistake, its fix, or a learner's edit of it, and the same on one process."""

import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from ddplab import broken
from ddplab._api import one_process
from ddplab._api.run import Run, report_of
from ddplab._display.report.html import Outcome, Trial
from ddplab._trace import words
from ddplab._trace.faults import Delay, Fault, Kill
from ddplab._trace.findings import KIND, Comparison, Finding
from ddplab._trace.report import Report
from ddplab.broken._twin import Program, Twin, body_of
from ddplab.course.runs import make_quotable, quietly

_FILE = "your_code.py"


def play(
    name: str,
    *,
    fixed: bool = False,
    world_size: int = 3,
    timeout: float = 5,
    delay: tuple[int, float] | None = None,
    kill: int | None = None,
) -> Run:
    """Run a broken twin or its fix. A result that is not the true one is a finding.

    `delay` is a rank and seconds, and `kill` is a rank. Both strike before the rank's first call.
    """
    twin = broken.get(name)
    faults: list[Fault] = [Delay(*delay, at=1)] if delay else []
    if kill is not None:
        faults.append(Kill(kill))
    program = twin.fixed if fixed else twin.broken
    run = quietly(_telling, world_size, program, kill, timeout=timeout, faults=faults)
    if report_of(run).is_clean and run.results[0] is not None:
        try:
            difference = one_process.difference(run, quietly(twin.fixed, 1))
        except one_process.NotComparable:
            difference = None
        if difference:
            _report_a_wrong_number(report_of(run), name, difference)
    return run


def _report_a_wrong_number(report: Report, name: str, difference: str) -> None:
    message = f"rank 0's {difference} as with the fix on one process."
    fix = f"`ddplab.broken.get({name!r})` shows it, and `fixed=True` runs it."
    report.findings.append(Finding(KIND, message, fix, [], stage="output"))
    report.comparison = Comparison("differs")


def _telling(rank: int, program: Program, kill: int | None) -> object:
    result = program(rank)
    if rank == kill:
        # A rank is killed just before its first call. This one has made none, so give it one.
        dist.barrier()
    if result is not None:
        print("returned", result)
    return result


def editable(twin: Twin) -> str:
    return f"def {twin.name}(rank):\n" + "".join(body_of(twin.broken))


def beside_its_fix(
    twin: Twin, code: str, world_size: int, timeout: float, faults: Sequence[Fault]
) -> tuple[list[Trial], str]:
    """The learner's code and the twin's fix, and a remark on how the two compare."""
    trials, runs_alone = [], []
    for name, program in (("Your code", _compiled(twin, code)), ("The fix", twin.fixed)):
        run = quietly(program, world_size, timeout=timeout, faults=faults)
        runs_alone.append(alone := quietly(program, 1, timeout=timeout))
        trials.append(Trial(name, _outcome(run), _outcome(alone), *_verdict(run, alone)))
    return trials, _remark(*runs_alone)


def _compiled(twin: Twin, code: str) -> Program:
    """The function that `code` defines. It can use the imports and helpers of the twin's module."""
    names: dict[str, Any] = {**vars(sys.modules[twin.broken.__module__]), "__name__": "your_code"}
    del names[twin.name]
    make_quotable(_FILE, code)
    exec(compile(code, _FILE, "exec"), names)
    if not callable(program := names.get(twin.name)):
        raise ValueError(f"The code must define {twin.name}(rank), since that is what is run.")
    return program  # type: ignore[no-any-return]


def _outcome(run: Run) -> Outcome:
    return Outcome(report_of(run), run.results[0] if run.status == "ok" else None)


def _verdict(run: Run, alone: Run) -> tuple[str, bool | None]:
    """How the run compares with one process, and whether it passes (None if not compared)."""
    ranks = words.plural(run.world_size, "rank")
    if run.status != "ok":
        return f"It does not finish on {ranks}.", False
    try:
        difference = one_process.difference(run, alone)
    except one_process.NotComparable as reason:
        return f"It finishes. No result was compared, because {reason}.", None
    if difference:
        return f"It differs: on {ranks}, the {difference}.", False
    if run.findings:
        return "It has the result of one process, but see its report.", False
    return "It has the result of one process.", True


def _remark(yours: Run, fix: Run) -> str:
    try:
        difference = yours.status == "ok" and one_process.difference(yours, fix)
    except one_process.NotComparable:
        return ""
    if not difference:
        return ""
    return (
        f"Even on one process, your code is not the fix: its {difference}. Either the mistake "
        "needs no second rank, or your code computes something else."
    )
