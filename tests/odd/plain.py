"""Runs a program without ddplab: the independent reference for "correct" and "faulty"."""

import multiprocessing
import os
import threading
import time
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it on first use, which would take each rank seconds.
import torch.distributed as dist

from tests.odd.running import imported


def finishes(program, seconds=10):
    """Whether every rank exits with status 0 in time."""
    fork = multiprocessing.get_context("fork")
    with imported(program) as module:
        ranks = [
            fork.Process(target=rank_main, args=(module, rank, program.size))
            for rank in range(program.size)
        ]
        for process in ranks:
            process.start()
        try:
            return all_succeed(ranks, time.monotonic() + seconds)
        finally:
            for process in ranks:
                process.kill()
                process.join()


def all_succeed(ranks, deadline):
    running = {process.sentinel: process for process in ranks}
    while running:
        ended = wait(running, timeout=max(0, deadline - time.monotonic()))
        if not ended:
            return False
        process = running.pop(ended[0])
        process.join()
        if process.exitcode != 0:
            return False
    return True


def rank_main(module, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    threading.excepthook = lambda _: os._exit(1)  # An error in any thread fails the rank.
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    store = Path(module.__file__).with_name("store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), size, rank)
    module.main(rank)
