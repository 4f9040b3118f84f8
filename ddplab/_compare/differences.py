"""How one result differs from another, part by part."""

import dataclasses
import math
import reprlib
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

_NAMED = (type, FunctionType, ModuleType)  # compared by identity, not by their attributes
_NUMBERS = (np.ndarray, np.number, np.bool_, int, float, complex)
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_FEW = 16  # So few elements may be unrelated statistics that were packed into one tensor.
_ALWAYS_SMALL = 3e-4  # So much noise is plausible beside a large element, whatever the rest are.


class Tolerance(NamedTuple):
    """Each element may differ by `atol + rtol * abs(expected)`, as in `torch.isclose`."""

    rtol: float
    atol: float
    # Also allow for the rounding of the dtype, and for sums whose terms cancel: see `_noise`.
    allows_for_rounding: bool = False
    # Use `AFTER_TRAINING` instead for float32 and coarser dtypes.
    follows_dtype: bool = False
    # Take a whole number in a float for a count, so that 50001.0 differs from 50000.0.
    counts_are_exact: bool = True


EXACT = Tolerance(0, 0)
ROUNDING = Tolerance(1e-5, 1e-6, allows_for_rounding=True)
AFTER_TRAINING = Tolerance(1e-4, 1e-6, allows_for_rounding=True)


def differences(
    got: Any,
    expected: Any,
    tolerance: Tolerance,
    path: str = "result",
    within: tuple[int, ...] = (),
) -> Iterator[str]:
    """Whole numbers must be equal, and NaN equals NaN. Raises where `==` has no plain answer."""
    if got is expected or id(got) in within:  # Objects may refer to each other.
        return
    if _is_numeric(got) and _is_numeric(expected):
        yield from _numeric(got, expected, tolerance, path)
        return
    mine, theirs = _parts(got), _parts(expected)
    if _is_sequence(got) and _is_sequence(expected) and len(got) != len(expected):
        yield f"{path} has length {len(got)}, not {len(expected)}"
    elif mine is not None and theirs is not None and _sort(got) is _sort(expected):
        for key in {**theirs, **mine}:
            way = _path(path, got, key)
            if key in mine and key in theirs:
                yield from differences(mine[key], theirs[key], tolerance, way, (*within, id(got)))
            else:
                yield f"{way} is {'extra' if key in mine else 'missing'}"
    elif _is_numeric(got) or _is_numeric(expected) or mine or theirs or got != expected:
        yield f"{path} is {reprlib.repr(got)}, not {reprlib.repr(expected)}"


def leaves(
    value: Any, path: str = "result", within: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """The numbers, tensors and other values that it consists of, each with its path."""
    parts = None if _is_numeric(value) else _parts(value)
    if parts is None:
        if value is not None:
            yield path, value
    elif id(value) not in within:
        if _is_sequence(value):
            yield f"length of {path}", len(value)
        for key, part in parts.items():
            yield from leaves(part, _path(path, value, key), (*within, id(value)))


def _path(path: str, value: object, key: object) -> str:
    return f"{path}[{key!r}]" if _sort(value) in (dict, list) else f"{path}.{key}"


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # If a value is a tensor, somebody has imported torch.
    return torch is not None and isinstance(value, torch.Tensor)


def _is_numeric(value: object) -> bool:
    return isinstance(value, _NUMBERS) or _is_tensor(value)


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple)


def _sort(value: object) -> type:
    """Values of one sort are compared part by part. A list may equal a tuple."""
    if isinstance(value, Mapping):
        return dict
    return list if _is_sequence(value) else type(value)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """What a value consists of, by key, index or name. None if its own `==` decides."""
    if isinstance(value, Mapping):
        return value
    if _is_sequence(value):
        return dict(enumerate(value))
    if hasattr(type(value), "state_dict"):  # a model or an optimizer
        return dict(value.state_dict())
    is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)
    kind: Any = type(value)
    has_no_equality = kind.__eq__ is object.__eq__ and not isinstance(value, _NAMED)
    return getattr(value, "__dict__", None) if is_record or has_no_equality else None


