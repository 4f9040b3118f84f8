"""The group that a pattern works in, and how its ranks fail together.

One rank's error, in a form that the other ranks can raise.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


def describe(error: BaseException) -> str:
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"


class Problem(NamedTuple):
    text: str
    os_kind: type[OSError] | None  # FileNotFoundError, say

    @classmethod
    def of(cls, error: BaseException) -> "Problem":
        built_in = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        os_kind = next((kind for kind in built_in if issubclass(kind, OSError)), None)
        return cls(describe(error), os_kind)

    def as_error(self, kind: type[Exception], lead: str) -> Exception:
        """An error of this kind. For a missing file it is a FileNotFoundError too, and so on."""
        message = f"{lead}: {self.text}"
        return _of_both_kinds(self.os_kind, kind, message) if self.os_kind else kind(message)


def _of_both_kinds(os_kind: type, kind: type, message: str) -> Exception:
    return _subclass(os_kind, kind)(message)


@functools.cache
def _subclass(os_kind: type, kind: type) -> type[Exception]:
    def reduce(error: Exception) -> Any:  # Pickle could not find this class by its name.
        return _of_both_kinds, (os_kind, kind, str(error))

    return type(os_kind.__name__, (os_kind, kind), {"__reduce__": reduce})


Group = dist.ProcessGroup | None  # None is the default group, if there is one
Value = TypeVar("Value")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def name_of(group: Group | str) -> str | None:
    """A process group cannot be pickled. Its name can, and `World` takes that too."""
    return group.group_name if isinstance(group, dist.ProcessGroup) else group


class World:
    """A group as this process sees it. Without torch.distributed, a world of one."""

    def __init__(self, group: Group | str = None) -> None:
        self.group: Group = None
        self.rank, self.ranks = 0, [0]  # our place in the group; its members' global ranks
        self.device = torch.device("cpu")  # where the backend wants tensors of our own making
        if is_distributed():
            if isinstance(group, str):  # Private, but torch has no other way to find it again.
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
        """Every rank's small Python value."""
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
    def together(self) -> Iterator["Step"]:
        """Do local work that may fail. If it does on any rank, every rank raises.

        A rank that raised alone would leave the others waiting in the next collective.
        Whatever the block puts into `step.mine` is shared in the same exchange.
        """
        step, error = Step(), None
        try:
            yield step
        except Exception as caught:
            error = caught
        problem = None if error is None else Problem.of(error)
        shared = self.share((problem, step.mine))
        for rank, (theirs, _) in zip(self.ranks, shared, strict=True):
            if theirs is not None:
                raise theirs.as_error(ValueError, f"On rank {rank}") from error
        step.everyones = [value for _, value in shared]


class Step:
    """What `together` yields. Set `mine` in the block, and read every rank's value after it."""

    mine: Any = None
    everyones: list[Any]


def require_same(what: str, by_rank: dict[int, Any]) -> None:
    """Raise unless the ranks' values are equal. All ranks hold them all, so they all raise."""
    (first, expected), *others = by_rank.items()
    for rank, value in others:
        if value != expected:
            raise ValueError(
                f"The ranks disagree on {what}: "
                f"{expected} on rank {first}, but {value} on rank {rank}."
            )
