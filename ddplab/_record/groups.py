"""Group creation, which does not pass torch's dispatcher and needs a hook of its own.

Keeps torch's process groups alive for as long as it is unsafe to free them.

If a DDP model holds the last reference to a group, freeing the model can deadlock in torch's
destructor. So we hold one too, even through the interpreter's exit. A group's connections close
only when it is freed, though, so we let go of one that is destroyed, once no model uses it.
"""

import ctypes
import functools
import inspect
import sys
import weakref
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ddplab._record import private
from ddplab._record.call_sites import Place
from ddplab._record.operators import Arguments
from ddplab._record.patching import patch
from ddplab._record.recorder import Recorder
from ddplab._trace.events import Closed, Group, Refused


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


# A group's own timeout up to this long is left to expire, even if we see no `except` for it.
_SHORT_TIMEOUT = timedelta(seconds=10)
_TO_SIGN_IN = timedelta(seconds=10)


class Groups:
    """Gives each group a name that is the same on every rank."""

    def __init__(self, recorder: Recorder, timeout: timedelta | None) -> None:
        self.is_start_up = False  # set while the launcher makes the default group itself
        # Called with the rank, world size and store, if an unrecorded process becomes a rank.
        self.on_new_rank: Callable[[int, int, Any], None] | None = None
        # Called with each call's name, its group, its arguments by name, and the operator that
        # takes those arguments. It may raise, and returns what to call in the operator's place.
        self.adapt: Callable[[str, Any, dict[str, Any], Any], Callable[[], Any]] | None = None
        self.checks_peers = False  # Off under `ddplab record`, which must not change the job.
        self.handles = Handles()
        self._recorder = recorder
        self._timeout = timeout  # for groups to which the program gives none
        self._own_timeouts: dict[str, timedelta] = {}  # the program's, if shorter than ours
        self._generation = 0  # of the default group, which a program may destroy and make again
        self._world = ""
        # A later default group may number the processes anew. A trace keeps their first numbers.
        self._first_numbers: Sequence[int] | None = None

    def find(self, handle: dist.ProcessGroup) -> Group | None:
        if handle not in self.handles.groups:
            try:  # made some other way, as by split_group
                ranks = dist.get_process_group_ranks(handle)
                group = self._declare(handle.group_name, ranks, "", dist.get_backend(handle))
            except (LookupError, RuntimeError, ValueError):
                return None
            self.handles.keep(handle, group)
        return self.handles.groups[handle]

    def may_time_out(self, group: Group, place: Place) -> bool:
        """Whether a call could end in the group's own timeout, and the program go on."""
        timeout = self._own_timeouts.get(group.name)
        return timeout is not None and (timeout <= _SHORT_TIMEOUT or place.is_caught)

    def install(self) -> None:
        signature = inspect.signature(private.get(private.CREATE_GROUP))

        @patch(private.CREATE_GROUP)
        def create(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            is_default = not given["global_ranks_in_group"]
            if is_default and not self._recorder.is_on and self.on_new_rank:
                self.on_new_rank(given["group_rank"], given["group_size"], given["store"])
            if not self._recorder.is_on:
                return original(**given)
            self.handles.release_destroyed()
            return (self._create_world if is_default else self._create_part)(original, given)

        @patch(
            "torch.distributed:destroy_process_group",
            "torch.distributed.distributed_c10d:destroy_process_group",
        )
        def destroy(original: Any, group: Any = None) -> None:
            is_world = group is None or group is dist.group.WORLD
            original(group)
            if self._recorder.is_on:
                for closed in self.handles.destroyed(None if is_world else group):
                    self._recorder.write(Closed(closed.name))
                # A rank of our own launcher stays connected, so that its peers really block.
                if self._recorder.is_standalone or not is_world:
                    self.handles.release_destroyed()

    def _create_part(self, original: Any, given: dict[str, Any]) -> Any:
        name = given["group_name"]
        # With use_local_synchronization the name is a hash, and only members take part.
        is_counted = name == str(private.get(private.WORLD).group_count - 1)
        parent = self._world if is_counted else ""
        group = self._declare(name, given["global_ranks_in_group"], parent, given["backend"])
        given["timeout"] = self._timeout_for(group, given) or given.get("timeout")
        handle, store = self._record("new_group", group, functools.partial(original, **given))
        if isinstance(handle, dist.ProcessGroup):
            self.handles.keep(handle, group)
        return handle, store

    def _create_world(self, original: Any, given: dict[str, Any]) -> Any:
        self._generation += 1
        name, backend, size = given["group_name"], given["backend"], given["group_size"]
        is_numbered_alike = (given["group_rank"], size) == self._recorder.identity
        keys = [f"ddplab/{self._generation}/{rank}" for rank in range(size)]
        has_to_ask = size > 1 and (self._generation > 1 or not is_numbered_alike)
        if has_to_ask:
            self._sign_in(given["store"], keys[given["group_rank"]])

        self._first_numbers = range(size) if is_numbered_alike else None
        group, call = self._declare(name, range(size), "", backend), self._recorder.calls
        create = functools.partial(original, **given)
        handle, store = (
            create() if self.is_start_up else self._record("init_process_group", group, create)
        )

        numbers = self._ask(given["store"], keys, is_numbered_alike) if has_to_ask else None
        if size == 1:
            numbers = [self._recorder.identity[0]]
        if numbers is not None and not (is_numbered_alike and numbers == list(range(size))):
            # This rank kept its number, so it recorded the call as if all ranks had kept theirs.
            # They have not, so that call is withdrawn.
            if group:
                self._recorder.write(Refused(call, self._recorder.threads.current()))
            self._first_numbers = numbers
            group = self._declare(name, range(size), "", backend)
        self._world = group.name if group else ""
        self.handles.keep(handle, group)
        if timeout := self._timeout_for(group, given):  # Set late, so it does not limit start-up.
            handle.set_timeout(timeout)
        return handle, store

    def _sign_in(self, store: Any, key: str) -> None:
        try:
            store.set(key, str(self._recorder.identity[0]))
        except RuntimeError as error:
            self._recorder.lose("a new default group", error, missed_calls=True)

    def _ask(self, store: Any, keys: list[str], is_numbered_alike: bool) -> list[int] | None:
        """Each member's rank in its first default group, as `_sign_in` put it in the store.

        On gloo, every member has signed in by the time that the group exists.
        """
        try:
            if is_numbered_alike and not store.check(keys):
                return None
            store.wait(keys, _TO_SIGN_IN)
            return [int(store.get(key)) for key in keys]
        except RuntimeError as error:
            self._recorder.lose("a new default group", error, missed_calls=True)
            return None

    def _timeout_for(self, group: Group | None, given: dict[str, Any]) -> timedelta | None:
        """Our timeout for the group, or None if the program has given it one."""
        theirs = given.get("timeout")
        if theirs is None or theirs == private.get(private.DEFAULT_TIMEOUT)(given["backend"]):
            return self._timeout
        if group and theirs < (self._timeout or timedelta.max):
            self._own_timeouts[group.name] = theirs
        return None

    def _record(self, op: str, group: Group | None, create: Callable[[], Any]) -> Any:
        if group is None:
            return create()
        place, continues = self._recorder.place(sys._getframe(), in_backward=False)
        arguments = Arguments(op, group.name, bounded=self.may_time_out(group, place))
        thread, source = self._recorder.threads.current(), (place.origin, place.via)
        self._recorder.begin(arguments, place, source, continues, thread, blocks=True)
        return self._recorder.until_done(thread, create)

    def _declare(self, name: str, ranks: Sequence[int], parent: str, backend: str) -> Group | None:
        """None while we do not know which processes these ranks are."""
        if self._first_numbers is None:
            return None
        members = [self._first_numbers[rank] for rank in ranks]
        digest = zlib.crc32(repr(members).encode())
        group = Group(f"{self._generation}/{name}/{digest:x}", tuple(members), parent, str(backend))
        self._recorder.write(group)
        return group
