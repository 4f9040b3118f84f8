"""Gathers of tensors whose lengths differ, with checks. Each has a short version in plain/.

The tuned gather: any shapes, any dtypes, nested. Read plain/pad_and_trim.py first.

Each rank sends a description of its data, with the small tensors inside it, so ten of them cost
no more than one. A large tensor follows by itself, straight into the result, without padding.
"""

import math
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .transport import as_bytes, refuse_sharded, replace, sendable
from .world import Group, World, require_same

_SMALL = 32 * 1024  # bytes


@dataclass
class _Slot:
    """Stands for a tensor in a description."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    content: bytes | None = None  # None for a large tensor


def all_gather_ragged(data: Any, group: Group = None) -> list[Any]:
    """Every rank's `data`: a tensor, or dicts, lists and tuples of tensors and plain values.

    All ranks must have tensors in the same places. Their shapes and dtypes may differ. Each comes
    back as a copy without gradients, on the device of the caller's own tensor in that place.
    """
    return exchange(data, World(group), must_be_alike=True)


def exchange(data: Any, world: World, *, must_be_alike: bool) -> list[Any]:
    """Every rank's `data`. With `must_be_alike`, all ranks must have tensors at the same paths.

    A tensor arrives on the device of this rank's tensor at the same path. If this rank has none
    there, it arrives on the type of device that it was sent from.
    """
    with world.together() as step:
        parcel = _Parcel(data, world)
        step.mine = parcel.paths, parcel.description
    if must_be_alike:
        _require_same_structure(world, [paths for paths, _ in step.everyones])

    unpacked = [parcel.unpack(step.everyones[place][1], place) for place in range(world.size)]
    transfers = [
        dist.broadcast(as_bytes(tensor), source, group=world.group, async_op=True)
        for source, (_, large) in zip(world.ranks, unpacked, strict=True)
        if world.size > 1
        for tensor in large
    ]
    return parcel.deliver(unpacked, transfers)


def gather_ragged(data: Any, dst: int = 0, group: Group = None) -> list[Any] | None:
    """As all_gather_ragged, but only the rank `dst`, a global rank, gets the list."""
    world = World(group)
    with world.together() as step:
        if dst not in world.ranks:
            raise ValueError(f"dst={dst!r} is not among the group's ranks, {world.ranks}.")
        parcel = _Parcel(data, world)
        step.mine = parcel.paths, dst
    world.require_same("dst", [root for _, root in step.everyones])
    _require_same_structure(world, [paths for paths, _ in step.everyones])

    is_dst = world.ranks[world.rank] == dst
    descriptions = [parcel.description] * world.size
    if world.size > 1:
        dist.gather_object(parcel.description, descriptions if is_dst else None, dst, group)
    if not is_dst:
        for tensor in parcel.large:
            dist.send(as_bytes(tensor), dst, group=group)
        return None
    unpacked = [parcel.unpack(descriptions[place], place) for place in range(world.size)]
    transfers = [
        dist.irecv(as_bytes(tensor), source, group=group)
        for source, (_, large) in zip(world.ranks, unpacked, strict=True)
        if source != dst
        for tensor in large
    ]
    return parcel.deliver(unpacked, transfers)


class _Parcel:
    """One rank's data, ready to send."""

    def __init__(self, data: Any, world: World) -> None:
        self._world = world
        self._devices: dict[str, torch.device] = {}
        self.large: list[Tensor] = []
        self.description = pickle.dumps(replace(data, Tensor, self._pack))
        self.paths = set(self._devices)

    def _pack(self, tensor: Tensor, path: str) -> _Slot:
        refuse_sharded(tensor)
        if tensor.layout != torch.strided:
            raise ValueError(f"{path} is sparse. Call .to_dense() on it.")
        self._devices[path] = tensor.device
        slot = _Slot(tuple(tensor.shape), tensor.dtype, tensor.device.type)
        if tensor.nbytes <= _SMALL:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
            slot.content = as_bytes(copy).numpy().tobytes()
        else:
            self.large.append(self._room_for(slot).copy_(tensor.detach()))
        return slot

    def _room_for(self, slot: _Slot) -> Tensor:
        if self._world.device.type != "cpu":
            return torch.empty(slot.shape, dtype=slot.dtype, device=self._world.device)
        # On Linux, NumPy allocates in huge pages, which are faster to fill than torch's small ones.
        memory = np.empty(math.prod(slot.shape) * slot.dtype.itemsize, dtype=np.uint8)
        return torch.from_numpy(memory).view(slot.dtype).view(slot.shape)

    def unpack(self, description: bytes, place: int) -> tuple[Any, list[Tensor]]:
        """The data of the rank at this place in the group, and its large tensors, yet to fill."""
        large: list[Tensor] = []

        def tensor_for(slot: _Slot, path: str) -> Tensor:
            self._devices.setdefault(path, torch.device(slot.device_type))
            if slot.content:
                return torch.frombuffer(bytearray(slot.content), dtype=slot.dtype).view(slot.shape)
            if slot.content is not None:
                return torch.empty(slot.shape, dtype=slot.dtype)
            is_own = place == self._world.rank
            large.append(self.large[len(large)] if is_own else self._room_for(slot))
            return large[-1]

        return replace(pickle.loads(description), _Slot, tensor_for), large

    def deliver(self, unpacked: list[tuple[Any, list[Tensor]]], transfers: list[Any]) -> list[Any]:
        for transfer in transfers:
            transfer.wait()
        return [
            replace(data, Tensor, lambda t, at: t.to(self._devices[at])) for data, _ in unpacked
        ]


