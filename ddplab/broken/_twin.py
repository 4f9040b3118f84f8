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
    symptom: Symptom  # on gloo, with `world_size` ranks
    world_size: int = 3
    sizes: tuple[int, ...] = SIZES[1:]  # those of SIZES at which the symptom shows

    def __post_init__(self) -> None:
        self.name = self.broken.__name__
        self.__doc__ = inspect.getdoc(self.broken)

    def __call__(self, rank: int) -> object:
        return self.broken(rank)

    def __repr__(self) -> str:
        return "\n".join([self.name, *map(": ".join, self._facts().items()), "", self._diff()])

    def _repr_html_(self) -> str:
        from ddplab._display.report import html  # here, because ranks import this module too

        return html.twin(self.name, self._facts(), self._diff().splitlines()[2:])

    def _facts(self) -> dict[str, str]:
        """The docstring's symptom, cause and cure, and the sizes."""
        parts = re.split(r"(?m)^(Symptom|Cause|Cure): ", self.__doc__ or "")[1:]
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
    """Its lines, without the signature and the docstring."""
    source = inspect.getsource(program)
    body = re.sub(r'(?s)\A.*?^def [^\n]*\n(    """.*?"""\n)?', "", source, count=1, flags=re.M)
    return body.splitlines(keepends=True)


TWINS: dict[str, Twin] = {}


def fixes(
    broken: Program, symptom: Symptom, sizes: tuple[int, ...] = SIZES[1:]
) -> Callable[[Program], Program]:
    def add(fixed: Program) -> Program:
        TWINS[broken.__name__] = Twin(broken, fixed, symptom, sizes=sizes)
        return fixed

    return add
