"""Whose code a file is decides whether a report blames it."""

import pytest

import ddplab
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