def _require_same_structure(world: World, paths: list[set[str]]) -> None:
    if unshared := set.union(*paths) - set.intersection(*paths):
        path = min(unshared)
        has = [path in theirs for theirs in paths]
        raise ValueError(
            f"The ranks' data differ in structure: {path} is a tensor on rank "
            f"{world.ranks[has.index(True)]}, but not on rank {world.ranks[has.index(False)]}. "
            "Send an empty tensor for no data. Join a list of varying length with torch.cat or, "
            "if it has an entry for each sample, use all_gather_in_order."
        )


class Stages(NamedTuple):
    sizes: list[int]
    padded: Tensor
    gathered: list[Tensor]
    trimmed: list[Tensor]


def all_gather_padded(tensor: Tensor, group: Group = None) -> list[Tensor]:
    """Every rank's tensor. They may differ in their first dimension, and in nothing else."""
    return padded_stages(tensor, group).trimmed


def padded_stages(tensor: Tensor, group: Group = None) -> Stages:
    world = World(group)

    # 1. Sizes. Every rank learns how many rows the others have.
    with world.together() as step:
        refuse_sharded(tensor)
        step.mine = len(tensor), (tensor.dtype, list(tensor.shape[1:]))
    sizes = [size for size, _ in step.everyones]
    world.require_same("the dtype and shape of a row", [row for _, row in step.everyones])

    # 2. Pad, because all_gather needs one shape on all ranks.
    padded = tensor.new_zeros((max(sizes), *tensor.shape[1:]), device=world.device)
    padded[: len(tensor)] = tensor.detach()  # [longest, ...]

    # 3. Gather.
    gathered = [padded.clone() for _ in sizes]  # size × [longest, ...], on every rank
    if world.size > 1:
        dist.all_gather([sendable(part) for part in gathered], sendable(padded), group=group)

    # 4. Trim, or the padding would count as data.
    trimmed = [rows[:size].to(tensor.device) for rows, size in zip(gathered, sizes, strict=True)]
    return Stages(sizes, padded, gathered, trimmed)


def all_gather_in_order(values: Any, indices: Any, group: Group = None) -> Any:
    """All ranks' values in dataset order, each sample once even if a sampler repeated it.

    `values` is a tensor or a list with an entry for each index, or a dict of those. A list's
    entries may be anything, such as each picture's boxes. `indices` says which samples they
    belong to: `list(sampler)`, for instance.
    """
    world = World(group)
    with world.together():
        indices = torch.as_tensor(indices, device="cpu")
        if indices.ndim != 1 or (len(indices) and indices.is_floating_point()):
            raise ValueError("indices must be a flat sequence of whole numbers.")
        for column in values.values() if isinstance(values, dict) else [values]:
            if len(column) != len(indices):
                raise ValueError(f"there are {len(column)} values for {len(indices)} indices.")
    everyones = exchange((values, indices.long()), world, must_be_alike=False)

    # Leave out ranks without samples, whose empty values may have another structure or dtype.
    places = [place for place, (_, theirs) in enumerate(everyones) if len(theirs)] or [0]
    parts = [everyones[place][0] for place in places]
    forms = {world.ranks[place]: _form(everyones[place][0]) for place in places}
    require_same("the form of the values", forms)

    ordered, positions = torch.cat([theirs for _, theirs in everyones]).sort(stable=True)
    is_first = torch.ones_like(ordered, dtype=torch.bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return _take(parts, positions[is_first])


def _form(values: Any) -> Any:
    if isinstance(values, dict):
        return {key: _form(column) for key, column in values.items()}
    return "a tensor" if isinstance(values, Tensor) else "a list"


def _take(parts: list[Any], positions: Tensor) -> Any:
    if isinstance(parts[0], dict):
        return {key: _take([part[key] for part in parts], positions) for key in parts[0]}
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)[positions]
    joined = [value for part in parts for value in part]
    return [joined[position] for position in positions.tolist()]


def all_gather_with_grad(tensor: Tensor, group: Group = None) -> Tensor:
    """All ranks' rows, joined, with gradients that flow back to the rank that made each row.

    Compute the loss of the whole batch on every rank, and call backward() on every rank. DDP
    then gives the gradients of one process, also when the ranks' batches differ in size.
    """
    world = World(group)
    with world.together() as step:
        step.mine = tensor.requires_grad and torch.is_grad_enabled()
    world.require_same("whether the tensor needs gradients", step.everyones)
    joined: Tensor = _GatherWithGrad.apply(tensor, world)  # type: ignore[no-untyped-call]
    return joined


class _GatherWithGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World) -> Tensor:
        parts = all_gather_padded(tensor, world.group)
        ctx.world, ctx.sizes = world, [len(part) for part in parts]
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Every rank's loss used our rows, so their gradients add up. That makes the sum
        # world.size times too large, and DDP's average divides by exactly that.
        return ctx.world.sum(gradient).split(ctx.sizes)[ctx.world.rank], None
