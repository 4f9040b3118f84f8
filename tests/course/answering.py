"""Reads the exercises' cells from the notebooks, and checks an answer that is given as text."""

import functools
import linecache
import re
import tempfile
import tomllib
import zlib
from pathlib import Path

import nbformat

from ddplab import course
from ddplab.course.exercises import EXERCISES
from notebooks import build
from tests.helpers import write

CHECK = re.compile(r'course\.check\("(\w+)", ("?[\w.]+"?)\)')
# What the lessons' first cells import.
IMPORTS = """
import collections, os, re, subprocess, time
import torch, torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler
from ddplab import course, patterns
"""


@functools.cache
def exercise_cells(folder):
    cells = (c for path in sorted(folder.glob("*.ipynb")) for c in nbformat.read(path, 4).cells)
    code = (cell for cell in cells if cell.cell_type == "code")
    return {match[1]: cell for cell in code if (match := CHECK.search(cell.source))}


LESSONS, SOLUTIONS = exercise_cells(build.HERE), exercise_cells(build.HERE / "solutions")


def is_mystery(name):
    return getattr(EXERCISES[name], "is_mystery", False)


def solution(name, folder=build.HERE / "solutions"):
    if is_mystery(name):
        cells = nbformat.read(folder / "17_mysteries.ipynb", 4).cells
        (script,) = (c.source for c in cells if c.source.startswith(f"%%writefile {name}.py"))
        return script.partition("\n")[2].partition("if __name__")[0].strip()
    return CHECK.sub("", exercise_cells(folder)[name].source).strip()


def verdict(name, source):
    """Runs the source as a notebook would, and checks what it defines."""
    source = CHECK.sub("", source)
    if is_mystery(name):
        with tempfile.TemporaryDirectory() as folder:
            return course.check(name, write(Path(folder, "job.py"), source))
    file = f"In[{zlib.crc32(source.encode())}]"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names = {"__name__": "__main__"}
    exec(IMPORTS, names)
    exec(compile(source, file, "exec"), names)
    return course.check(name, names[CHECK.search(SOLUTIONS[name].source)[2]])


def answers(label):
    """The "right" or the "wrong" answers in answers/*.toml, as {(exercise, why): code}."""
    found = {}
    for path in sorted((Path(__file__).parent / "answers").glob("*.toml")):
        for name, labels in tomllib.loads(path.read_text(encoding="utf-8")).items():
            for answer in labels.get(label, []):
                assert (name, answer["why"]) not in found
                found[name, answer["why"]] = answer["code"]
    return found