def _array(value: Any) -> Any:
    if _is_tensor(value):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


def _epsilon(value: Any) -> float:
    """The relative distance between neighbouring numbers of its dtype, or 0 for integers.

    A Python float counts as a float32 if a float32 holds it exactly, as it does after `.item()`.
    """
    if _is_tensor(value):
        is_inexact = value.is_floating_point() or value.is_complex()
        return float(sys.modules["torch"].finfo(value.dtype).eps) if is_inexact else 0.0
    if type(value) is float and abs(value) < 1e38 and float(np.float32(value)) == value:
        return _FLOAT32_EPSILON
    dtype = np.asarray(value).dtype
    return float(np.finfo(dtype).eps) if dtype.kind in "fc" else 0.0


def _noise(sizes: Any, rtol: float, epsilon: float) -> float:
    """How far rounding may move an element near zero, in a tensor with elements of these sizes.

    The rounding error of a sum follows the size of its terms. So in a gradient such as
    [31.4, -27.1, 0.00002], the last element is as uncertain as the others: by a few rounding steps
    of the largest. But in [5000000.5, 0.1], a total and an accuracy, the first element says nothing
    about the second. So we never allow so much that a typical element would lose half its digits.
    """
    if not len(sizes):
        return 0.0
    typical = float(np.quantile(sizes, 0.9 if len(sizes) > _FEW else 0.5, method="lower"))
    at_most = max(math.sqrt(epsilon) * typical, _ALWAYS_SMALL)
    from_sums = min(4 * epsilon * float(sizes.max()), at_most)
    from_training = rtol * min(typical, 1)  # Training moves small weights as far as typical ones.
    return from_sums + from_training


def _are_close(got: Any, expected: Any, tolerance: Tolerance, epsilon: float) -> Any:
    """For each element, whether the two floats agree."""
    rtol, noise, sizes = tolerance.rtol, 0.0, np.abs(expected)
    # A float32 counts in ones up to 2 / epsilon, which is 2**24. Half precision is unfit to count.
    highest_count = 2 / epsilon if epsilon <= _FLOAT32_EPSILON else 0
    is_count = (got == got.round()) & (expected == expected.round()) & (sizes <= highest_count)
    measured = sizes[np.isfinite(sizes) & ~is_count]
    if tolerance.allows_for_rounding:
        rtol, noise = max(rtol, 2 * epsilon), _noise(measured, rtol, epsilon)
    close = np.isclose(got, expected, rtol, tolerance.atol + noise, equal_nan=True)
    # In a gradient with very large elements, some are whole numbers merely by rounding.
    is_whole_by_rounding = noise >= 0.5 and len(measured) > _FEW
    if tolerance.counts_are_exact and not is_whole_by_rounding:
        return np.where(is_count, got == expected, close)
    return close


def _numeric(first: Any, second: Any, tolerance: Tolerance, path: str) -> Iterator[str]:
    got, expected = _array(first), _array(second)
    if got.shape != expected.shape:
        yield f"{path} has shape {list(got.shape)}, not {list(expected.shape)}"
        return
    is_inexact = {got.dtype.kind, expected.dtype.kind} & set("fc")
    if is_inexact:
        epsilon = min(filter(None, map(_epsilon, (first, second))))
        if tolerance.follows_dtype and epsilon >= _FLOAT32_EPSILON:
            tolerance = AFTER_TRAINING
        wide = np.result_type(got, expected, np.float64)
        same = _are_close(got.astype(wide), expected.astype(wide), tolerance, epsilon)
    else:
        same = got == expected
    if len(wrong := np.argwhere(~np.asarray(same))):
        at = tuple(wrong[0].tolist())
        values = [f"{v[at]:.7g}" for v in (got, expected)] if is_inexact else []
        if len(set(values)) < 2:
            values = [str(v[at]) for v in (got, expected)]
        more = f" (and {len(wrong) - 1} more differ)" if len(wrong) > 1 else ""
        yield f"{path}{list(at) or ''} is {', not '.join(values)}{more}"
