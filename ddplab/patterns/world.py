"""`World`, the process group that a pattern works in, and how its ranks fail together.

Suppose that rank 1 gets bad input and raises, while rank 0 goes on into an all_reduce. Rank 0 would
wait there until the timeout. So every pattern checks its input in a `together` block:

    world = World(group)
    with world.together() as shared:
        shared.mine = len(tensor)  # If this raises on any rank, it raises on all ranks.
    lengths = shared.by_rank

At the end of the block the ranks exchange their errors, and one small value each.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

Group = dist.ProcessGroup | None  # None means the default group, if there is one.
Value = TypeVar("Value")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def name_of(group: Group | str) -> str | None:
    """The group's name, for pickling. A process group cannot be pickled, but its name can.

    `World` accepts such a name in place of the group.
    """
    return group.group_name if isinstance(group, dist.ProcessGroup) else group


class World:
    """A process group as this process sees it. Without torch.distributed, it has one rank."""

    def __init__(self, group: Group | str = None) -> None:
        self.group: Group = None
        # `rank` is this process's rank within the group. `ranks` lists the members' global ranks.
        self.rank, self.ranks = 0, [0]
        # Tensors must be on this device for the backend to send them.
        self.device = torch.device("cpu")
        if is_distributed():
            # This function is private, but torch has no public way to find a group by name.
            if isinstance(group, str):
                group = distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]  # noqa: SLF001
            self.group = group
            self.rank = dist.get_rank(group)
            if self.rank < 0:
                raise ValueError(f"Rank {dist.get_rank()} is not a member of this group.")
            self.ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
            # The configuration reads "cpu:gloo,cuda:gloo", or for NCCL "cuda:nccl".
            backends = dist.get_backend_config(group)
            if "cpu:" not in backends:
                self.device = torch.device(backends.partition(":")[0])
        self.size = len(self.ranks)

    def share(self, value: Value) -> list[Value]:
        """All-gather one small, picklable value from each rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, as a new tensor on the same device."""
        total = tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
        if self.size > 1:
            dist.all_reduce(total, group=self.group)
        return total.to(tensor.device)

    def require_same(self, what: str, values: list[Any]) -> None:
        require_same(what, dict(zip(self.ranks, values, strict=True)))

    @contextlib.contextmanager
    def together(self) -> Iterator["Shared"]:
        """Do local work that may fail. If it raises on any rank, every rank raises.

        A rank that raised alone would leave the other ranks waiting in the next collective.
        Whatever the block puts into `shared.mine` is sent to all ranks in the same all_gather.
        """
        shared, error = Shared(), None
        try:
            yield shared
        except Exception as caught:
            error = caught
        problem = None if error is None else Problem.from_error(error)
        outcomes = self.share((problem, shared.mine))
        for rank, (failure, _) in zip(self.ranks, outcomes, strict=True):
            if failure is not None:
                raise failure.as_error(ValueError, f"On rank {rank}") from error
        shared.by_rank = [value for _, value in outcomes]


class Shared:
    """What `together` yields. Set `mine` inside the block, and read `by_rank` after the block."""

    mine: Any = None
    by_rank: list[Any]


def require_same(what: str, by_rank: dict[int, Any]) -> None:
    """Raise unless all ranks' values are equal.

    Every rank calls this with the same gathered values, so either all ranks raise or none does.
    """
    (first, expected), *others = by_rank.items()
    for rank, value in others:
        if value != expected:
            raise ValueError(
                f"The ranks disagree on {what}: "
                f"{expected} on rank {first}, but {value} on rank {rank}."
            )


class Problem(NamedTuple):
    """One rank's error, in a form that can always be pickled and raised on the other ranks."""

    text: str
    # If the error was an OSError, its built-in class, such as FileNotFoundError.
    os_kind: type[OSError] | None

    @classmethod
    def from_error(cls, error: BaseException) -> "Problem":
        built_in = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        os_kind = next((kind for kind in built_in if issubclass(kind, OSError)), None)
        return cls(describe(error), os_kind)

    def as_error(self, kind: type[Exception], lead: str) -> Exception:
        """An exception of the class `kind`, whose message starts with `lead`.

        If the original error was, say, a FileNotFoundError, the new exception is one too. So
        `except FileNotFoundError` works on every rank.
        """
        message = f"{lead}: {self.text}"
        return _of_both_kinds(self.os_kind, kind, message) if self.os_kind else kind(message)


def describe(error: BaseException) -> str:
    """An error as one line. ValueError's name is left out, as that is what we raise anyway."""
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"


def _of_both_kinds(os_kind: type, kind: type, message: str) -> Exception:
    return _subclass(os_kind, kind)(message)


@functools.cache
def _subclass(os_kind: type, kind: type) -> type[Exception]:
    # Pickle cannot import this class by name, so tell it how to rebuild the error.
    def reduce(error: Exception) -> Any:
        return _of_both_kinds, (os_kind, kind, str(error))

    return type(os_kind.__name__, (os_kind, kind), {"__reduce__": reduce})
