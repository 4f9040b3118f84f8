"""A twin is a program with a mistake, paired with the fixed program.

The other files of this package register their twins with the `fixes` decorator:

    def some_mistake(rank): ...

    @fixes(some_mistake, "hang")
    def _fixed(rank): ...

The twin takes the mistake's name. The mistake's docstring must have lines that start with "Symptom:
", "Cause: " and "Fix: ", because a notebook shows those when it displays the twin.
"""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

Program = Callable[[int], object]
Symptom = Literal["hang", "abort", "error", "wrong number"]
SIZES = (1, 2, 3, 4, 5, 6, 7, 8)  # the world sizes at which every twin is tested


@dataclass
class Twin:
    """A mistake and its fix. Calling the twin calls the mistake."""

    broken: Program
    fixed: Program
    symptom: Symptom  # what happens on the gloo backend, with `world_size` ranks
    world_size: int = 3
    sizes: tuple[int, ...] = SIZES[1:]  # the world sizes at which the symptom appears

    def __post_init__(self) -> None:
        self.name = self.broken.__name__
        self.__doc__ = inspect.getdoc(self.broken)

    def __call__(self, rank: int) -> object:
        return self.broken(rank)

    def __repr__(self) -> str:
        return "\n".join([self.name, *map(": ".join, self._facts().items()), "", self._diff()])

    def _repr_html_(self) -> str:
        # Imported here, because ranks import this module and do not need HTML.
        from ddplab._display.report import html

        return html.twin(self.name, self._facts(), self._diff().splitlines()[2:])

    def _facts(self) -> dict[str, str]:
        """The labelled parts of the mistake's docstring, and the world sizes that show it."""
        parts = re.split(r"(?m)^(Symptom|Cause|Fix): ", self.__doc__ or "")[1:]
        facts = dict(zip(parts[::2], (" ".join(text.split()) for text in parts[1::2]), strict=True))
        shown = f"with {_listed(self.sizes)} ranks"
        if hidden := [size for size in SIZES if size not in self.sizes]:
            shown += f", and not with {_listed(hidden)}"
        return facts | {"It shows": f"{shown}."}

    def _diff(self) -> str:
        lines = difflib.unified_diff(
            body_of(self.broken), body_of(self.fixed), "broken", "fixed", n=99
        )
        return "".join(line for line in lines if not line.startswith("@@"))


def _listed(sizes: Iterable[int]) -> str:
    *most, last = map(str, sizes)
    return f"{', '.join(most)} or {last}" if most else last


def body_of(program: Program) -> list[str]:
    """A function's lines of source, without its signature and its docstring."""
    source = inspect.getsource(program)
    body = re.sub(r'(?s)\A.*?^def [^\n]*\n(    """.*?"""\n)?', "", source, count=1, flags=re.M)
    return body.splitlines(keepends=True)


TWINS: dict[str, Twin] = {}


def fixes(
    broken: Program, symptom: Symptom, sizes: tuple[int, ...] = SIZES[1:]
) -> Callable[[Program], Program]:
    """A decorator for the fixed version of `broken`. It adds the pair to TWINS."""

    def add(fixed: Program) -> Program:
        TWINS[broken.__name__] = Twin(broken, fixed, symptom, sizes=sizes)
        return fixed

    return add
