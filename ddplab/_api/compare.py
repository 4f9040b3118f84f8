"""Running a job on N ranks and on one process, and telling where they part."""

import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ddplab._api.launch import pass_on_an_interrupt, run_function
from ddplab._api.run import Run, RunError, announce, report_of
from ddplab._compare.backups import Backups, Listing
from ddplab._compare.records import Part
from ddplab._display import notebook
from ddplab._launcher import system
from ddplab._launcher.job import Options
from ddplab._trace import words
from ddplab._trace.errors import InputError
from ddplab._trace.findings import KIND

DISK = 2000.0  # MB


def compare(
    fn: Callable[..., Any],
    world_size: int = 2,
    *,
    args: Sequence[Any] = (),
    freeze_batchnorm: bool = False,
    disk: float = DISK,
    check: bool = True,
    **options: Any,
) -> Run:
    """Run `fn(rank, *args)` on `world_size` ranks and on one process, and find where they part.

    It runs at least twice. `run.comparison` is "agrees", "differs" or "inconclusive".
    After each run, what `fn` has done to files is undone.

    Args:
        fn: As for `launch`. Its training steps, printed numbers and result are compared.
        world_size: The number of ranks, from 2.
        args: Further arguments for `fn`.
        freeze_batchnorm: Have BatchNorm use its running statistics, in both runs.
        disk: Megabytes of temporary files for the steps' gradients and weights.
        check: Raise RunError unless every rank returned.
        **options: Other keywords of `launch`. Faults and a link apply to the ranks alone.
    """
    __tracebackhide__ = True
    in_notebook = notebook.shell() is not None
    launch = functools.partial(run_function, fn, args, like_the_notebook=in_notebook)
    run = compared(launch, Options(world_size, **options), freeze_batchnorm, disk)
    pass_on_an_interrupt(run)
    if run.status == "ok" and not report_of(run).is_clean:
        announce(run)
    if check and run.status != "ok":
        raise RunError(run)
    return run


def compared(
    launch: Callable[..., Run],
    options: Options,
    freeze_batchnorm: bool = False,
    disk: float = DISK,
    result_of: Callable[[Any], object] = lambda result: result,
) -> Run:
    """`result_of` takes the value to compare out of what rank 0 returned."""
    from ddplab._compare.driver import Comparer  # It imports numpy.

    if options.world_size < 2:
        raise InputError("A comparison with one process needs at least 2 ranks.")
    if isinstance(disk, bool) or not isinstance(disk, int | float) or not 0 < disk < 1e12:
        raise InputError(f"disk must be a positive number of megabytes, not {disk!r}.")
    if KIND in options.ignore:
        raise InputError(f"A comparison that ignores {KIND} would say nothing.")
    listing = Listing(os.getcwd())
    with system.clean_up_before_dying():
        folder, backups = _temporary_folder("ddplab-"), Backups(_temporary_folder("ddplab-backup-"))
        try:
            room = int(min(disk * 1e6, shutil.disk_usage(folder).free / 2))
            size = options.world_size
            part = Part(folder, backups, "ranks", "ranks", size, room, freeze_batchnorm)
            (folder / "began").touch()
            run = Comparer(launch, options, result_of).run(part)
        finally:
            with system.signals_postponed():
                shutil.rmtree(folder, ignore_errors=True)
                remarks = _not_undone(backups.close(), listing.changes())
                for remark in remarks:  # After a signal or an error, there will be no report.
                    print(f"Warning: {remark}", file=sys.stderr)
    report_of(run).notes += remarks
    return run


def _temporary_folder(prefix: str) -> Path:
    return Path(tempfile.mkdtemp(prefix=prefix, dir=os.environ.get("TMPDIR") or None)).resolve()


def _not_undone(failed: dict[str, Path | None], changed: list[str]) -> list[str]:
    remarks = [
        f"ddplab could not restore {path}. Its original is kept as {backup}."
        for path, backup in sorted(failed.items())
        if backup
    ]
    if others := sorted(path for path in {*failed, *changed} if not failed.get(path)):
        names = words.first_few([os.path.relpath(path) for path in others], 10)
        remarks.append(
            f"ddplab could not undo what happened to {names} during the comparison. It cannot "
            "undo what compiled code or another program writes."
        )
    return remarks
