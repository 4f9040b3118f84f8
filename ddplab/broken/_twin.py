import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Program = Callable[[int], object]
Symptom = Literal["hang", "abort", "error", "wrong number"]


@dataclass
class Twin:
    """A mistake and its fix. Calling the twin calls the mistake."""

    broken: Program
    fixed: Program
    symptom: Symptom  # on gloo, with `world_size` ranks
    world_size: int = 3

    def __post_init__(self) -> None:
        self.name = self.broken.__name__
        self.__doc__ = inspect.getdoc(self.broken)

    def __call__(self, rank: int) -> object:
        return self.broken(rank)


TWINS: dict[str, Twin] = {}


def fixes(broken: Program, symptom: Symptom) -> Callable[[Program], Program]:
    def add(fixed: Program) -> Program:
        TWINS[broken.__name__] = Twin(broken, fixed, symptom)
        return fixed

    return add
