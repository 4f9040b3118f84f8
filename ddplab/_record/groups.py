"""Group creation, which does not pass torch's dispatcher and needs a hook of its own."""

import ctypes
import functools
import inspect
import sys
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ddplab._record import private
from ddplab._record.operators import Arguments
from ddplab._record.patching import patch
from ddplab._record.recorder import Recorder
from ddplab._trace.events import Group


class Groups:
    """Gives each group a name that is the same on every rank."""

    def __init__(self, recorder: Recorder, timeout: timedelta | None) -> None:
        self.is_start_up = False  # set while the launcher makes the default group itself
        # Called with the rank, world size and store, if an unrecorded process becomes a rank.
        self.on_new_rank: Callable[[int, int, Any], None] | None = None
        self._recorder = recorder
        self._timeout = timeout  # for groups to which the program gives none
        self._known: dict[dist.ProcessGroup, Group | None] = {}
        self._generation = 0  # of the default group, which a program may destroy and make again
        self._world = ""

    def find(self, handle: dist.ProcessGroup) -> Group | None:
        try:
            return self._known[handle]
        except KeyError:
            pass
        try:  # made some other way, as by split_group
            group = self._declare(handle.group_name, dist.get_process_group_ranks(handle), "")
        except (KeyError, RuntimeError, ValueError):
            group = None
        self._known[handle] = group
        return group

    def install(self) -> None:
        signature = inspect.signature(private.get(private.CREATE_GROUP))

        @patch(private.CREATE_GROUP)
        def create(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            if not self._recorder.is_on and self.on_new_rank and not given["global_ranks_in_group"]:
                self.on_new_rank(given["group_rank"], given["group_size"], given["store"])
            return self._create(original, given) if self._recorder.is_on else original(**given)

    def _create(self, original: Any, given: dict[str, Any]) -> Any:
        name, ranks = given["group_name"], given["global_ranks_in_group"]
        is_default = not ranks
        if is_default:
            self._generation += 1
            group = self._declare(name, range(given["group_size"]), "")
            self._world = group.name
        else:  # With use_local_synchronization the name is a hash, and only members take part.
            is_counted = name == str(private.get(private.WORLD).group_count - 1)
            group = self._declare(name, ranks, self._world if is_counted else "")

        has_no_timeout = given.get("timeout") == private.get(private.DEFAULT_TIMEOUT)(
            given["backend"]
        )
        timeout = self._timeout if has_no_timeout else None
        if timeout and not is_default:  # Waiting for the default group is start-up.
            given["timeout"] = timeout
        create = functools.partial(original, **given)
        if self.is_start_up:
            handle, store = create()
        else:
            op = "init_process_group" if is_default else "new_group"
            place, continues = self._recorder.place(sys._getframe(), in_backward=False)
            thread = self._recorder.threads.current()
            arguments = Arguments(op, group.name)
            self._recorder.begin(
                arguments, place, (place.origin, place.via), continues, thread, blocks=True
            )
            handle, store = self._recorder.until_done(thread, create)

        if isinstance(handle, dist.ProcessGroup):
            self._known[handle] = group
            # Never freed, not even at exit. Freeing a DDP model after its group can deadlock,
            # and a finished rank must keep its connections so that its peers really block.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
            if timeout and is_default:
                handle.set_timeout(timeout)
        return handle, store

    def _declare(self, name: str, ranks: Sequence[int], parent: str) -> Group:
        digest = zlib.crc32(repr(list(ranks)).encode())
        group = Group(f"{self._generation}/{name}/{digest:x}", tuple(ranks), parent)
        self._recorder.write(group)
        return group
