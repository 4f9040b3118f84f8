"""Finds ranks on this machine, whoever started them. It ends none."""

import contextlib
import re
from typing import NamedTuple

import psutil

_LAUNCHERS = re.compile(r"python|torchrun|pt_|ddplab|accelerate|slurm|mpi|orte|prte|sh$", re.I)


class RankProcess(NamedTuple):
    pid: int
    rank: str
    is_orphan: bool  # No launcher is its parent any more.
    command: str


def rank_processes() -> list[RankProcess]:
    """Your processes that were started with torchrun's RANK and WORLD_SIZE."""
    found, me = [], psutil.Process().uids() if psutil.POSIX else None
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if me and process.uids().real != me.real:
                continue
            variables, parent = process.environ(), process.parent()
            if "RANK" in variables and "WORLD_SIZE" in variables:
                has_launcher = parent and parent.pid != 1 and _LAUNCHERS.search(parent.name())
                command = " ".join(process.cmdline())
                found.append(RankProcess(process.pid, variables["RANK"], not has_launcher, command))
    return found
