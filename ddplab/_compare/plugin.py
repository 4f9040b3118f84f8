"""The launcher plugin that makes a launch one of the runs of a comparison."""

import shutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ddplab._compare.records import Part
from ddplab._launcher.job import CannotFollowError, Plugin
from ddplab._launcher.protocol import Folder

if TYPE_CHECKING:
    from ddplab._record.recorder import Recorder


@dataclass
class ComparisonPlugin(Plugin):
    part: Part
    needs_ranks_gone = True  # The user's files are restored after each run.

    def on_start(self, rank: int, recorder: "Recorder", folder: Folder) -> None:
        from ddplab._compare.capture import Watch  # This imports torch.

        self._watch = Watch(self.part, rank, recorder, folder.path)

    def before_program(self) -> None:
        from ddplab._launcher.worker import lightning

        if not self.part.leads:
            lightning.use_one_device()

    def before_self_launch(self) -> None:
        raise CannotFollowError("and a comparison needs a script that torchrun can start.")

    def on_finish(self) -> None:
        self._watch.finish()

    def after_client_died(self) -> None:
        self.part.backups.close()
        shutil.rmtree(self.part.folder, ignore_errors=True)
