"""Reads the stacks that faulthandler writes, on a crash or at our request."""

import re
import time

from ddplab._launcher import system
from ddplab._launcher.job import Folder
from ddplab._record.sources import Sources
from ddplab._trace.events import Stack

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([89a-f][0-9a-f])|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_PATIENCE = 2.0


def request(folder: Folder, pids: dict[int, int]) -> None:
    """Have these ranks write their stacks, and wait until they have."""
    asked = [folder.stack(rank) for rank, pid in pids.items() if system.request_stack(pid)]
    end, sizes = time.monotonic() + _PATIENCE, [0]
    while asked and time.monotonic() < end:
        time.sleep(0.02)
        before, sizes = sizes, [file.stat().st_size for file in asked]
        if all(sizes) and sizes == before:
            return


def read(folder: Folder, rank: int, sources: Sources, *, crashed: bool) -> Stack:
    """The user's frames in the thread that crashed, or else in the main thread."""
    if not folder.stack(rank).exists():
        return ()
    text = folder.stack(rank).read_text(errors="replace")
    text = _ESCAPE.sub(lambda match: chr(int("".join(filter(None, match.groups())), 16)), text)
    # The main thread comes last. Forked workers write here too, but a rank's own dump is later.
    threads = re.split(r"^(?=Thread |Current thread |Stack \()", text, flags=re.MULTILINE)[::-1]
    if crashed:
        threads.sort(key=lambda thread: not thread.startswith("Current"))
    for thread in threads:
        places = ((file, int(line), name) for file, line, name in _FRAME.findall(thread))
        if stack := sources.stack(places):
            return stack
    return ()
