"""Saves and loads the tensors of a job, with torch.distributed.checkpoint (DCP).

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
    """Takes the place of a tensor that DCP has saved. Saved jobs refer to this class by name."""

    key: str
    shape: torch.Size
    dtype: torch.dtype
    device_type: str
    placements: Any = None  # This field and the next are set only for a DTensor.
    mesh_names: tuple[str, ...] | None = None


def save_tensors(state: Any, folder: Path, world: World) -> Any:
    """Save the tensors in `state`, and return `state` with a `Stored` in place of each."""
    with world.together() as shared:
        tensors = leaves(state, Tensor)
        shared.mine = {path: _identity(tensor) for path, tensor in tensors.items()}
    stored = {}
    for path, tensor in tensors.items():
        first_alike = [hashes.get(path) for hashes in shared.by_rank].index(shared.mine[path])
        key = f"{path} of rank {first_alike}" if first_alike else path
        stored[path] = Stored(key, tensor.shape, tensor.dtype, tensor.device.type)
        if is_dtensor(tensor):
            stored[path].placements = tensor.placements
            stored[path].mesh_names = tensor.device_mesh.mesh_dim_names
    _call_dcp("save", {stored[path].key: t.detach() for path, t in tensors.items()}, folder, world)
    return replace(state, Tensor, lambda _, path: stored[path])


def _identity(tensor: Any) -> object:
    """A value that is equal on two ranks if they hold equal tensors, or shards of one DTensor."""
    if is_dtensor(tensor):
        return tensor.device_mesh.mesh.tolist()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return tensor.shape, tensor.dtype, hashlib.sha256(as_bytes(copy).numpy().data).digest()


def load_tensors(state: Any, folder: Path, world: World, live: Any) -> Any:
    """Return `state` with each `Stored` replaced by its tensor.

    `live` is the state of the running job. A loaded DTensor uses a device mesh from there.
    """
    with world.together():
        _verify_my_share(folder, world)
        meshes = {t.device_mesh for t in leaves(live, Tensor).values() if is_dtensor(t)}
        tensors = {one.key: _empty(one, meshes) for one in leaves(state, Stored).values()}
    _call_dcp("load", tensors, folder, world)
    return replace(state, Stored, lambda stored, _: tensors[stored.key])


def _verify_my_share(folder: Path, world: World) -> None:
    """Verify the checksums of this rank's share of the saved shards.

    DCP writes each shard with torch.save, so each shard has a checksum.
    """
    from torch.distributed.checkpoint import FileSystemReader

    shards = list(FileSystemReader(folder).read_metadata().storage_data.values())
    for shard in shards[world.rank :: world.size]:
        with (folder / shard.relative_path).open("rb") as file:
            file.seek(shard.offset)
            files.verify_checksums(io.BytesIO(file.read(shard.length)), file.name)


def _empty(stored: Stored, meshes: set[Any]) -> Tensor:
    """An empty tensor for DCP to load into.

    If the running job has no DTensors, as when it evaluates in one process, a tensor that was
    sharded is loaded whole.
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
    import torch.distributed.checkpoint as dcp  # Imported here, because that takes a second.

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            getattr(dcp, action)(
                tensors,
                checkpoint_id=folder,
                process_group=world.group,
                no_dist=not is_distributed(),
            )
        # This is a BaseException, which a caller's `except Exception` would miss.
        except dcp.CheckpointException as failure:
            group_rank, (error, _) = min(failure.failures.items())
            lead = f"On rank {world.ranks[group_rank]}"
            raise Problem.from_error(error).as_error(ValueError, lead) from failure
