"""The source code of the notebook's cells, so that a report can quote a line and name its cell.

A cell is not a file on disk. IPython compiles it under a made-up path, and stores its lines in
Python's `linecache`. A rank is another process, so we send it those lines, together with the name
by which the user knows the cell, such as "In[3]".
"""

import linecache
import sys
from collections import Counter
from typing import Any

from ddplab._record.sources import Sources

_ranks_cells: dict[str, int] = {}  # the number of each %%ranks cell, by its made-up path


def add_running_cell(shell: Any, source: str) -> str:
    """Store the body of the %%ranks cell that is running, and return its made-up path."""
    # IPython versions differ on when they increase `execution_count`, so we count the history.
    number = len(shell.history_manager.input_hist_raw) - 1
    file: str = shell.compile.cache(source, number)
    _ranks_cells[file] = number
    return file


def cells() -> Sources:
    """All source code that exists only in memory, with a name for each notebook cell."""
    # Such code has no modification time. IPython 7 makes one up, but keeps its own list of cells.
    entries: dict[str, Any] = {
        file: entry
        for file, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None
    }
    entries |= getattr(linecache, "_ipython_cache", {})
    lines = {file: entry[2] for file, entry in entries.items()}
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return Sources(lines, _told_apart(_names(shell, lines)) if shell else {})


def _names(shell: Any, lines: dict[str, list[str]]) -> dict[str, str]:
    if hasattr(shell.compile, "format_code_name"):
        return {file: name[1] for file in lines if (name := shell.compile.format_code_name(file))}
    # IPython 7 does not remember which cell a path belongs to, so we look for the cell's text.
    history = {text.strip(): n for n, text in enumerate(shell.history_manager.input_hist_parsed)}
    numbers = {file: history.get("".join(lines[file]).strip()) for file in lines} | _ranks_cells
    return {file: f"In[{number}]" for file, number in numbers.items() if number is not None}


def _told_apart(names: dict[str, str]) -> dict[str, str]:
    """Cells that run without history, as under nbval, share a number. The newest keeps it."""
    counts: Counter[str] = Counter()
    distinct = {}
    for file, name in reversed(names.items()):
        counts[name] += 1
        distinct[file] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    return distinct
