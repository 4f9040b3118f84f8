"""Dividing samples among the ranks, and keeping loops of different lengths from hanging."""

import itertools
import multiprocessing
import os
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

from .agreement import votes
from .resumable import ResumableLoader
from .world import Group, World, is_distributed, name_of

Item = TypeVar("Item")


class EvalSampler(DistributedSampler[int]):
    """A sampler that gives every sample to exactly one rank, exactly once.

    DistributedSampler repeats some samples to make the shards equally long, which biases metrics.
    Here the shards differ in length and may be empty, so keep collectives out of the loop.

    This class derives from DistributedSampler because Lightning would shard any other sampler a
    second time.
    """

    def __init__(self, dataset: Sized, group: Group = None) -> None:
        super().__init__(dataset, num_replicas=1, rank=0, shuffle=False)  # type: ignore[arg-type]
        self.group = group

    def __iter__(self) -> Iterator[int]:
        return iter(self._shard())

    def __len__(self) -> int:
        return len(self._shard())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"group": name_of(self.group)}

    def _shard(self) -> range:
        # Look up the rank only now, because a Trainer makes its process group after your loader.
        world = World(self.group)
        self.rank, self.num_replicas = world.rank, world.size
        return range(world.rank, len(self.dataset), world.size)  # type: ignore[arg-type]


class _Place(NamedTuple):
    """A process, with its rank and world size. Saved jobs may refer to this class by name."""

    pid: int
    rank: int
    ranks: int


class ShardedStream(IterableDataset[Item]):
    """Divides a stream's items among the ranks, and among each rank's DataLoader workers.

    Every worker reads the whole stream, and skips the items that belong to other workers. So the
    stream must have the same order everywhere, and must not shard itself. If reading is costly, use
    this on a list of files instead.
    """

    _pickled_at: _Place | None = None

    def __init__(self, stream: Iterable[Item], group: Group = None) -> None:
        self.stream, self.group = stream, group

    def __iter__(self) -> Iterator[Item]:
        _, rank, ranks = self._place()
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return itertools.islice(self.stream, rank + ranks * worker, None, ranks * workers)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"group": name_of(self.group), "_pickled_at": self._place()}

    def _place(self) -> _Place:
        """The rank and the world size to shard by.

        A spawned DataLoader worker has no process group, so it uses the values that its parent
        pickled. Any other process looks up its own rank, even if it got this object from rank zero
        or from a file.
        """
        parent, sent = multiprocessing.parent_process(), self._pickled_at
        if not is_distributed() and sent and parent and sent.pid == parent.pid:
            return sent
        world = World(self.group)
        return _Place(os.getpid(), world.rank, world.size)


def in_step(iterable: Iterable[Item], group: Group = None) -> Iterator[Item]:
    """Yield items for as long as every rank has one. Warns if that leaves data unread.

    Use it for a loop that contains a collective, such as backward() under DDP. It adds one small
    all_reduce to each step. To leave such a loop early, all ranks must leave in the same step:
    decide that with `any_rank`.
    """
    world, upcoming = World(group), _Upcoming(iterable)
    for step in itertools.count():
        has_item = votes(upcoming.fetch, world)
        if not all(has_item):
            if longer := list(itertools.compress(world.ranks, has_item)):
                message = f"in_step ended after {step} steps, with data unread on ranks {longer}."
                warnings.warn(message, stacklevel=2)
            if isinstance(iterable, ResumableLoader):
                iterable.end_epoch()
            return
        yield upcoming.item


class _Upcoming:
    """Holds the next item. `votes` calls `fetch`, so a loader's error is raised on every rank."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._items = itertools.chain(iterable)
        self.item: Any = None

    def fetch(self) -> bool:
        """Fetch the next item, and return whether there was one."""
        self.item = next(self._items, self)
        return self.item is not self
