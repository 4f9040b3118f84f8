"""A rank's life: set up its environment, record, run the program, and wait for the run to end."""

import _thread
import contextlib
import gc
import importlib
import io
import os
import pickle
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch

from ddplab._compare.watch import Watch
from ddplab._launcher import life, preload, programs, rendezvous, system
from ddplab._launcher.job import Folder, Job
from ddplab._record import private
from ddplab._trace.events import Finished

_FileBase = io.FileIO.__mro__[-2]  # io.IOBase without its slow check for virtual subclasses


def run_fresh(path: str, rank: int) -> None:
    """Run in a new interpreter. Only after a script does it go through Python's slow shutdown."""
    folder = Folder(Path(path))
    job = pickle.loads(folder.job.read_bytes())
    _live(job, folder, rank)
    if job.function:
        _leave()
    gc.unfreeze()


def run_forked(job: Job, folder: Folder, rank: int) -> None:
    # Real ranks do not share their random numbers. Python reseeds its own after a fork.
    np.random.seed(random.getrandbits(32))
    torch.default_generator.seed()
    _live(job, folder, rank)
    _leave()


def _leave() -> None:
    _each_file("close")
    os._exit(0)


def _live(job: Job, folder: Folder, rank: int) -> None:
    size = job.options.world_size
    system.wait_for_turns()
    run_is_over = _listen_for_the_end(folder, rank)
    _take_on_surroundings(job, folder, rank)
    rendezvous.set_up(folder, rank, size)
    preload.tell_the_rank(rank)
    recorder, groups = life.install_hooks(job)
    life.start_recording(job, recorder, folder, rank, size)
    watch = Watch(job.part, rank, recorder, folder.path) if job.part else None
    run = programs.run_script if job.function is None else programs.run_function
    life.run(job, recorder, lambda: run(job, folder, recorder, groups))

    # Do what the interpreter does at exit, but stay alive. Peers that wait for us then really
    # block, instead of failing on a closed connection.
    private.get(private.JOIN_THREADS)()
    private.get(private.RUN_EXIT_HANDLERS)()
    recorder.observers.tell("on_pause")
    sys.settrace(None)
    if watch:
        watch.finish()
    _each_file("flush")
    recorder.write(Finished(time.time()))
    recorder.stop()
    run_is_over.acquire()


def _take_on_surroundings(job: Job, folder: Folder, rank: int) -> None:
    os.chdir(job.cwd)
    os.environ.clear()
    os.environ.update(job.environ)
    sys.path[:], sys.argv[:] = job.path, job.argv
    importlib.invalidate_caches()
    job.sources.install()
    life.take_on_streams(folder, rank)
    # DataLoader workers make sockets in multiprocessing's temporary folder. Have them in ours.
    private.get(private.PROCESS_CONFIG)["tempdir"] = str(folder.path)


def _listen_for_the_end(folder: Folder, rank: int) -> threading.Lock:
    """Return a lock that is released when the keeper closes our standard input."""
    control = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    run_is_over = threading.Lock()
    run_is_over.acquire()

    def listen() -> None:
        os.read(control, 1)
        # If the program is still blocked it is about to be killed. Save what it has written.
        # Nothing depends on this: the keeper waits only a moment for it.
        _each_file("flush")
        with contextlib.suppress(OSError):
            folder.flushed(rank).touch()
        run_is_over.release()

    _thread.start_new_thread(listen, ())  # not a Thread, which the program would see
    return run_is_over


def _each_file(method: str) -> None:
    """Flush or close the files that the program left open, wrappers before what they wrap."""
    files = [item for item in gc.get_objects() if issubclass(type(item), _FileBase)]
    files.sort(key=_layer)
    for file in files:
        with contextlib.suppress(Exception):
            if file.writable():
                getattr(file, method)()
    system.flush_c_streams()


def _layer(file: object) -> int:
    """How deep a file object lies in a stack such as text, gzip, buffer, raw file."""
    if isinstance(file, io.TextIOBase):
        return 0
    if type(file) is io.FileIO:
        return 3
    if type(file) in (io.BufferedWriter, io.BufferedRandom):
        return 2
    return 1
