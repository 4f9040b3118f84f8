"""Checksums that tell whether two ranks hold the same data, without recording the data.

If the weights of ranks 0 and 1 have different checksums after a step, the ranks' copies of the
model have diverged. To stay cheap, a checksum reads only a few thousand elements of a large tensor.
Where a function takes `start`, pass an earlier checksum to get one checksum of both values.
"""

import random
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from ddplab._record import private

_MOST_ELEMENTS = 1 << 12  # A checksum reads about this many evenly spaced elements of a tensor.


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. CUDA then forbids a checksum's copy to the CPU."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary dense tensor with data, and not a sharded, sparse or meta one."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    if private.get(private.IS_WRAPPED)(tensor):  # torch.func wraps tensors, as in vmap().
        return False
    return type(tensor.data) is torch.Tensor and is_dense and not tensor.is_quantized


def tensors_in(value: object) -> list[torch.Tensor]:
    """The plain tensors in a value. Those are the tensors whose checksum we can take."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor) and is_plain(leaf)]


def leaves(value: object) -> Iterator[object]:
    """The values in nested dicts, lists and tuples, and in dataclasses and distributions."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    elif isinstance(value, Distribution) or hasattr(type(value), "__dataclass_fields__"):
        yield from leaves(vars(value)) if hasattr(value, "__dict__") else [value]
    else:
        yield value


def of_tensor(tensor: torch.Tensor, start: int = 0) -> int:
    if not tensor.numel():
        return start
    flat = tensor.detach().reshape(-1)
    # Widths are often powers of two, so an even stride could read the same column of every row.
    sample = flat[:: (len(flat) // _MOST_ELEMENTS) | 1]
    copy = torch.empty(len(sample), dtype=sample.dtype, device="cpu").copy_(sample)
    return zlib.crc32(copy.view(torch.uint8).numpy().tobytes(), start)


def of_many(values: Iterable[object]) -> int | None:
    """One checksum of the norms of many tensors, which is much quicker than one for each tensor."""
    with private.get(private.WITHOUT_MODES)():
        floats = (v for v in values if isinstance(v, torch.Tensor) and v.is_floating_point())
        tensors = [tensor.detach() for tensor in floats if is_plain(tensor) and tensor.numel()]
        norms = private.get(private.NORMS)(tensors) if tensors else ()
        on_gpus = [norm.float() for norm in norms if not norm.is_cpu]
        numbers = [norm.item() for norm in norms if norm.is_cpu]
        numbers += (
            torch.stack([n.to(on_gpus[0].device) for n in on_gpus]).tolist() if on_gpus else []
        )
    return zlib.crc32(array("d", numbers).tobytes()) if numbers else None


def of_text(value: object, start: int = 0) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"), start)


def of_settings(optimizer: torch.optim.Optimizer) -> int:
    """A checksum of the optimizer's hyperparameters, such as the learning rate."""
    return of_text([{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups])


def of_generator(generator: Any) -> int:
    """A checksum of the state of a random generator of Python, NumPy or torch."""
    if isinstance(generator, random.Random):
        return hash(random.Random.getstate(generator)[1])
    if isinstance(generator, torch.Generator):
        with private.get(private.WITHOUT_MODES)():
            return zlib.crc32(generator.get_state().numpy().tobytes())
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    parts = [*state["state"].values(), state.get("has_uint32", 0), state.get("buffer_pos", 0)]
    return hash(
        tuple(zlib.crc32(p.tobytes()) if isinstance(p, np.ndarray) else int(p) for p in parts)
    )


def of_rows(batch: object, most: int | None = None) -> list[int]:
    """A checksum for each sample. The batch size is the length of the batch's first tensor."""
    tensors = [tensor for tensor in tensors_in(batch) if tensor.dim() and tensor.numel()]
    rows = [0] * len(tensors[0][:most]) if tensors else []
    for tensor in (tensor for tensor in tensors if len(tensor) == len(tensors[0])):
        flat = tensor.detach()[:most].reshape(len(rows), -1)
        sample = flat[:, :: (flat.shape[1] // _MOST_ELEMENTS) | 1]
        copy = torch.empty(sample.shape, dtype=sample.dtype, device="cpu").copy_(sample)
        rows = list(map(zlib.crc32, copy.view(torch.uint8).numpy(), rows))
    return rows


def of_batch(batch: object, start: int) -> int | None:
    """A batch's checksum. None if the batch holds an unknown type, or only dummy tensors.

    A dummy, such as torch.ones(4), is the same on all ranks without being a bug. A tensor counts as
    a dummy if all its elements are equal or, with a single element, if that element is 0 or 1.
    """
    is_varied = False
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and is_plain(leaf):
            start, flat = of_tensor(leaf, start), leaf.detach().reshape(-1)
            plain = flat[:1] if len(flat) > 1 else flat.bool()
            is_varied = is_varied or bool((flat != plain).any())
        elif isinstance(leaf, str | int | float | None):
            start = of_text(leaf, start)
        else:
            return None
    return start if is_varied else None
