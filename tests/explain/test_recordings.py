"""`ddplab explain` on the recording of a real torchrun job, also with damaged or missing files."""

import json
import re
import shutil
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

import ddplab
from ddplab._cli import main
from ddplab.course.helpers import on_loopback
from tests.helpers import free_port, python, record, wait_until, write

HANGS = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    for name in ["top" + "secret"] * 3:
        dist.all_reduce({name: torch.tensor([31337.0 + 1])}[name])
    if dist.get_rank() == 0:
        dist.all_gather([torch.ones(1)] * 3, torch.ones(1))
    dist.barrier()
"""
TORCHRUN = ["-m", "torch.distributed.run"]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Record a job that hangs on two torchrun nodes. Returns its folder, and the live diagnosis."""
    folder = tmp_path_factory.mktemp("job")
    write(folder / "train.py", HANGS)
    options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    program = ["-m", "ddplab", "record", "out", "train.py"]
    agents = [
        psutil.Popen(
            [
                sys.executable,
                *TORCHRUN,
                *options,
                f"--node-rank={n}",
                f"--nproc-per-node={2 - n}",
                *program,
            ],
            cwd=folder,
            env=on_loopback(),
            stderr=subprocess.DEVNULL,
        )
        for n in range(2)
    ]

    def all_wait():
        if len(list(folder.glob("out/*"))) == 3 and all(
            f.stat().st_size for f in folder.glob("out/*")
        ):
            run = ddplab.explain(folder / "out")
            return all(len(s.ids) == 5 for s in run._report.trace.ranks) and run

    try:
        live = wait_until(all_wait, 180)
    finally:
        family = [*agents, *(child for agent in agents for child in agent.children(recursive=True))]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                act(process)
        psutil.wait_procs(agents)
    return folder / "out", live


@pytest.fixture
def files(recording, tmp_path):
    return sorted(shutil.copytree(recording[0], tmp_path / "out").iterdir())


def edit(file, change):
    lines = [change(json.loads(line)) for line in file.read_text().splitlines()]
    file.write_text("".join(json.dumps(event) + "\n" for events in lines for event in events))


@pytest.mark.slow
def test_it_is_explained_while_it_hangs_and_after_it_was_killed(recording):
    folder, live = recording
    assert live.status == "hung" and live.findings == ddplab.explain(folder).findings
    assert live.findings[0].message == "rank 0 waits in all_gather, which ranks 1 and 2 never call."
    assert live.timeline()._repr_png_()


def test_it_holds_no_values_and_no_strings(files):
    text = "".join(file.read_text() for file in files)
    assert "topsecret" not in text and "31338.0" not in text and '"<module>:name":"#' in text


def test_a_cut_off_line_and_a_missing_file(files):
    files[1].write_bytes(files[1].read_bytes() + b'["done",17')
    files[2].unlink()
    run = ddplab.explain(files[0].parent)
    assert run.status == "hung" and re.search(r"rank 2 +no file", str(run))
    files[0].write_bytes(files[0].read_bytes().rpartition(b'["begin"')[0] + b'["beg')
    run = ddplab.explain(files[0].parent)
    assert run.status == "unknown" and run.findings[0].message == (
        "rank 1 waits in barrier, rank 0 is behind the others and rank 2 has no file."
    )


def test_a_clock_that_is_an_hour_off(files, recording):
    edit(files[2], lambda event: [[v - 3600 if type(v) is float else v for v in event]])
    run = ddplab.explain(files[0].parent)
    began = [state.began[-1] for state in run._report.trace.ranks]
    assert run.findings == recording[1].findings and max(began) - min(began) < 600


def test_calls_that_all_returned_as_nccls_do(files):
    for file in files:  # On NCCL, a call returns even if it can never finish. Imitate that.
        file.write_text(file.read_text() + json.dumps(["done", 2e9, 0]) + "\n")
    run = ddplab.explain(files[0].parent)
    assert (run.status, run.findings[0].kind) == ("unknown", "only-some-ranks")
    assert run.findings[0].sites[0].stack[0].line == 6


def test_a_damaged_file_is_named(files):
    files[1].write_bytes(files[1].read_bytes().replace(b'["begin"', b"[oops", 1))
    with pytest.raises(ValueError, match=f"{files[1].name} is damaged"):
        ddplab.explain(files[0].parent)


@pytest.mark.slow
def test_after_a_restart_both_attempts_are_told(tmp_path):
    source = """
        import os, signal, time, torch, torch.distributed as dist
        restart = os.environ["TORCHELASTIC_RESTART_COUNT"]
        store = f"file://{os.getcwd()}/store{restart}"
        dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=2)
        dist.barrier()
        if restart == "0" and dist.get_rank() == 1:
            raise OSError("the disk is gone")
        dist.barrier()
    """
    write(tmp_path / "a.py", source)
    options = ["--max-restarts=1", "--nproc-per-node=2", f"--master-port={free_port()}"]
    done = python(*TORCHRUN, *options, "-m", "ddplab", "record", "out", "-m", "a", cwd=tmp_path)
    run = ddplab.explain(tmp_path / "out")
    assert (done.returncode, run.status) == (0, "ok"), done.stderr
    assert run.findings[0].message.startswith("before the last restart, rank 1 raised OSError")


def test_a_rank_that_vanished_is_blamed_not_its_peers(files):
    error = {"type": "RuntimeError", "message": "[/gloo/pair.cc:1] Connection closed by peer"}
    files[0].write_text("".join(files[0].read_text().splitlines(keepends=True)[:-3]))
    for file in files[1:]:
        events = [["done", 2e9, 0, True], ["raised", 2e9, error], ["finished", 2e9]]
        file.write_text(file.read_text() + "".join(json.dumps(event) + "\n" for event in events))
    assert (
        ddplab.explain(files[0].parent)
        .findings[0]
        .message.startswith("the recording of rank 0 stops")
    )


def test_the_command_writes_its_files_and_reads_a_saved_run(recording, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recording[1].save("saved.json")
    for path in (str(recording[0]), "saved.json"):
        result = CliRunner().invoke(main, ["explain", path, "--json", "r.json", "--html", "r.html"])
        assert result.exit_code == 1 and "Hung: rank 0 waits" in result.output
        assert json.loads((tmp_path / "r.json").read_text())["world_size"] == 3
        assert "http" not in re.sub(r'base64,[^"]*', "", (tmp_path / "r.html").read_text())


@pytest.mark.parametrize(
    "args", ["record out missing.py", "record out -m", "explain missing", "explain ."]
)
def test_bad_input(args, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, args.split())
    assert result.exit_code == 2 and len(result.output.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_kind_can_be_ignored(tmp_path):
    source = """
        init()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters())
        with model.no_sync():
            model(torch.randn(2) + rank).backward()
        optimizer.step()
    """
    record(tmp_path, source, ranks=2)
    out = str(tmp_path / "out")
    (finding,) = ddplab.explain(out).findings
    assert "were not averaged" in finding.why
    results = [
        CliRunner().invoke(main, ["explain", out, "--ignore", kind])
        for kind in ("same-data", finding.kind, "drift")
    ]
    assert [result.exit_code for result in results] == [1, 0, 2]
