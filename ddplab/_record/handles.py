"""Keeps torch's process groups alive for as long as it is unsafe to free them.

If a DDP model holds the last reference to a group, freeing the model can deadlock in torch's
destructor. So we hold one too, even through the interpreter's exit. A group's connections close
only when it is freed, though, so we let go of one that is destroyed, once no model uses it.
"""

import ctypes
import weakref
from typing import Any

import torch.distributed as dist

from ddplab._trace.events import Group


class Handles:
    def __init__(self) -> None:
        self.groups: dict[dist.ProcessGroup, Group | None] = {}
        self._destroyed: set[dist.ProcessGroup] = set()
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()

    def keep(self, handle: dist.ProcessGroup, group: Group | None) -> None:
        self.groups[handle] = group
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))

    def used_by(self, model: Any) -> None:
        self._models.add(model)

    def destroyed(self, handle: dist.ProcessGroup | None) -> list[Group]:
        """Note that the program has destroyed this group or, with None, all of them."""
        new = [h for h in self.groups if handle in (None, h) and h not in self._destroyed]
        self._destroyed.update(new)
        return [group for group in map(self.groups.get, new) if group]

    def release_destroyed(self) -> None:
        in_use = {getattr(model, "process_group", None) for model in self._models}
        for handle in self._destroyed - in_use:
            self._destroyed.remove(handle)
            del self.groups[handle]
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(handle))
