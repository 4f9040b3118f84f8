"""Where each tensor would be.

The mark is on the storage, so views, `.data` and `Parameter(tensor)` share it. A tensor that C++
made has none, and we guess. Only certain marks lead to a refusal, so a doubt can hide a bug but
cannot invent one.
"""

import functools
import sys
from types import FrameType
from typing import Any, NamedTuple

import torch

from ddplab._record import private
from ddplab._record.sources import Sources

Lines = tuple[tuple[str, int, str], ...]  # file, line and function, innermost first
_ATTRIBUTE = "ddplab_mark"


class Mark(NamedTuple):
    gpu: int | None  # None for the CPU
    is_certain: bool = True
    made: Lines = ()  # the user's lines that put it on the CPU

    @property
    def is_gpu(self) -> bool:
        return self.gpu is not None

    @property
    def is_surely_gpu(self) -> bool:
        return self.is_certain and self.gpu is not None

    @property
    def is_surely_cpu(self) -> bool:
        return self.is_certain and self.gpu is None

    def doubted(self) -> "Mark":
        return Mark(self.gpu, is_certain=False)


PROBABLY_CPU = Mark(None, is_certain=False)


class Marks:
    def __init__(self, sources: Sources) -> None:
        self.current = 0  # as torch.cuda.current_device()
        self.has_chosen = False  # The program has set the current device itself.
        self.is_in_use = False  # Until the program turns to a GPU, nothing can be on one.
        self._is_users = functools.cache(sources.is_users)
        self._devices: dict[tuple[Mark, bool], torch.device] = {}
        self._meanings: dict[int, Mark] = {}  # by the id() of those devices

    def of(self, tensor: Any) -> Mark:
        return getattr(holder(tensor), _ATTRIBUTE, None) or self.guess()

    def guess(self) -> Mark:
        return Mark(self.current if self.is_in_use else None, is_certain=False)

    def put(self, tensor: Any, mark: Mark | None) -> None:
        setattr(holder(tensor), _ATTRIBUTE, mark)
        self.is_in_use = self.is_in_use or bool(mark and mark.is_gpu)

    def put_if_new(self, tensor: torch.Tensor, mark: Mark) -> None:
        if getattr(holder(tensor), _ATTRIBUTE, None) is None:
            self.put(tensor, mark)

    def choose(self, gpu: int) -> None:
        self.current, self.has_chosen, self.is_in_use = gpu, True, True

    def cpu_here(self) -> Mark:
        """For a tensor that the running line puts on the CPU."""
        lines = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if self._is_users(frame.f_code.co_filename):
                lines.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        return Mark(None, made=tuple(lines))

    def device(self, mark: Mark, *, for_believer: bool) -> torch.device:
        """What `.device` answers: one object for each mark, which we later recognise by identity.

        So in `zeros(device=other.device)` the new tensor gets the mark of `other`, with its
        certainty, even if the caller is torch and was told "cpu".
        """
        if mark.is_surely_cpu:
            return _CPU
        if (mark, for_believer) not in self._devices:
            name = f"cuda:{mark.gpu}" if for_believer and mark.is_gpu else "cpu"
            with private.get(private.WITHOUT_MODES)():
                device = self._devices[mark, for_believer] = torch.device(name)
            self.let_mean(device, mark)
        return self._devices[mark, for_believer]

    def let_mean(self, device: object, mark: Mark) -> None:
        """Make this very object stand for `mark`. Keep it alive, or its id() may be reused."""
        self._meanings[id(device)] = mark

    def is_ours(self, device: object) -> bool:
        return id(device) in self._meanings

    def meaning(self, device: object, *, by_believer: bool = True) -> Mark | None:
        """The mark for a `device=` argument. None for other devices, such as "meta"."""
        if self.is_ours(device):
            return self._meanings[id(device)]
        if hasattr(device, "__index__") and not isinstance(device, bool):
            return Mark(device.__index__())
        kind, _, index = str(device).partition(":")
        if kind == "cuda" and (index.isdecimal() or not index):
            return Mark(int(index) if index else self.current)
        if kind == "cpu":
            return self.cpu_here() if by_believer else PROBABLY_CPU
        return None

    def index(self, device: object = None) -> int:
        """The GPU that a torch.cuda function's `device` argument names, or else the current one."""
        mark = self.meaning(device)
        return self.current if mark is None or mark.gpu is None else mark.gpu


_CPU = torch.device("cpu")


def holder(tensor: Any) -> object:
    """What bears the mark: a tensor's storage, or else the thing itself."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    with private.get(private.WITHOUT_MODES)():
        try:
            return tensor.untyped_storage()
        except RuntimeError:  # A sparse tensor has none.
            return tensor


def tensors_in(*values: object) -> list[torch.Tensor]:
    """Those among the values, and in their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            found += tensors_in(*value)
    return found
