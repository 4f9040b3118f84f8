"""The exercises' cells, and a way to check an answer that is given as text."""

import linecache
import re
import tomllib
import zlib
from pathlib import Path

import nbformat

from ddplab import course
from notebooks import build

CHECK = re.compile(r'course\.check\("(\w+)", (\w+)\)')
IMPORTS = (
    "import torch, torch.distributed as dist\nfrom torch import nn\nfrom ddplab import patterns"
)


def exercise_cells(folder):
    cells = (c for path in sorted(folder.glob("*.ipynb")) for c in nbformat.read(path, 4).cells)
    code = (cell for cell in cells if cell.cell_type == "code")
    return {match[1]: cell for cell in code if (match := CHECK.search(cell.source))}


LESSONS, SOLUTIONS = exercise_cells(build.HERE), exercise_cells(build.HERE / "solutions")


def solution(name):
    return CHECK.sub("", SOLUTIONS[name].source).strip()


def verdict(name, source):
    """Runs the source as a notebook would, and checks what it defines."""
    source = CHECK.sub("", source)
    file = f"cell-{zlib.crc32(source.encode())}"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names = {"__name__": "__main__"}
    exec(IMPORTS, names)
    exec(compile(source, file, "exec"), names)
    return course.check(name, names[CHECK.search(SOLUTIONS[name].source)[2]])


def answers(label):
    """The "right" or the "wrong" ones of answers/, as {(exercise, why): code}."""
    found = {}
    for path in sorted((Path(__file__).parent / "answers").glob("*.toml")):
        for name, labels in tomllib.loads(path.read_text(encoding="utf-8")).items():
            for answer in labels.get(label, []):
                assert (name, answer["why"]) not in found
                found[name, answer["why"]] = answer["code"]
    return found
