"""Starts new interpreters for the ranks of a fresh launch, either on demand or as a prewarmed pool.

An interpreter runs `worker/fresh.py`, which waits on its standard input to be told its rank.
"""

import contextlib
import json
import os
import pickle
import queue
import threading
import time
from typing import IO, NamedTuple

import psutil

from ddplab._launcher import system
from ddplab._launcher.job import Job
from ddplab._launcher.protocol import Assignment, Libraries, Prewarm

# Seconds before a pool's interpreters start. If launches come back to back, no interpreter would
# be ready in time, and their imports would only take the cores away from the ranks.
_PAUSE = 1.0


class Child(NamedTuple):
    """A process that the agent has started, with the agent's ends of its pipes."""

    process: psutil.Process
    control: int  # The child's standard input. Closing it tells a rank that the run is over.
    outputs: list[int]


def start(environ: dict[str, str], streams: int, libraries: Libraries) -> Child:
    """With one output stream, prints and errors stay in order. With two, they stay apart."""
    stdin, control = os.pipe()
    outputs, ends = zip(*(os.pipe() for _ in range(streams)), strict=True)
    command = system.python_command("ddplab._launcher.worker.fresh", json.dumps(libraries))
    process = psutil.Popen(command, stdin=stdin, stdout=ends[0], stderr=ends[-1], env=environ)
    for pipe in (stdin, *ends):
        os.close(pipe)
    return Child(process, control, list(outputs))


def assign(child: Child, assignment: Assignment) -> None:
    child.process.resume()  # Somebody may have sent it SIGSTOP while it waited in the pool.
    os.write(child.control, json.dumps(assignment).encode() + b"\n")


def prewarm(order: Prewarm, reader: IO[bytes]) -> tuple[Job | None, list[Child]]:
    """Keep a pool until a job arrives. Returns the job, if any, and the interpreters for it."""
    pool: list[Child] = []
    arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
    threading.Thread(target=_read_one, args=[reader, arrivals], daemon=True).start()
    owner, began, job = psutil.Process(order.owner), time.monotonic(), None
    while system.is_alive(owner) and (idle := time.monotonic() - began) < order.seconds:
        if idle >= _PAUSE and not pool:
            with contextlib.suppress(OSError):  # If this fails again, the launch reports it.
                while len(pool) < order.count:
                    pool.append(start(order.environ, 1, order.libraries))
        with contextlib.suppress(queue.Empty):
            job = arrivals.get(timeout=0.2)
            break

    living = [child for child in pool if system.is_alive(child.process)]
    wanted = living[: job.options.world_size] if job else []
    end([child for child in pool if child not in wanted])
    return job, wanted


def _read_one(reader: IO[bytes], arrivals: queue.SimpleQueue[Job | None]) -> None:
    try:
        arrivals.put(pickle.load(reader))
    except (EOFError, OSError, pickle.UnpicklingError):
        arrivals.put(None)


def end(unused: list[Child]) -> None:
    system.for_each([child.process for child in unused], psutil.Process.kill)
    for child in unused:
        child.process.wait()
        for pipe in (child.control, *child.outputs):
            os.close(pipe)
