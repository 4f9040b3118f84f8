"""The steps that every rank takes, whether ddplab or the user's own script started it."""

import faulthandler
import io
import os
import sys
import time
import traceback
import weakref
from bdb import BdbQuit
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING

import torch

from ddplab._launcher import system
from ddplab._launcher.job import CannotFollowError, Job
from ddplab._launcher.protocol import Folder
from ddplab._launcher.worker import debugger, lightning
from ddplab._launcher.worker.faults import EmulatedLink, Injector
from ddplab._record import hooks
from ddplab._record.groups import Groups
from ddplab._record.observers import Observer
from ddplab._record.recorder import Recorder
from ddplab._record.sources import Sources
from ddplab._trace.events import Event, OnSimulatedGpus, Raised, Started, Stopped
from ddplab._trace.findings import WRONG_DEVICE
from ddplab._trace.user_files import PACKAGE

_BACKEND_MARGIN = 10.0  # seconds by which our own timeout comes before the backend's
_OUR_FRAMES = (PACKAGE + "_", PACKAGE + "course")  # Tracebacks keep `patterns` and `broken`.


def set_up_streams(folder: Folder, rank: int) -> None:
    for name, number in (("stdout", 1), ("stderr", 2)):  # No buffers: the rank may be killed.
        raw = io.FileIO(number, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
    stacks = os.open(folder.stack(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks, all_threads=True)
    system.dump_stack_on_request(stacks)


def install_hooks(job: Job) -> tuple[Recorder, Groups]:
    recorder = Recorder(job.sources)
    margin = 0 if job.options.let_hang else _BACKEND_MARGIN
    groups = hooks.install(recorder, timedelta(seconds=job.options.timeout + margin))
    groups.checks_peers = True
    if job.stays_alive and not job.options.let_hang:
        groups.may_pause = lambda: True  # A later cell may have a breakpoint, or a longer timeout.
    elif job.has_user and not job.options.let_hang:
        groups.may_pause = lambda: debugger.has_breakpoints(job.sources)
    return recorder, groups


def start_recording(job: Job, recorder: Recorder, folder: Folder, rank: int, size: int) -> None:
    debugger.install(recorder, folder, rank)
    _add_interventions(job, recorder, rank)
    if job.options.link:
        recorder.observers.add(EmulatedLink(job.options.link, rank, folder.link))
    recorder.open(folder.events(rank), rank, size, *_first_events(job))


def record_next_job(job: Job, recorder: Recorder, folder: Folder, rank: int) -> None:
    recorder.observers.drop(Injector, _StepLimit)
    _add_interventions(job, recorder, rank)
    recorder.reopen(folder.events(rank), *_first_events(job))


def _add_interventions(job: Job, recorder: Recorder, rank: int) -> None:
    if faults := [fault for fault in job.options.faults if fault.rank == rank]:
        recorder.observers.add(Injector(recorder, faults))
    if job.options.steps:
        recorder.observers.add(_StepLimit(recorder, job.options.steps))


def _first_events(job: Job) -> list[Event]:
    return [Started(time.time()), *[OnSimulatedGpus()] * job.options.rehearse]


class _StepLimit(Observer):
    """Ends the program when an optimizer is about to take one step more than the user allows.

    Ending it then, and not straight after the last allowed step, lets an evaluation that follows
    that step still run. The program ends as by `sys.exit()`, so its `finally` blocks run.
    """

    sees = "the number of steps"

    def __init__(self, recorder: Recorder, limit: int) -> None:
        self._recorder, self._limit = recorder, limit
        self._steps = 0
        self._stepped: weakref.WeakSet[object] = weakref.WeakSet()

    def on_before_step(self, optimizer: object) -> None:
        # Optimizers that take turns, as in a GAN, share a step. So the next step begins when one
        # of them steps again, or when they are all gone.
        if optimizer in self._stepped or not self._stepped:
            self._steps += 1
            self._stepped.clear()
        self._stepped.add(optimizer)
        if self._steps > self._limit:
            self._recorder.write(Stopped(self._limit))
            sys.exit()


def run(job: Job, recorder: Recorder, program: Callable[[], object]) -> bool:
    """Run the user's program, and write down what it raises. True if it failed."""
    pid, has_failed = os.getpid(), False
    recorder.start_here()
    try:
        program()
        if job.options.rehearse:
            from ddplab._fake_cuda import futures

            futures.run_remaining_callbacks()
        recorder.observers.tell("on_program_end")
    except BaseException as error:
        if os.getpid() != pid:  # This is a child that the program forked.
            raise
        if has_failed := not (isinstance(error, SystemExit) and error.code in (0, None)):
            _write_error(job, recorder, error)
    if os.getpid() != pid:
        sys.exit()
    return has_failed


def _write_error(job: Job, recorder: Recorder, error: BaseException) -> None:
    if not isinstance(error, CannotFollowError | BdbQuit):
        _print_error(error, job.sources)
    if job.options.rehearse:
        from ddplab._fake_cuda import failures

        if fact := failures.fact_behind(error, job.sources):
            recorder.write(fact)
    recorder.write(Raised(time.time(), job.sources.error(error)))


def _print_error(error: BaseException, sources: Sources) -> None:
    """The traceback as Python prints it, without our own frames, and with cells by name.

    We do not call `print`, because many scripts replace it to silence all ranks but rank 0.
    """
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            sys.stderr.write(f"{error.code}\n")
        return
    report = traceback.TracebackException.from_exception(error)
    chained: traceback.TracebackException | None = report
    while chained:
        frames = [f for f in chained.stack if not f.filename.startswith(_OUR_FRAMES)]
        for frame in frames:
            frame.filename = sources.names.get(frame.filename, frame.filename)
        chained.stack[:] = frames
        chained = chained.__cause__ or chained.__context__
    sys.stderr.write("".join(report.format()))


if TYPE_CHECKING:
    from ddplab._fake_cuda.marks import Marks


def set_up_devices(
    job: Job, groups: Groups, before_spawning: Callable[[], object] | None = None
) -> "Marks | None":
    """Fit Lightning's devices to our ranks, and simulate GPUs if this is a rehearsal.

    Returns the record of which simulated GPU each tensor is on, or None without a rehearsal.
    For a script, `before_spawning` is called if Lightning is about to start the ranks itself.
    """
    options = job.options
    if before_spawning:
        lightning.fit_devices(options.world_size, before_spawning)
    if not options.rehearse:
        return None
    from ddplab import _fake_cuda  # Other launches need not wait for this import.

    refuses = WRONG_DEVICE not in options.ignore
    _marks.append(_fake_cuda.simulate(options.world_size, job.sources, groups, refuses=refuses))
    return _marks[0]


_marks: list["Marks"] = []  # This has one entry in a rehearsal, and none otherwise.


def mark_as_received(values: Iterable[object]) -> None:
    """In a rehearsal, a tensor that the launching process has sent is certainly on the CPU."""
    for marks in _marks:
        marks.make_surely_cpu(value for value in values if isinstance(value, torch.Tensor))
