"""Inside a rank of a comparison: adjusts the job, and keeps an account of what it does."""

import pickle
import time
from pathlib import Path

from ddplab._compare.facts import Part
from ddplab._compare.watch import adjustments, files
from ddplab._compare.watch.context import Context
from ddplab._compare.watch.following import Follower
from ddplab._compare.watch.forwards import Forwards
from ddplab._compare.watch.leading import Leader
from ddplab._compare.watch.loaders import Loaders
from ddplab._compare.watch.printing import Printing
from ddplab._compare.watch.steps import Steps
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
