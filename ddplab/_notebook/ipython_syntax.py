"""IPython's own syntax in a `%%ranks` cell: `!command`, `%time` and `%%time`."""

import ast
import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ddplab._trace import words
from ddplab._trace.errors import InputError

_TIMED = "<timed>"
_CONTINUED = re.compile(r"(?m)^[ \t]*[!%](.*\\\n)+.*")
_MAGIC = re.compile(r"(.*?)get_ipython\(\)\.run_line_magic\((.*)\)")
_COMMAND = re.compile(r"get_ipython\(\)\.(?:system|getoutput)\((.*[{$].*)\)")


@dataclass
class Python:
    """A cell as plain Python, line for line, so that reports can parse it and quote it."""

    source: str
    timed_lines: set[int] = field(default_factory=set)
    is_timed: bool = False  # as a whole
    in_commands: list[str] = field(default_factory=list)  # what may be variables: !ls {folder}


def translate(source: str) -> Python:
    """The first line of `source` is empty, in place of the line with `%%ranks`."""
    from IPython.core.inputtransformer2 import TransformerManager

    source, is_timed = re.subn(r"\A(\s*)%%time[ \t]*(?=\n)", r"\1# %%time", source)
    with contextlib.suppress(SyntaxError):
        ast.parse(source)
        return Python(source, is_timed=bool(is_timed))

    # IPython would join continued lines and drop leading blank ones, and so change their numbers.
    source = _CONTINUED.sub(lambda m: m[0].replace("\\\n", " ") + "\n" * m[0].count("\n"), source)
    lines = TransformerManager().transform_cell(f"#{source}")[1:].split("\n")
    python = Python("", is_timed=bool(is_timed))
    for number, line in enumerate(lines, 1):
        if magic := _MAGIC.fullmatch(line):
            name, statement = ast.literal_eval(magic[2])
            if name != "time":
                raise InputError(f"line {number}: {_refusal(name)}")
            lines[number - 1] = f"{magic[1]}{statement or 'pass'}  # %time"
            python.timed_lines.add(number)
        elif command := _COMMAND.search(line):
            python.in_commands += re.findall(r"[^\W\d]\w*", command[1])
    python.source = "\n".join(lines)
    return python


def _refusal(magic: str) -> str:
    return (
        f"%{magic} needs the notebook's own process, so it cannot run on ranks. Give it a cell "
        "of its own. !command, %time and %%time do work here."
    )


class Timing(ast.NodeTransformer):
    """Puts the statements of each of these lines inside a `with timed():`."""

    def __init__(self, lines: Collection[int]) -> None:
        self._lines = lines
        self._blocks: dict[int, ast.With] = {}

    def visit(self, node: ast.AST) -> Any:
        if not (isinstance(node, ast.stmt) and node.lineno in self._lines):
            return self.generic_visit(node)
        if block := self._blocks.get(node.lineno):  # after a semicolon
            block.body.append(node)
            return None
        timer = ast.withitem(ast.Call(ast.Name(_TIMED, ast.Load()), [], []))
        self._blocks[node.lineno] = ast.copy_location(ast.With([timer], [node]), node)
        return self._blocks[node.lineno]


@contextlib.contextmanager
def timed() -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"CPU time: {words.seconds(cpu)}\nWall time: {words.seconds(wall)}")


class Shell:
    """What `get_ipython()` gives on a rank: just enough for the commands that IPython writes."""

    def system(self, command: str) -> None:
        subprocess.run(_expanded(command), shell=True, check=False)

    def getoutput(self, command: str) -> list[str]:
        from IPython.utils.text import SList

        return SList(subprocess.getoutput(_expanded(command)).splitlines())

    def run_line_magic(self, name: str, line: str) -> NoReturn:
        """Only from a function that another cell has defined."""
        raise RuntimeError(f"%{name} cannot run on ranks inside a function of another cell.")


def _expanded(command: str) -> str:
    """Fill in `{name}` and `$name`. As in IPython, if any is undefined, none is filled in."""
    if "{" not in command and "$" not in command:
        return command
    from IPython.utils.text import DollarFormatter

    caller = sys._getframe(2)
    try:
        return DollarFormatter().vformat(command, [], {**caller.f_globals, **caller.f_locals})
    except Exception:
        return command


PROVIDED: dict[str, Any] = {"get_ipython": Shell, _TIMED: timed}
