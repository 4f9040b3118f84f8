"""The body of a `%%ranks` cell as a function of the rank, with the variables that it uses.

Tells whether a cell has changed a model, a tensor or a container, by a checksum of its data.
"""

import ast
import contextlib
import dis
import os
import pickle
import sys
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from ddplab._launcher.pickling import global_names, why_not_returnable
from ddplab._notebook import ipython_syntax, plugin
from ddplab._notebook.ipython_syntax import Python

_CONTAINERS = (list, tuple, dict, set, deque)


def is_model(value: object) -> bool:
    import torch  # Imported late, since the notebook's own process may never need it.

    return isinstance(value, torch.nn.Module)


def is_tensor(value: object) -> bool:
    import numpy as np
    import torch

    return isinstance(value, torch.Tensor | np.ndarray)


def has_state(value: object) -> bool:
    import torch

    is_known = is_model(value) or is_tensor(value) or isinstance(value, torch.optim.Optimizer)
    return is_known or isinstance(value, _CONTAINERS) or _is_of_a_notebooks_class(value)


def fingerprint(value: object) -> int | None:
    """None if its data cannot be read. A model's gradients, hooks and mode do not count."""
    checksum = _Checksum()
    try:
        _DataOnly(checksum).dump(value)
    except Exception:
        return None
    return checksum.value


class _Checksum:
    value = 0

    def write(self, data: bytes) -> None:
        self.value = zlib.crc32(data, self.value)


class _DataOnly(pickle.Pickler):
    """Pickle walks through plain containers quickly. What it writes here is never loaded."""

    def __init__(self, file: _Checksum) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # Equal values must give equal bytes, whether or not they are one object.
        self._seen: dict[int, object] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if id(value) in self._seen:  # Objects may refer to each other.
            return tuple, ()
        self._seen[id(value)] = value
        return tuple, (_data_of(value),)


def _data_of(value: Any) -> object:
    import numpy as np
    import torch

    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        return _data_of(value.module)
    if isinstance(value, torch.nn.Module):
        own = [*value.parameters(recurse=False), *value.buffers(recurse=False), *value.children()]
        public = (part for name, part in vars(value).items() if not name.startswith("_"))
        return own + [part for part in public if isinstance(part, (torch.Tensor, *_CONTAINERS))]
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return str(value.dtype), [*value.shape], zlib.crc32(flat.view(torch.uint8).numpy())
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.hasobject else (value.shape, value.tobytes())
    if isinstance(value, torch.optim.Optimizer):
        return value.param_groups, list(value.state.values())
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, _CONTAINERS):
        return list(value)
    return vars(value) if _is_of_a_notebooks_class(value) else type(value).__name__


def _is_of_a_notebooks_class(value: object) -> bool:
    return type(value).__module__ == "__main__" and hasattr(value, "__dict__")


_RESULT = "<result>"  # a variable that no cell can name


@dataclass
class LeftBehind:
    """Stands for a value that could not leave its rank, such as a process group."""

    text: str
    reason: str

    def __repr__(self) -> str:
        return self.text


@dataclass
class Ending:
    """What a rank sends back from a cell."""

    value: Any  # of the last expression
    changed: list[str]  # the notebook's variables whose copies are no longer as they came
    kept: dict[str, Any] = field(default_factory=dict)  # from rank 0 alone
    fingerprints: dict[str, int | None] = field(default_factory=dict)  # of kept models and tensors


@dataclass
class Cell:
    body: CodeType
    variables: dict[str, Any]
    anchor: FunctionType
    keep: Sequence[str] = ()
    is_timed: bool = False

    @classmethod
    def compile(
        cls, python: Python, file: str, namespace: dict[str, Any], keep: Sequence[str] = ()
    ) -> "Cell":
        tree = ast.parse(python.source, file)
        if tree.body and isinstance(closing := tree.body[-1], ast.Expr):
            result = ast.Assign([ast.Name(_RESULT, ast.Store())], closing.value)
            tree.body[-1] = ast.copy_location(result, closing)
        tree = ast.fix_missing_locations(ipython_syntax.Timing(python.timed_lines).visit(tree))
        body = compile(tree, file, "exec", dont_inherit=True)
        wanted = dict.fromkeys([*python.in_commands, *keep], False) | global_names(body)
        variables = {
            name: namespace[name]
            for name, is_read_first in wanted.items()
            if name in namespace and name not in ("rank", "world_size", *ipython_syntax.PROVIDED)
            # The cell's own `with open(...) as file` must not fail over an old `file`.
            if is_read_first or _can_pickle(namespace[name])
        }
        # cloudpickle gives functions that share their globals here one shared dict in a rank too.
        # The rank finds that dict through this empty function and runs the body in it, so that
        # the body and the notebook's functions see the same variables.
        anchor = FunctionType(compile("", file, "exec"), namespace, "anchor")
        return cls(body, variables, anchor, keep, python.is_timed)

    @property
    def assigned(self) -> set[str]:
        """The variables, functions and modules to which the cell gives names."""
        return {op.argval for op in dis.get_instructions(self.body) if op.opname == "STORE_NAME"}

    def __call__(self, rank: int) -> Ending:
        namespace = self.anchor.__globals__
        namespace.update(self.variables | ipython_syntax.PROVIDED)
        namespace.update(rank=rank, world_size=int(os.environ["WORLD_SIZE"]))

        def look_up(name: str) -> Any:
            if name not in namespace:
                raise AttributeError(f"module '__main__' has no attribute {name!r}")
            return namespace[name]

        vars(sys.modules["__main__"])["__getattr__"] = look_up  # for plain pickle
        before = {name: fingerprint(namespace[name]) for name in self._watched(namespace)}
        try:
            with ipython_syntax.timed() if self.is_timed else contextlib.nullcontext():
                exec(self.body, namespace)
        finally:
            plugin.show_open_figures()
        return self._ending(rank, namespace, before)

    def _watched(self, namespace: dict[str, Any]) -> list[str]:
        """The notebook's variables for which the user is told if the cell changes them.

        One that the cell assigns before reading it, such as `batch`, is left out as the cell's own.
        A model is watched even then, since the next cell would silently get the notebook's old one.
        """
        its_own = {name for name, is_read in global_names(self.body).items() if not is_read}
        return [
            name
            for name, value in namespace.items()
            if name not in self.keep and not name.startswith("__") and has_state(value)
            if name not in its_own or is_model(value)
        ]

    def _ending(
        self, rank: int, namespace: dict[str, Any], before: dict[str, int | None]
    ) -> Ending:
        now = {name: fingerprint(namespace[name]) for name in before if name in namespace}
        changed = [n for n in now if None not in (now[n], before[n]) and now[n] != before[n]]
        ending = Ending(_sendable(namespace.pop(_RESULT, None), "result"), changed)
        for name in filter(namespace.__contains__, self.keep):
            if rank == 0:
                ending.kept[name] = _sendable(namespace[name], name)
            if is_model(namespace[name]) or is_tensor(namespace[name]):
                ending.fingerprints[name] = fingerprint(namespace[name])
        return ending


def _sendable(value: object, name: str) -> object:
    if (widgets := sys.modules.get("ipywidgets")) and isinstance(value, widgets.Widget):
        return LeftBehind(repr(value), "A widget works only in the notebook's own process.")
    reason = why_not_returnable(value, name)
    return LeftBehind(repr(value), reason) if reason else value


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
