"""The tensors of the ranks' states, to and from torch.distributed.checkpoint (DCP).

DCP writes a sharded tensor shard by shard. But it assumes that plain tensors with the same key are
equal on all ranks, and saves only one of them. That would lose what differs between the ranks, such
as BatchNorm's statistics or the stages of a pipeline. So we compare the ranks' tensors by their
hashes, and those that differ get keys of their own.
"""

import hashlib
import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import files
from .transport import as_bytes, is_dtensor, leaves, replace
from .world import Problem, World, is_distributed


@dataclass
class Stored:
    """Stands for a tensor that DCP holds."""

    key: str
    shape: torch.Size
    dtype: torch.dtype
    device_type: str
    placements: Any = None  # of a DTensor
    mesh_names: tuple[str, ...] | None = None


def save_tensors(state: Any, folder: Path, world: World) -> Any:
    """Returns `state`, with a `Stored` in place of each tensor."""
    with world.together() as step:
        tensors = leaves(state, Tensor)
        step.mine = {path: _identity(tensor) for path, tensor in tensors.items()}
    stored = {}
    for path, tensor in tensors.items():
        first_alike = [theirs.get(path) for theirs in step.everyones].index(step.mine[path])
        key = f"{path} of rank {first_alike}" if first_alike else path
        stored[path] = Stored(key, tensor.shape, tensor.dtype, tensor.device.type)
        if is_dtensor(tensor):
            stored[path].placements = tensor.placements
            stored[path].mesh_names = tensor.device_mesh.mesh_dim_names
    _call_dcp("save", {stored[path].key: t.detach() for path, t in tensors.items()}, folder, world)
    return replace(state, Tensor, lambda _, path: stored[path])


def _identity(tensor: Any) -> object:
    """Equal on two ranks if they hold the same tensor, or shards of the same."""
    if is_dtensor(tensor):
        return tensor.device_mesh.mesh.tolist()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return tensor.shape, tensor.dtype, hashlib.sha256(as_bytes(copy).numpy().data).digest()


def load_tensors(state: Any, folder: Path, world: World, live: Any) -> Any:
    """`state` with its tensors back. DTensors go on the meshes of those in `live`."""
    with world.together():
        _verify_my_share(folder, world)
        meshes = {t.device_mesh for t in leaves(live, Tensor).values() if is_dtensor(t)}
        tensors = {one.key: _empty(one, meshes) for one in leaves(state, Stored).values()}
    _call_dcp("load", tensors, folder, world)
    return replace(state, Stored, lambda stored, _: tensors[stored.key])


def _verify_my_share(folder: Path, world: World) -> None:
    """DCP writes each shard with torch.save, so each has a checksum. The ranks share the work."""
    from torch.distributed.checkpoint import FileSystemReader

    shards = list(FileSystemReader(folder).read_metadata().storage_data.values())
    for shard in shards[world.rank :: world.size]:
        with (folder / shard.relative_path).open("rb") as file:
            file.seek(shard.offset)
            files.verify_checksums(io.BytesIO(file.read(shard.length)), file.name)


def _empty(stored: Stored, meshes: set[Any]) -> Tensor:
    """An empty tensor for DCP to load into.

    If the job has no DTensors now, as when it evaluates in one process, a sharded one loads whole.
    """
    if not (stored.placements and meshes):
        device = stored.device_type if torch.cuda.is_available() else "cpu"
        return torch.empty(stored.shape, dtype=stored.dtype, device=device)
    from torch.distributed.tensor import empty

    wanted = len(stored.placements), stored.mesh_names
    fitting = [mesh for mesh in meshes if (mesh.ndim, mesh.mesh_dim_names) == wanted]
    if len(fitting) != 1:
        raise ValueError(
            f"{stored.key} was sharded over a {wanted[0]}-dimensional mesh with the names "
            f"{wanted[1]}. The models must have exactly one such mesh, and have {len(fitting)}."
        )
    return empty(
        stored.shape, dtype=stored.dtype, device_mesh=fitting[0], placements=stored.placements
    )


def _call_dcp(action: str, tensors: dict[str, Tensor], folder: Path, world: World) -> None:
    import torch.distributed.checkpoint as dcp  # here, because it takes a second to import

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            getattr(dcp, action)(
                tensors,
                checkpoint_id=folder,
                process_group=world.group,
                no_dist=not is_distributed(),
            )
        except dcp.CheckpointException as failure:  # `except Exception` would not catch it.
            place, (error, _) = min(failure.failures.items())
            lead = f"On rank {world.ranks[place]}"
            raise Problem.of(error).as_error(ValueError, lead) from failure
