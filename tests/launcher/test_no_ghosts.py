"""However a run ends, no process or file stays. The `launch` fixture checks both."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.helpers import is_alive, sources


def with_children(folder, ending):
    def program(rank):
        sys.batches = iter(DataLoader(range(100), num_workers=1, persistent_workers=True))
        next(sys.batches)
        subprocess.Popen(
            [sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True
        )
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        (folder / str(rank)).write_text(" ".join(str(process.pid) for process in family))
        dist.barrier()
        if rank == 1:
            ending()
        dist.barrier()

    return program


def survivors(folder):
    pids = [int(pid) for file in folder.iterdir() for pid in file.read_text().split()]
    assert len(pids) >= 6
    return list(filter(is_alive, pids))


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        (lambda: None, "ok", "OK"),
        (lambda: dist.recv(torch.ones(1), 0), "hung", "no send to match"),
        (lambda: 1 / 0, "failed", "rank 1 raised ZeroDivisionError"),
        (lambda: ctypes.string_at(0), "failed", "rank 1 was killed by SIGSEGV (line"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "failed", "rank 1 was killed by SIGKILL"),
        (lambda: sys.exit(3), "failed", "rank 1 exited with status 3"),
    ],
    ids=["normal", "hang", "exception", "segfault", "killed", "exit"],
)
def test_after_each_ending(launch, tmp_path, ending, status, said):
    run = launch(with_children(tmp_path, ending), 2, check=False)
    assert run.status == status and said in str(run).splitlines()[0], str(run)
    assert len(run.findings) == (status != "ok")
    assert survivors(tmp_path) == []


def test_a_rank_that_holds_the_gil_is_placed_and_ended(launch, tmp_path):
    def ending():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while True:
            ctypes.PyDLL(None).sleep(600)

    run = launch(with_children(tmp_path, ending), 2, timeout=2, check=False)
    assert "ctypes.PyDLL(None).sleep(600)" in sources(run.findings[0], 1)
    assert survivors(tmp_path) == []


def test_an_interrupt_says_where_each_rank_stood(launch, tmp_path, capsys):
    me = os.getpid()

    def ending():
        os.kill(me, signal.SIGINT)
        while True:
            time.sleep(600)

    with pytest.raises(KeyboardInterrupt):
        launch(with_children(tmp_path, ending), 2)
    report = capsys.readouterr().err
    assert report.startswith("Interrupted:") and "still running" in report and "barrier" in report
    assert survivors(tmp_path) == []
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert launch(lambda rank: rank, 1).results == [0]


def test_a_killed_agent_is_named_and_takes_its_ranks_along(launch):
    def program(rank):
        os.kill(os.getppid(), signal.SIGKILL)
        threading.Event().wait()

    with pytest.raises(RuntimeError, match="helper process was killed"):
        launch(program, 1)
