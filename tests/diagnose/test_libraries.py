"""A report blames lines in the user's files, and not lines in libraries."""

import os

import pytest

import ddplab
from ddplab._launcher.system import loopback_interface
from tests.helpers import python, write

LIBRARY = """
    import torch.distributed as dist

    def sync():
        dist.barrier()
"""
PROJECT = """
    [build-system]
    requires = ["setuptools"]
    build-backend = "setuptools.build_meta"
    [project]
    name = "synclib"
    version = "1"
"""


def program(rank):
    import synclib

    if rank == 0:
        synclib.sync()


def blamed(**options):
    return ddplab.launch(program, check=False, **options).findings[0].sites[0].stack[0].source


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "project" / "pyproject.toml", PROJECT)
    write(tmp_path / "project" / "synclib.py", LIBRARY)
    return tmp_path / "project"


def test_what_pip_put_in_a_folder_is_a_library(project, tmp_path, monkeypatch):
    options = ["--no-index", "--no-build-isolation", "--target", tmp_path / "deps"]
    done = python("-m", "pip", "install", *options, project)
    assert done.returncode == 0, done.stderr
    monkeypatch.syspath_prepend(tmp_path / "deps")
    assert blamed() == "synclib.sync()"


def test_a_checkout_is_the_users_unless_they_say_otherwise(project, monkeypatch):
    monkeypatch.syspath_prepend(project)  # which is what an editable install does
    assert blamed() == "dist.barrier()"
    assert blamed(libraries=[project]) == "synclib.sync()"
    with pytest.raises(ValueError, match="does not exist"):
        blamed(libraries=[project / "missing"])


SCRIPT = """
    import os, sys, torch.distributed as dist
    sys.path.append("project")
    import synclib
    if "MASTER_PORT" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if dist.get_rank() == 0:
        synclib.sync()
"""


@pytest.mark.slow
def test_run_and_record_take_a_library_too(project, tmp_path):
    write(tmp_path / "job.py", SCRIPT)
    done = python("-m", "ddplab", "run", "-n2", "--library", "project", "job.py", cwd=tmp_path)
    assert "synclib.sync()" in done.stdout + done.stderr
    assert "dist.barrier()" not in done.stdout + done.stderr

    loopback = os.environ | {"GLOO_SOCKET_IFNAME": loopback_interface()}
    record = ["-m", "ddplab", "record", "--library", "project", "out", "job.py"]
    assert python(*record, cwd=tmp_path, env=loopback).returncode == 0
    recorded = "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    assert "synclib.sync()" in recorded and "dist.barrier()" not in recorded
