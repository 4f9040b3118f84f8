"""The hooks that run inside each process of a comparison, in both of the runs.

The user's job is not edited. Instead, these modules patch torch and Python around it:

    context.py      the state that all the hooks share
    forwards.py     checksums each model's inputs, and tells training from evaluation
    steps.py        hooks optimizer.step(), and keeps a record of each step
    replay.py       captures each step on the tape, or replays it from there
    tape.py         the files in which steps, batches and random numbers are captured
    loaders.py      records the ranks' batches, and gives the reference run the global batches
    draws.py        records the ranks' random numbers, and gives them to the reference run
    generators.py   notices which random generators a DataLoader or a step uses
    outputs.py      records what the job prints, logs and writes, and the collectives before that
    adjustments.py  switches off dropout and other things that make even a correct job differ
    probes.py       disturbs a repeated run, to show what each reported number depends on
    files.py        backs up each file before the job changes it

All of them write into one `RankRecord`, which is saved when the job ends.
"""

import pickle
from pathlib import Path

from ddplab._compare.capture import adjustments, files, generators, probes
from ddplab._compare.capture.context import Context
from ddplab._compare.capture.draws import DrawHooks
from ddplab._compare.capture.forwards import ForwardHooks
from ddplab._compare.capture.loaders import LoaderHooks
from ddplab._compare.capture.outputs import OutputHooks
from ddplab._compare.capture.steps import OptimizerHooks
from ddplab._compare.records import RunConfig
from ddplab._launcher import preload
from ddplab._record.recorder import Recorder


class RankCapture:
    """Installs all the hooks in this process. Call `finish` when the job has ended."""

    def __init__(
        self, config: RunConfig, rank: int, recorder: Recorder, launch_folder: Path
    ) -> None:
        self._context = context = Context(config, rank, recorder)
        files.BackupHooks(context, launch_folder)
        with context.guarded():
            forwards = ForwardHooks(context)
            draws = DrawHooks(context, forwards)
            self._optimizers = OptimizerHooks(context, forwards, draws)
            self._outputs = OutputHooks(context, forwards, self._optimizers)
            recorder.observers.add(self._outputs)
            LoaderHooks(context, forwards, draws)
            adjustments.apply(context, forwards, self._optimizers)
            probes.apply(context, forwards, self._optimizers)
            files.detect_stale_reads(context)

    def finish(self) -> None:
        context = self._context
        with context.guarded():
            self._optimizers.finish()
            self._outputs.finish()
            adjustments.finish(context)
            path = context.config.generator_uses_path(context.rank)
            context.record.generator_uses |= generators.read_uses(path)
            context.record.libraries = preload.in_use()
        context.config.record_path(context.rank).write_bytes(pickle.dumps(context.record))
