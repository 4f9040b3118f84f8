"""Warns at exit if `ddplab record` has recorded nothing.

A process is recorded only from its call of `init_process_group` on. If no process makes that call,
the folder stays empty, and the user should learn why.
"""

import atexit
import os
import sys
from pathlib import Path


def warn_at_exit(folder: Path) -> None:
    before, pid = set(folder.glob("*")), os.getpid()

    def warn() -> None:
        if os.getpid() == pid and not set(folder.glob("*")) - before:
            print(
                f"ddplab: no rank was recorded in {folder}, since no process called "
                "init_process_group. If the script needs a GPU, try it on simulated GPUs with "
                "`ddplab run --cpu -n 2`.",
                file=sys.stderr,
            )

    atexit.register(warn)
