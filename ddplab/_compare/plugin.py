"""The launcher plugin that turns an ordinary launch into one of the runs of a comparison.

The launcher knows nothing about comparisons. It only calls the methods below, in each rank.
"""

import shutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ddplab._compare.records import RunConfig
from ddplab._launcher.job import CannotFollowError, Plugin
from ddplab._launcher.protocol import Folder

if TYPE_CHECKING:
    from ddplab._record.recorder import Recorder


@dataclass
class ComparisonPlugin(Plugin):
    config: RunConfig
    # The user's files are restored after each run, so no rank may still be writing to them.
    needs_ranks_gone = True

    def on_start(self, rank: int, recorder: "Recorder", folder: Folder) -> None:
        # This import loads torch, which only the ranks should do.
        from ddplab._compare.capture import RankCapture

        self._capture = RankCapture(self.config, rank, recorder, folder.path)

    def before_program(self) -> None:
        from ddplab._launcher.worker import lightning

        if self.config.is_reference:
            lightning.use_one_device()

    def before_self_launch(self) -> None:
        raise CannotFollowError("and a comparison needs a script that torchrun can start.")

    def on_finish(self) -> None:
        self._capture.finish()

    def after_client_died(self) -> None:
        self.config.backups.close()
        shutil.rmtree(self.config.folder, ignore_errors=True)
