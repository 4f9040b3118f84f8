"""Awkward machines: a launch works, or names the cause."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import ddplab
from tests.helpers import write


def test_spaces_and_accents_in_every_path(fresh, tmp_path, monkeypatch):
    folder = tmp_path / "Zoë's café"
    write(folder / "slow_one.py", "import time\ndef work(rank):\n    while True: time.sleep(1)")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)

    def program(rank):
        __import__("slow_one").work(rank)

    (finding,) = ddplab.launch(program, 1, deadline=2, check=False, fresh=fresh).findings
    assert finding.sites[0].stack[0].file == str(folder / "slow_one.py")


@pytest.mark.skipif(
    not os.path.isdir("/proc/sys"), reason="needs a folder that not even root can write"
)
def test_a_read_only_working_directory(launch, monkeypatch):
    monkeypatch.chdir("/proc/sys")
    assert launch(lambda rank: os.getcwd(), 1).results == ["/proc/sys"]


def test_a_temporary_folder_that_takes_no_more_is_named(launch):
    resource = pytest.importorskip("resource")

    def program(rank):  # The soak fills a real file system. Here the kernel refuses by quota.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        for _ in range(1000):
            dist.all_reduce(torch.ones(1))

    with pytest.raises(OSError, match="cannot write to the temporary folder"):
        launch(program, 2)
