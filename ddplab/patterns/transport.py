"""Prepares data for being sent to another rank, or for being saved.

Some dtypes must be sent as bytes, because a backend does not support them. A sharded tensor must
not be sent at all, because it holds only one rank's part of the data.

The data are often nested in dicts, lists and tuples. `leaves` and `replace` find the tensors in
such data, and name each by its path:

    leaves({"boxes": [a, b]}, Tensor)  ==  {"data['boxes'][0]": a, "data['boxes'][1]": b}
"""

import copy
import pickle
import types
import warnings
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

Kinds = type | tuple[type, ...]
# The dtypes that both gloo and NCCL support. For example, neither supports int16.
_COMMON_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory, viewed as uint8. Every backend can send that dtype."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.view(-1).view(torch.uint8)


def sendable(tensor: Tensor) -> Tensor:
    """The tensor itself or, if a backend would refuse its dtype, a view of its bytes.

    The tensor must be contiguous.
    """
    return tensor if tensor.dtype in _COMMON_DTYPES else as_bytes(tensor)


def is_dtensor(value: object) -> bool:
    """Checks for an attribute and not for the class, because importing DTensor takes a second."""
    return isinstance(value, Tensor) and hasattr(value, "placements")


def refuse_sharded(value: object) -> None:
    """Raise for a sharded tensor, which has the full shape but holds only this rank's part.

    A replicated DTensor is refused too, because a copy would keep this rank's position in the mesh.
    """
    if is_dtensor(value) or (isinstance(value, Tensor) and hasattr(value, "local_shards")):
        raise ValueError(
            f"a {type(value).__name__} is tied to its rank, and may hold only one rank's shard. "
            "Call .full_tensor() on every rank first or, to save a model, pass its state_dict()."
        )


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle calls this for nested objects too, so we can check each of them."""
        refuse_sharded(value)
        if type(value) is DistributedSampler and value.num_replicas > 1:
            message = f"Every rank that gets this DistributedSampler will read shard {value.rank}."
            warnings.warn(f"{message} Make one on each rank instead.", stacklevel=1)
        return NotImplemented  # This tells pickle to handle the value as usual.


def save_for_other_ranks(value: object, file: IO[bytes]) -> None:
    """torch.save, for a value that other ranks will load.

    It refuses sharded tensors. It warns of a DistributedSampler, which would make every rank read
    the same shard.
    """
    torch.save(value, file, types.SimpleNamespace(__name__="pickle", Pickler=_Pickler))


def replace(data: Any, kind: Kinds, by: Callable[[Any, str], Any], path: str = "data") -> Any:
    """A copy of `data` with `by(leaf, path)` in place of each leaf of this kind."""
    if isinstance(data, kind):
        return by(data, path)
    if isinstance(data, dict):
        copied = copy.copy(data)  # keeps the type, and a defaultdict's default
        for key, value in data.items():
            copied[key] = replace(value, kind, by, f"{path}[{key!r}]")
        return copied
    if isinstance(data, list | tuple):
        items = [replace(item, kind, by, f"{path}[{i}]") for i, item in enumerate(data)]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    return data


def leaves(data: Any, kind: Kinds, path: str = "data") -> dict[str, Any]:
    """Each leaf of this kind, by the path that `replace` gives it."""
    if isinstance(data, kind):
        return {path: data}
    found: dict[str, Any] = {}
    if isinstance(data, dict | list | tuple):
        for key, part in data.items() if isinstance(data, dict) else enumerate(data):
            found |= leaves(part, kind, f"{path}[{key!r}]")
    return found


def all_equal(values: list[Any]) -> bool:
    """Like ==, but it also works for arrays, for NaN, and for objects that do not define ==."""

    def equal(a: Any, b: Any) -> bool:
        if isinstance(a, dict) and isinstance(b, dict):
            return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
        if isinstance(a, list | tuple) and isinstance(b, list | tuple):
            return len(a) == len(b) and all(map(equal, a, b))
        return pickle.dumps(a) == pickle.dumps(b) or np.array_equal(a, b)

    return all(equal(values[0], other) for other in values[1:])
