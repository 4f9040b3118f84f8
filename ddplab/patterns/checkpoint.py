"""A checkpoint that one rank writes and all ranks read."""

import os
import uuid
from pathlib import Path
from typing import Any

import torch

from .agreement import on_rank_zero
from .world import Group, World


def save_checkpoint(state: Any, path: str | os.PathLike[str], group: Group = None) -> None:
    """Save rank zero's `state`. No rank returns before the whole file is there."""

    def write() -> None:
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        # Written under another name and then renamed, so a crash never costs the last one.
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    on_rank_zero(write, group)


def load_checkpoint(path: str | os.PathLike[str], group: Group = None) -> Any:
    """Read tensors and plain values from a path that every rank can see.

    No rank returns before all have read, so the next save cannot overtake a slow reader.
    """
    with World(group).together():
        # To the CPU, or every rank would put its copy on the GPU of the rank that saved.
        state = torch.load(path, map_location="cpu", weights_only=True)
    return state
