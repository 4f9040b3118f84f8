"""A comparison leaves the user's files as they were, however it ends."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ddplab
from tests.compare.jobs import Job
from tests.helpers import leftovers, wait_until, write


def everything(folder):
    found = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        found[path.relative_to(folder)] = content, status.st_mode, status.st_mtime_ns
    return found


@pytest.fixture
def project(tmp_path, monkeypatch, no_ghosts):
    monkeypatch.chdir(write(tmp_path / "work" / "history.csv", "epoch,loss\n").parent)
    for name in ["epoch-1/a", "epoch-1/deep/b", "epoch-2/a", "old.pt", "../elsewhere", "run/log"]:
        write(Path(name), name)
    for name in ["last.pt", "model.safetensors", "script.pt", "notes.txt", "scores.npy"]:
        write(Path(name), f"the real {name}").chmod(0o600)
    os.symlink("../elsewhere", "link")
    os.symlink("epoch-2", "latest")
    os.link("notes.txt", "the same notes.txt")
    with contextlib.closing(sqlite3.connect("runs.db")) as database:
        database.execute("create table runs (loss)")
    return tmp_path


def change_everything():
    import numpy as np
    import safetensors.torch

    torch.save({"w": torch.ones(2)}, "last.pt")
    safetensors.torch.save_file({"w": torch.ones(2)}, "model.safetensors")
    torch.jit.save(torch.jit.trace(torch.nn.Identity(), torch.ones(1)), "script.pt")
    np.save("scores", np.ones(2))
    shutil.rmtree("epoch-1")
    os.remove("old.pt")
    os.mkdir("old.pt")
    Path("link").write_text("through a link")
    Path("notes.txt").write_text("one name")
    Path("the same notes.txt").write_text("the other name")
    os.chmod("notes.txt", 0o644)
    os.rename("run", "run.old")
    os.symlink("epoch-2", "run")
    Path("run/log").write_text("through a link that was a folder")
    os.makedirs("epoch-3.tmp/deep")
    torch.save(1, Path("epoch-3.tmp/deep/é.pt"))
    os.rename("epoch-3.tmp", "epoch-3")
    os.symlink("epoch-3", "latest.tmp")
    os.replace("latest.tmp", "latest")
    with sqlite3.connect("runs.db") as database:
        database.execute("insert into runs values (1)")


def test_every_run_starts_from_the_same_files_and_they_are_all_put_back(project):
    before = everything(project)

    def job(rank):
        assert everything(project) == before
        Job()(rank)
        with open("history.csv", "a") as history:  # on all ranks at once
            history.write("1,0.5\n")
        if rank == 0:
            change_everything()

    run = ddplab.compare(job, 3)
    assert run.comparison == "agrees" and "undo" not in str(run)
    assert everything(project) == before


def test_a_job_that_fails_is_undone_too(project):
    before = everything(project)

    def job(rank):
        if rank == 0:
            change_everything()
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    assert ddplab.compare(job, check=False).status == "failed"
    assert everything(project) == before


def test_what_another_program_changed_is_reported_and_not_deleted(project, capsys):
    def job(rank):
        Job()(rank)
        if rank == 0:
            os.makedirs("../new", exist_ok=True)
            os.system("rm -f old.pt; echo 1 >> epoch-1/deep/b; touch ../new/theirs")

    (note,) = (note for note in ddplab.compare(job).notes if "could not undo" in note)
    assert "../new, epoch-1/deep/b and old.pt" in note and note in capsys.readouterr().err
    assert (project / "new" / "theirs").exists()


def test_a_file_that_cannot_be_put_back_keeps_its_backup(project):
    def job(rank):
        if rank == 0:
            os.remove("old.pt")
            os.system("mkdir -p old.pt/in-the-way")
        raise KeyError

    (note,) = (n for n in ddplab.compare(job, check=False).notes if "could not restore" in n)
    backup = Path(note.rpartition(" as ")[2].removesuffix("."))
    assert backup.read_text() == "old.pt"
    shutil.rmtree(backup.parent.parent)


def test_a_file_without_room_for_its_backup_is_not_changed(project):
    Path("large.pt").write_bytes(bytes(5_000_000))

    def job(rank):
        import resource

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        os.remove("large.pt")

    assert "could not make a backup" in str(ddplab.compare(job, check=False))
    assert Path("large.pt").stat().st_size == 5_000_000


def test_a_downloaded_model_stays(project, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "cache/torch")
    model = Path("cache/torch/hub/checkpoints/model.pt")

    def job(rank):
        Job()(rank)
        if rank == 0 and not model.exists():
            write(model, f"downloaded on {dist.get_world_size()} ranks")
        if rank == 0:
            model.read_text()

    run = ddplab.compare(job)
    assert run.comparison == "agrees" and "undo" not in str(run)
    assert model.read_text() == "downloaded on 2 ranks"


SCRIPT = """
    import os, shutil, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        torch.save(1, "last.pt")
        shutil.rmtree("epoch-1")
        print("changed")
    while True:
        open("history.csv", "a").write("more")
        time.sleep(0.01)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGKILL"])
def test_a_signal_leaves_the_files_as_they_were_and_no_temporary_folder(name, project, no_ghosts):
    script, number = write(project / "train.py", SCRIPT), signal.Signals[name]
    before = everything(project)
    command = [sys.executable, "-m", "ddplab", "compare", "-n", "2", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert "changed" in process.stdout.readline()
        process.send_signal(number)
        process.communicate()
    assert process.returncode == (130 if name == "SIGINT" else -number)
    if name == "SIGKILL":  # Then the process that owns the ranks does the work, a moment later.
        wait_until(lambda: leftovers(no_ghosts) == [])
    assert everything(project) == before and leftovers(no_ghosts) == []
