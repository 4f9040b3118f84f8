"""Tensors that sit in dicts, lists and tuples."""

import copy
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

Kinds = type | tuple[type, ...]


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
