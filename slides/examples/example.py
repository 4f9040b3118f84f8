"""A piece of code on a slide: the body of a function, run as a cell whose first line is line 1."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ddplab
from ddplab._notebook.cell import Cell
from ddplab._notebook.ipython_syntax import Python
from ddplab.course.runs import make_quotable, quietly

EXAMPLES: dict[str, "Example"] = {}
Program = Callable[[int], None]


@dataclass
class Example:
    """`finding`, `prints` and `comparison` are what the slides say of it. A test checks them."""

    program: Program
    ranks: int = 3
    finding: str = ""
    prints: str = ""
    comparison: str = ""
    rehearse: bool = False

    @property
    def code(self) -> str:
        body = inspect.getsource(self.program).partition("(rank: int) -> None:\n")[2]
        return textwrap.dedent(body)

    @functools.cached_property
    def run(self) -> ddplab.Run:
        if self.comparison:
            return ddplab.compare(self.program, self.ranks)
        file = f"{self.program.__name__}.py"
        make_quotable(file, self.code)
        cell = Cell.compile(Python(self.code), file, self.program.__globals__)
        return quietly(cell, self.ranks, rehearse=self.rehearse)


def example(**facts: Any) -> Callable[[Program], Program]:
    def register(program: Program) -> Program:
        EXAMPLES[program.__name__] = Example(program, **facts)
        return program

    return register
