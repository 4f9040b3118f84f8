"""The hooks that run inside each process of a comparison, in both of the runs.

The user's job is not edited. Instead, these modules patch torch and Python around it:

    context.py      the state that all the hooks share
    forwards.py     checksums each model's inputs, and notices backward passes
    steps.py        hooks optimizer.step(), to capture the step or to replay it
    tape.py         the format of the files in which the steps are captured
    loaders.py      records the ranks' batches, and gives the reference run the global batches
    printing.py     records the lines that the job prints
    adjustments.py  switches off dropout and other things that make even a correct job differ
    files.py        backs up each file before the job changes it

All of them write into one `RankRecord`, which is saved when the job ends.
"""

import pickle
import time
from pathlib import Path

from ddplab._compare.capture import adjustments, files
from ddplab._compare.capture.context import Context
from ddplab._compare.capture.forwards import ForwardHooks
from ddplab._compare.capture.loaders import LoaderHooks
from ddplab._compare.capture.printing import PrintHooks
from ddplab._compare.capture.steps import OptimizerHooks
from ddplab._compare.records import RunConfig
from ddplab._record.recorder import Recorder


class RankCapture:
    """Installs all the hooks in this process. Call `finish` when the job has ended."""

    def __init__(
        self, config: RunConfig, rank: int, recorder: Recorder, launch_folder: Path
    ) -> None:
        self._context = context = Context(config, rank, recorder)
        self._start = time.monotonic()
        files.BackupHooks(context, launch_folder)
        with context.guarded():
            forwards = ForwardHooks(context)
            self._optimizers = OptimizerHooks(context, forwards)
            self._printing = PrintHooks(context, forwards)
            recorder.observers.add(self._printing)
            LoaderHooks(context, forwards)
            adjustments.apply(context, forwards, self._optimizers)
            files.detect_stale_reads(context)

    def finish(self) -> None:
        context = self._context
        context.record.seconds = time.monotonic() - self._start
        with context.guarded():
            self._printing.finish()
            self._optimizers.finish()
            adjustments.finish(context)
        context.config.record_path(context.rank).write_bytes(pickle.dumps(context.record))
