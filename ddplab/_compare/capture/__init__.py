"""Inside a rank of a comparison: adjusts the job, and keeps an account of what it does."""

import pickle
import time
from pathlib import Path

from ddplab._compare.capture import adjustments, files
from ddplab._compare.capture.context import Context
from ddplab._compare.capture.forwards import Forwards
from ddplab._compare.capture.loaders import Loaders
from ddplab._compare.capture.printing import Printing
from ddplab._compare.capture.steps import Follower, Leader, Steps
from ddplab._compare.records import Part
from ddplab._record.recorder import Recorder


class Watch:
    def __init__(self, part: Part, rank: int, recorder: Recorder, launch_folder: Path) -> None:
        self._context = context = Context(part, rank, recorder)
        self._start = time.monotonic()
        files.Protection(context, launch_folder)
        with context.guarded():
            forwards = Forwards(context)
            role = Leader(context, forwards) if part.leads else Follower(context, forwards)
            self._steps = Steps(context, forwards, role)
            self._printing = Printing(context, forwards)
            recorder.observers.add(self._printing)
            Loaders(context, forwards)
            adjustments.make(context, forwards, self._steps)
            files.notice_leftovers(context)

    def finish(self) -> None:
        context = self._context
        context.account.seconds = time.monotonic() - self._start
        with context.guarded():
            self._printing.finish()
            self._steps.finish()
            adjustments.finish(context)
        context.part.account(context.rank).write_bytes(pickle.dumps(context.account))
