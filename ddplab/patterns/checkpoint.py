"""A checkpoint in one file, which one rank writes and all ranks read. See also job.py.

DTensors, as FSDP2 and tensor parallelism make them, into a file of whole tensors and back.

In the file each is an ordinary tensor, with an attribute that says how it was sharded.
"""

import argparse
import functools
import math
import os
import pathlib
import pickle
import types
import warnings
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from . import files
from .agreement import on_rank_zero
from .transport import is_dtensor, leaves, replace, save_for_other_ranks
from .world import Group, World, is_distributed

_HOW = "_sharded_as"  # the attribute's name. Its value is what `_layout` gives.


def joined_on_rank_zero(state: Any, world: World) -> Any:
    """On rank zero, `state` with each DTensor made whole, on the CPU."""
    with world.together() as step:
        tensors = {path: t for path, t in leaves(state, Tensor).items() if is_dtensor(t)}
        step.mine = {path: (tuple(t.shape), _layout(t, world)) for path, t in tensors.items()}
    if not any(step.everyones):
        return state
    for path in sorted(set().union(*step.everyones)):
        world.require_same(f"the sharded tensor {path}", [one.get(path) for one in step.everyones])

    joined = {}
    for path in sorted(tensors):  # Each is a collective, so all ranks need one order.
        whole = tensors[path].detach().full_tensor()
        if world.rank == 0:
            joined[path] = whole.to("cpu", copy=True)
            setattr(joined[path], _HOW, step.mine[path][1])
    return replace(state, Tensor, lambda tensor, path: joined.get(path, tensor))


def _layout(tensor: Any, world: World) -> tuple[Any, ...]:
    """How a DTensor is sharded: its mesh's device type, shape and dimension names, and the cuts.

    For each mesh dimension, the cut is the tensor dimension that it shards, or None if replicated.
    """
    from torch.distributed.tensor import Shard

    mesh = tensor.device_mesh
    is_simple = all(type(p) is Shard or p.is_replicate() for p in tensor.placements)
    if mesh.mesh.flatten().tolist() != world.ranks or not is_simple:
        raise ValueError(
            f"a tensor is placed as {tensor.placements} on the ranks {mesh.mesh.tolist()}. One "
            "file holds only tensors that are simply sharded over the whole group. Use save_job."
        )
    cuts = tuple(getattr(placement, "dim", None) for placement in tensor.placements)
    return mesh.device_type, tuple(mesh.shape), mesh.mesh_dim_names, cuts


def split_again(state: Any, world: World, keep_whole: bool) -> Any:
    """`state` with a DTensor in place of each tensor that was one."""
    marked = {path: t for path, t in leaves(state, Tensor).items() if hasattr(t, _HOW)}
    layouts = {path: vars(tensor).pop(_HOW) for path, tensor in marked.items()}
    if not layouts or keep_whole or not is_distributed():
        return state
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh_for = functools.cache(functools.partial(_mesh, world))  # Making one is a collective.
    split = {}
    for path, (device_type, shape, names, cuts) in layouts.items():
        placements = [Replicate() if cut is None else Shard(cut) for cut in cuts]
        mesh = mesh_for(device_type, shape, names)
        # Every rank has read the whole tensor, so none needs to be sent its part.
        split[path] = distribute_tensor(marked[path], mesh, placements, src_data_rank=None)
    return replace(state, Tensor, lambda tensor, path: split.get(path, tensor))


def _mesh(world: World, device_type: str, shape: tuple[int, ...], names: Any) -> Any:
    if len(shape) == 1:
        group: Any = world.group or dist.group.WORLD
        return dist.DeviceMesh.from_group(group, device_type, mesh_dim_names=names)
    if math.prod(shape) != world.size:
        raise ValueError(
            f"The checkpoint was sharded over a mesh of shape {list(shape)}, which {world.size} "
            "ranks cannot form. Pass whole=True, and load it before you shard the model."
        )
    return dist.DeviceMesh(device_type, torch.tensor(world.ranks).view(shape), mesh_dim_names=names)


def refuse_one_ranks_shards(state: Any, path: object) -> None:
    """For a file that several ranks read. torch.save of a DTensor writes only the local shard."""
    for name, tensor in leaves(state, Tensor).items():
        if is_dtensor(tensor) and tensor.to_local().shape != tensor.shape:
            raise ValueError(
                f"{path} holds only one rank's shard of {name}, and the others are not in it. "
                "Save it again, with save_checkpoint or save_job on every rank."
            )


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
    state = joined_on_rank_zero(state, World(group))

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
        refuse_one_ranks_shards(state, path)
    return split_again(state, world, keep_whole=whole)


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
