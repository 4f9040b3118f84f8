"""Finds the differences between two results, which may be tensors nested in other objects.

    >>> list(differences({"acc": [0.5, 0.7]}, {"acc": [0.5, 0.9]}, ROUNDING))
    ["result['acc'][1] is 0.7, not 0.9"]

`torch.allclose` is not enough here, for two reasons. A report should name the element that is
wrong. And no single tolerance suits both a count, which must be exact, and a gradient, whose
elements near zero are mostly rounding error.

`compare`, `sweep`, `ddplab.testing` and the course all use this module. Each passes the `Tolerance`
that suits its purpose.
"""

import dataclasses
import math
import reprlib
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

_COMPARED_BY_IDENTITY = (type, FunctionType, ModuleType)
_NUMBERS = (np.ndarray, np.number, np.bool_, int, float, complex)
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
# A tensor with at most this many elements may hold unrelated statistics, such as a sum and a count.
_FEW_ELEMENTS = 16
# A very large element may always explain this much rounding error in the tensor's other elements.
_PLAUSIBLE_NOISE = 3e-4


class Tolerance(NamedTuple):
    """Each element may differ by `atol + rtol * abs(expected)`, as in `torch.isclose`."""

    rtol: float
    atol: float
    # Also allow for the rounding of the dtype, and for sums whose terms cancel. See `_noise`.
    allows_for_rounding: bool = False
    # Use `AFTER_TRAINING` instead of this tolerance for float32 and coarser dtypes.
    follows_dtype: bool = False
    # If two floats are both whole numbers, treat them as counts, so 50001.0 differs from 50000.0.
    counts_are_exact: bool = True


EXACT = Tolerance(0, 0)
# This suits the same calculation done in another order, such as a sum over 3 ranks and not 1.
ROUNDING = Tolerance(1e-5, 1e-6, allows_for_rounding=True)
# This is looser, because rounding errors grow over a few steps of training.
AFTER_TRAINING = Tolerance(1e-4, 1e-6, allows_for_rounding=True)


def differences(
    got: Any,
    expected: Any,
    tolerance: Tolerance,
    path: str = "result",
    ancestors: tuple[int, ...] = (),
) -> Iterator[str]:
    """Yield a phrase for each part of `got` that differs from the same part of `expected`.

    Integers must be equal, and NaN equals NaN. Objects of unknown types are compared with `==`, and
    any error from that comparison reaches the caller.
    """
    if got is expected or id(got) in ancestors:  # The second test ends a cycle of references.
        return
    if _is_numeric(got) and _is_numeric(expected):
        yield from _numeric_differences(got, expected, tolerance, path)
        return
    got_parts, expected_parts = _parts(got), _parts(expected)
    if _is_sequence(got) and _is_sequence(expected) and len(got) != len(expected):
        yield f"{path} has length {len(got)}, not {len(expected)}"
    elif (
        got_parts is not None
        and expected_parts is not None
        and _container_kind(got) is _container_kind(expected)
    ):
        for key in {**expected_parts, **got_parts}:
            inner_path = _path(path, got, key)
            if key in got_parts and key in expected_parts:
                yield from differences(
                    got_parts[key],
                    expected_parts[key],
                    tolerance,
                    inner_path,
                    (*ancestors, id(got)),
                )
            else:
                yield f"{inner_path} is {'extra' if key in got_parts else 'missing'}"
    elif (
        _is_numeric(got) or _is_numeric(expected) or got_parts or expected_parts or got != expected
    ):
        yield f"{path} is {reprlib.repr(got)}, not {reprlib.repr(expected)}"


def leaves(
    value: Any, path: str = "result", ancestors: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Take a result apart into its numbers, tensors and other values, each with its path."""
    parts = None if _is_numeric(value) else _parts(value)
    if parts is None:
        if value is not None:
            yield path, value
    elif id(value) not in ancestors:
        if _is_sequence(value):
            yield f"length of {path}", len(value)
        for key, part in parts.items():
            yield from leaves(part, _path(path, value, key), (*ancestors, id(value)))


def _path(path: str, value: object, key: object) -> str:
    return f"{path}[{key!r}]" if _container_kind(value) in (dict, list) else f"{path}.{key}"


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # If a value is a tensor, somebody has imported torch.
    return torch is not None and isinstance(value, torch.Tensor)


def _is_numeric(value: object) -> bool:
    return isinstance(value, _NUMBERS) or _is_tensor(value)


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple)


def _container_kind(value: object) -> type:
    """Only containers of the same kind are compared item by item. A tuple counts as a list."""
    if isinstance(value, Mapping):
        return dict
    return list if _is_sequence(value) else type(value)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """A value's items or attributes, by key. Returns None for a value to compare with `==`."""
    if isinstance(value, Mapping):
        return value
    if _is_sequence(value):
        return dict(enumerate(value))
    if hasattr(type(value), "state_dict"):  # Models and optimizers have this method.
        return dict(value.state_dict())
    is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)
    kind: Any = type(value)
    has_no_equality = kind.__eq__ is object.__eq__ and not isinstance(value, _COMPARED_BY_IDENTITY)
    return getattr(value, "__dict__", None) if is_record or has_no_equality else None


def _array(value: Any) -> Any:
    if _is_tensor(value):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


def _epsilon(value: Any) -> float:
    """The relative distance between neighbouring numbers in the value's dtype, or 0 for integers.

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
    typical = float(np.quantile(sizes, 0.9 if len(sizes) > _FEW_ELEMENTS else 0.5, method="lower"))
    at_most = max(math.sqrt(epsilon) * typical, _PLAUSIBLE_NOISE)
    from_sums = min(4 * epsilon * float(sizes.max()), at_most)
    # After training, a weight near zero carries as large an error as a weight of typical size.
    from_training = rtol * min(typical, 1)
    return from_sums + from_training


def _are_close(got: Any, expected: Any, tolerance: Tolerance, epsilon: float) -> Any:
    """For each element, whether the two floats agree."""
    rtol, noise, sizes = tolerance.rtol, 0.0, np.abs(expected)
    # A float holds every whole number up to 2 / epsilon, which is 2**24 for a float32. In half
    # precision that limit is so low that we never take a value for a count.
    highest_count = 2 / epsilon if epsilon <= _FLOAT32_EPSILON else 0
    is_count = (got == got.round()) & (expected == expected.round()) & (sizes <= highest_count)
    measured = sizes[np.isfinite(sizes) & ~is_count]
    if tolerance.allows_for_rounding:
        rtol, noise = max(rtol, 2 * epsilon), _noise(measured, rtol, epsilon)
    close = np.isclose(got, expected, rtol, tolerance.atol + noise, equal_nan=True)
    # In a gradient with very large elements, some are whole numbers merely by rounding.
    is_whole_by_rounding = noise >= 0.5 and len(measured) > _FEW_ELEMENTS
    if tolerance.counts_are_exact and not is_whole_by_rounding:
        return np.where(is_count, got == expected, close)
    return close


def _numeric_differences(first: Any, second: Any, tolerance: Tolerance, path: str) -> Iterator[str]:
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
