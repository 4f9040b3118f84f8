"""`ddplab doctor` passes on this machine, and gives advice for each way of failing."""

import json
import os
import re
import subprocess
import sys
import types

import psutil
import pytest
from click.testing import CliRunner

from ddplab._cli import doctor, main
from tests.helpers import is_alive, python, write


@pytest.mark.slow
def test_doctor_passes_here():
    lines = CliRunner().invoke(main, ["doctor"]).output.splitlines()
    # Another test, or the developer, may have a leftover rank just now.
    expected = [["ok", check.__name__] for check in doctor.CHECKS[:-1]]
    assert [line.split()[:2] for line in lines[: len(expected)]] == expected


def test_without_the_course_extra_there_is_only_a_remark(monkeypatch):
    missing = ("jupyterlab", "lightning", "ipykernel", "ipython", "ipywidgets")
    version = doctor._version
    monkeypatch.setattr(doctor, "_version", lambda name: "" if name in missing else version(name))
    slow_or_shared = (doctor.launching, doctor.leftovers)
    monkeypatch.setattr(doctor, "CHECKS", [c for c in doctor.CHECKS if c not in slow_or_shared])
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 0 and "FAIL" not in result.output
    assert "jupyterlab is missing" in result.output and '"PATH[course]"' in result.output


@pytest.fixture
def only(monkeypatch):
    def run(check):
        monkeypatch.setattr(doctor, "CHECKS", [check])
        result = CliRunner().invoke(main, ["doctor"])
        assert result.exit_code == 1 and result.output.startswith("FAIL")
        return result.output

    return run


def test_doctor_names_a_leftover_rank_and_leaves_it_alive(only):
    starter = """
import os, subprocess, sys
command = [sys.executable, "-c", "import time; time.sleep(600)"]
variables = {**os.environ, "RANK": "7", "WORLD_SIZE": "8"}
print(subprocess.Popen(command, env=variables, stdout=-3, stderr=-3).pid)
"""
    pid = int(subprocess.check_output([sys.executable, "-c", starter]))
    try:
        assert re.search(rf"pid {pid}, rank 7(.|\n)*kill PID", only(doctor.leftovers))
        assert is_alive(pid)
    finally:
        psutil.Process(pid).kill()


def test_doctor_gives_a_remedy_for_each_failure(only, monkeypatch, tmp_path):
    spec = {"argv": ["/elsewhere/python"], "display_name": "Other", "language": "python"}
    write(tmp_path / "kernels" / "python3" / "kernel.json", json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    assert re.search("/elsewhere/python.*\n.*ipykernel install", only(doctor.kernel))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    assert "TMPDIR is writable" in only(doctor.launching)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1e9))
    assert "Close other programs" in only(doctor.memory)
    assert "cannot write to the temporary folder" in only(doctor.magic)
    versions = {"torch": "1.13", "ipywidgets": "8.1"}
    monkeypatch.setattr(doctor, "_version", lambda name: versions.get(name, ""))
    assert "torch is 1.13" in only(doctor.versions) and "pip install" in only(doctor.widgets)


@pytest.mark.slow
def test_a_missing_private_hook_is_named_and_the_launch_goes_on(tmp_path):
    older_torch = "import torch\ndel torch.distributed._broadcast_coalesced"
    write(
        tmp_path / "sitecustomize.py",
        f"import sys\nif '_launcher.worker.fresh' in str(sys.orig_argv):\n exec({older_torch!r})",
    )
    script = write(
        tmp_path / "a.py", "import torch.distributed as d\nd.init_process_group()\nd.barrier()"
    )
    done = python(
        "-m", "ddplab", "run", "-n", 2, script, env={**os.environ, "PYTHONPATH": str(tmp_path)}
    )
    assert done.returncode == 0 and "could not see waits for asynchronous" in done.stdout
