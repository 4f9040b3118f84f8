"""Running a function or a script on real ranks."""

import contextlib
import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ddplab._api.run import Run, RunError, announce, report_of
from ddplab._compare.facts import Part
from ddplab._diagnose import report, summary
from ddplab._launcher import pickling, prepare, server, standby
from ddplab._launcher.job import CannotFollowError, Job, Options, is_fresh_the_default
from ddplab._launcher.notebook.cell import Cell
from ddplab._launcher.notebook.settings import Settings
from ddplab._launcher.supervisor import Outcome, supervise
from ddplab._trace.errors import InputError
from ddplab._trace.faults import Fault, Link
from ddplab._trace.report import Report
from ddplab._trace.words import at_line
from ddplab.show import live, notebook


def launch(
    fn: Callable[..., Any],
    world_size: int = 2,
    *,
    args: Sequence[Any] = (),
    timeout: float = 30,
    deadline: float | None = None,
    check: bool = True,
    let_hang: bool = False,
    fresh: bool | None = None,
    ignore: Iterable[str] = (),
    backend: str = "gloo",
    device: str = "cpu",
    libraries: Iterable[str | os.PathLike[str]] = (),
    faults: Sequence[Fault] = (),
    link: Link | None = None,
    rehearse: bool = False,
) -> Run:
    """Run `fn(rank, *args)` in `world_size` processes, with the default process group ready.

    Args:
        fn: Ordinary torch.distributed code. It may be defined in a notebook cell.
        world_size: The number of ranks, from 1 to 64.
        args: Further arguments for `fn`, the same for every rank.
        timeout: Seconds that one rank may wait in one call.
        deadline: Seconds for the whole run, from when the ranks have started.
        check: Raise RunError unless every rank returned.
        let_hang: Do not end a certain hang; wait for the backend's own timeout and error.
        fresh: Start new interpreters, which takes seconds, instead of forking warm ones.
            By default, only on CUDA and off Linux.
        ignore: Kinds of finding to leave out.
        backend: "gloo", or "nccl", which takes one GPU a rank.
        device: "cpu", or "cuda" to give each rank a current GPU. On gloo, ranks may share one.
        libraries: Folders or files never to blame or quote, such as an editable install.
        faults: Each a `Delay` or a `Kill`, to inject before a rank's call.
        link: A `Link`, whose bandwidth and latency are emulated for sends and receives.
        rehearse: Give each rank a pretend GPU, and let the default group pass for NCCL's.
    """
    __tracebackhide__ = True
    given: dict[str, Any] = {"ignore": ignore, "libraries": libraries, "faults": faults}
    options = Options(
        world_size,
        timeout,
        deadline,
        let_hang,
        fresh,
        backend=backend,
        device=device,
        link=link,
        rehearse=rehearse,
        **given,
    )
    run = run_function(fn, args, options, like_the_notebook=notebook.shell() is not None)
    if run.status == "ok" and run.findings:
        announce(run)
    if check and run.status != "ok":
        raise RunError(run)
    return run


def run_function(
    fn: Callable[..., Any],
    args: Sequence[Any],
    options: Options,
    labels: dict[str, object] | None = None,
    *,
    quiet: bool = False,
    like_the_notebook: bool = False,
    part: Part | None = None,
) -> Run:
    job, shipped = prepare.function_job(fn, args, options, labels)
    job.notebook = Settings.of_this_process() if like_the_notebook else None
    job.part = part
    progress = live.Quiet() if quiet else live.for_this_process()
    run = _run(job, progress, lambda path: pickling.load_result(path, shipped))
    pass_on_an_interrupt(run)
    return run


def run_cell(cell: Cell, options: Options, part: Part | None = None) -> Run:
    """An interrupted run is returned too, so that `--as` can keep it."""
    job, shipped = prepare.function_job(cell, (), options, cell.variables)
    job.notebook, job.part = Settings.of_this_process(), part
    return _run(job, live.for_this_process(), lambda path: pickling.load_result(path, shipped))


def pass_on_an_interrupt(run: Run) -> None:
    if report_of(run).trace.cutoff == "interrupt":
        announce(run)
        raise KeyboardInterrupt


def run_script(
    argv: Sequence[str], is_module: bool, options: Options, part: Part | None = None
) -> Run:
    """Unlike a function's, an interrupted script's run is returned, for its report files."""
    job = prepare.script_job(argv, is_module, options)
    job.part = part
    run = _run(job, live.InTerminal(is_script=True), lambda _: None)
    found = report_of(run)
    for error in (state.error for state in found.trace.ranks):
        if error and error.type == CannotFollowError.__name__:
            program = shlex.join(["-m", *argv] if is_module else argv)
            raise InputError(
                f"{argv[0]} starts its own ranks{at_line(error.stack)}, {error.message}\n"
                f"To follow it as it is, without a rehearsal or a comparison:\n"
                f"    ddplab record recording {program}\n    ddplab explain recording"
            )
    if not part and options.world_size > 1:
        found.doubt = summary.doubt(found.trace)
    return run


def warm_up() -> None:
    """Get ready for a first launch, while the user is still reading."""
    with contextlib.suppress(OSError):  # The working folder is gone, say. A launch will tell.
        (standby if is_fresh_the_default() else server).warm_up()


def _run(job: Job, progress: live.Quiet, load_result: Callable[[Path], object]) -> Run:
    if job.part:
        job.part = replace(job.part, is_rehearsal=job.options.rehearse)
    if job.part and not job.part.leads:  # Only the ranks' own output is shown.
        progress.close()
        progress = live.Quiet()
    with contextlib.closing(progress):
        outcome = supervise(job, progress, load_result)
    if job.options.fresh and job.function:
        with contextlib.suppress(OSError):
            standby.warm_up()
    return Run(_report(outcome, job.options), outcome.results)


def _report(outcome: Outcome, options: Options) -> Report:
    found = report(outcome.trace, outcome.outputs, options.ignore)
    found.shown, number = outcome.shown, outcome.crew
    if not outcome.crews:
        return found
    if found.is_clean:
        reports = [report(crew.trace, crew.outputs, options.ignore) for crew in outcome.crews]
        if (telling := _most_telling(reports)) and telling != number:
            found, number = reports[telling - 1], telling
    stacks = [crew.plan.stack for crew in outcome.crews]
    found.notes.insert(0, summary.of_own_ranks(stacks, number))
    return found


def _most_telling(reports: list[Report]) -> int | None:
    """Which crew to report for a script that ended well, counted from 1.

    It is the first with a finding, or else the last whose ranks worked together.
    """
    faulty = [number for number, one in enumerate(reports, 1) if one.findings]
    checked = [number for number, one in enumerate(reports, 1) if not summary.doubt(one.trace)]
    return faulty[0] if faulty else max(checked, default=None)
