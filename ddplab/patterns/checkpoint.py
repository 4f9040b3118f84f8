"""A checkpoint in one file, which one rank writes and all ranks read. See also job.py."""

import argparse
import os
import pathlib
import pickle
import types
import warnings
from typing import Any

import numpy as np
import torch

from . import files, sharded
from .agreement import on_rank_zero
from .transport import save_for_other_ranks
from .world import Group, World

# What a checkpoint may hold besides torch's own types. Building one runs no code from the file.
_HARMLESS: list[Any] = [
    *(argparse.Namespace, types.SimpleNamespace, pathlib.PosixPath, pathlib.WindowsPath),
    *(np.ndarray, np.dtype, *{type(np.dtype(code)) for code in np.typecodes["All"]}),
    *(np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]),  # NumPy's builders, both private
]


def save_checkpoint(state: Any, path: str | os.PathLike[str], group: Group = None) -> None:
    """Save rank zero's `state`. No rank returns before the whole file is there.

    Sharded tensors are saved whole, so every rank must pass its own shards, and rank zero needs
    the memory for all of them. A state that `load_checkpoint` would refuse never replaces a good
    checkpoint: that raises a ValueError. Anywhere else it is saved with a warning.
    """
    state = sharded.joined_on_rank_zero(state, World(group))

    def write() -> str | None:
        with files.replacing(path) as file, files.writing_checksums():
            save_for_other_ranks(state, file)
            file.flush()
            reason = _why_unreadable(file.name)
            if reason and _is_worth_keeping(path):
                raise ValueError(
                    f"{path} was left as it is, because load_checkpoint would refuse the new "
                    f"state: {reason}"
                )
        return reason

    if reason := on_rank_zero(write, group):
        warnings.warn(
            f"{path} is saved, but load_checkpoint will refuse it: {reason}", stacklevel=2
        )


def load_checkpoint(
    path: str | os.PathLike[str], group: Group = None, *, whole: bool = False
) -> Any:
    """Read tensors and plain values, without running code, from a path that every rank can see.

    Tensors that were sharded come back sharded, unless `whole` is set or there is no process group.
    A file that does not match its checksums raises a ValueError.
    No rank returns before all have read, so the next save cannot overtake a slow reader.
    """
    world = World(group)
    with world.together() as step:
        with open(path, "rb") as file:
            # Before PyTorch 1.6, torch.save wrote a bare pickle, which has no checksums.
            if not file.peek(1).startswith(pickle.PROTO):
                files.verify_checksums(file, path)
            state = _read(file)
        step.mine = str(path)
    if step.everyones.count(step.mine) > 1:
        sharded.refuse_one_ranks_shards(state, path)
    return sharded.split_again(state, world, keep_whole=whole)


def _read(source: Any, mmap: bool = False) -> Any:
    # On exit, safe_globals removes all that it was given, so leave out what was already allowed.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([kind for kind in _HARMLESS if kind not in allowed]):
        # To the CPU, or every rank would put its copy on the GPU of the rank that saved.
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)


def _is_worth_keeping(path: str | os.PathLike[str]) -> bool:
    try:
        return os.path.exists(path) and not _why_unreadable(path)
    except RuntimeError:  # It is in a format that we cannot judge.
        return os.path.getsize(path) > 0


def _why_unreadable(path: str | os.PathLike[str]) -> str | None:
    try:
        _read(path, mmap=True)  # Mapped, so that the tensors' data are not read.
    except pickle.UnpicklingError:
        harmless = {f"{kind.__module__}.{kind.__qualname__}" for kind in _HARMLESS}
        names = set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - harmless
        held = ", ".join(sorted(names)) or "an object that torch.load does not trust"
        return f"it holds {held}. Save tensors, plain values and state dicts, or use save_job."
    return None
