"""The tape: each step's gradients and weights, as the ranks write them and one process reads."""

import math
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddplab._compare.records import Part

Array = Any
Settings = dict[str, float]


@dataclass
class Piece:
    """A parameter, or one rank's shard of it."""

    shape: tuple[int, ...]  # of the whole
    offsets: tuple[int, ...] | None  # None if this is the whole
    weights: Array  # after the step
    gradient: Array | None = None
    before: float = 0.0  # the weights' sum of squares, before the step
    backward: float = 0.0  # the gradient's, when backward() ended
    has_twin_shards: bool = False  # Two shards are equal, and not by being constant.


@dataclass
class Entry:
    pieces: list[Piece]
    settings: Settings = field(default_factory=dict)
    buffers: dict[str, Array] = field(default_factory=dict)  # those that have changed


def local(tensor: Any) -> torch.Tensor:
    """A DTensor's shard, or else the tensor. Writing to it changes the tensor."""
    data: torch.Tensor = tensor.data
    return data.to_local() if hasattr(data, "to_local") else data


def view(tensor: Any) -> Array:
    """Its values, to be read at once: they may change with the tensor."""
    data = local(tensor)
    data = data.to_dense() if data.is_sparse else data
    return (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)


def copy(tensor: Any) -> Array:
    return view(tensor).copy()


def put(values: Array, tensor: Any) -> None:
    local(tensor).copy_(torch.from_numpy(np.asarray(values)))


def norm(values: Array) -> float:
    flat = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64).ravel()
    return math.sqrt(flat.dot(flat))


def squares(tensor: Any) -> float:
    return 0.0 if tensor is None else norm(view(tensor)) ** 2


def piece(parameter: Any) -> Piece:
    offsets = None
    if hasattr(parameter.data, "to_local"):
        (chunk,) = parameter.data.__create_chunk_list__()  # as for a distributed checkpoint
        offsets = tuple(chunk.offsets)
    return Piece(tuple(parameter.shape), offsets, view(parameter))


def can_be_taped(parameter: Any) -> bool:
    """Whether its shards and its gradient's are plain blocks, and not partial sums, for example."""
    if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
        return False
    ways = [*getattr(parameter.data, "placements", ()), *getattr(parameter.grad, "placements", ())]
    return all(type(way).__name__ in ("Shard", "Replicate") for way in ways)


def settings(optimizer: Any) -> Settings:
    found: Settings = {}
    for number, group in enumerate(optimizer.param_groups):
        where = f" of group {number}" if len(optimizer.param_groups) > 1 else ""
        for name, value in group.items():
            if name == "betas":
                found |= {f"betas[{n}]{where}": float(beta) for n, beta in enumerate(value)}
            elif name in ("lr", "momentum", "weight_decay", "eps") and isinstance(
                value, int | float | torch.Tensor
            ):
                found[name + where] = float(value)
    return found


def path(part: Part, rank: int, start: int | None = None) -> Path:
    """`start` is an optimizer's number, for the weights with which it was made."""
    return part.folder / f"{part.tape}.{rank}.{'steps' if start is None else start}.tape"


class Reader:
    def __init__(self, paths: Iterable[Path]) -> None:
        """The first path is rank 0's. The others exist only for sharded parameters."""
        first, *others = paths
        found = [first, *filter(Path.exists, others)] if first.exists() else []
        self._files = [file.open("rb") for file in found]

    def next(self) -> Entry | None:
        """With the ranks' shards put together. None at the end of the tape."""
        try:
            entries: list[Entry] = [pickle.load(file) for file in self._files]
        except EOFError:
            entries = []
        if not entries:
            self.close()
            return None
        first = entries[0]
        alike = [e for e in entries if _shapes(e) == _shapes(first)]
        first.pieces = [_whole(shards) for shards in zip(*(e.pieces for e in alike), strict=True)]
        return first

    def close(self) -> None:
        while self._files:
            self._files.pop().close()


def fits(entry: Entry, parameters: Sequence[Any]) -> bool:
    return all(map(can_be_taped, parameters)) and [
        piece.weights.shape for piece in entry.pieces
    ] == [tuple(parameter.shape) for parameter in parameters]


def _shapes(entry: Entry) -> list[tuple[int, ...]]:
    return [piece.shape for piece in entry.pieces]


def _whole(shards: Sequence[Piece]) -> Piece:
    first = shards[0]
    distinct = {shard.offsets: shard for shard in reversed(shards) if shard.weights.size}
    is_covered = sum(shard.weights.size for shard in distinct.values()) == np.prod(first.shape)
    if first.offsets is None or not is_covered or not distinct:
        return first
    whole = Piece(first.shape, None, np.zeros(first.shape, first.weights.dtype))
    one, other, *_ = [shard.weights for shard in distinct.values()] + [None]
    whole.has_twin_shards = np.array_equal(one, other) and len(np.unique(one)) > 2
    for offsets, shard in distinct.items():
        ends = zip(offsets or (), shard.weights.shape, strict=True)
        block = tuple(slice(start, start + size) for start, size in ends)
        whole.weights[block] = shard.weights
        if shard.gradient is not None:
            if whole.gradient is None:
                whole.gradient = np.zeros(first.shape, shard.gradient.dtype)
            whole.gradient[block] = shard.gradient
        whole.before += shard.before
        whole.backward += shard.backward
    return whole
