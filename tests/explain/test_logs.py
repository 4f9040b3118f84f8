"""The watchdog's lines, and logs as people save them."""

import bz2
import gzip
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

import ddplab
from ddplab._cli import main
from ddplab._logs import reading
from tests.explain.samples import both, signal, stack, status, timeout, torchrun, traceback

OLD = (
    "[E ProcessGroupNCCL.cpp:566] [Rank 1] Watchdog caught collective operation timeout: "
    "WorkNCCL(OpType=BROADCAST, Timeout(ms)=1800000) ran for 1800412 milliseconds.\n"
)
CLEAN = "epoch 3\n" + timeout(0, op="_ALLGATHER_BASE") + timeout(1) + status(1, 90) + timeout(3)


@pytest.mark.parametrize(
    ("log", "said"),
    [
        (
            CLEAN,
            "ranks 1 and 3 timed out in all_reduce, call 88; "
            "rank 0 is in another call, all_gather; rank 2 has no watchdog line.",
        ),
        (both(0) + both(1) + both(2, 87), "rank 2 is behind, in all_reduce, call 87."),
        (timeout(0) + timeout(1, 5), "rank 1 in all_reduce, call 5, perhaps of another group."),
        (timeout(0) + timeout(1, size=7), "rank 1 has a different size, 7 elements."),
        (
            timeout(0) + timeout(1).partition("24, NumelOut")[0],
            "1 timed out in all_reduce, call 88.",
        ),
        (timeout(0, size=1), "call 88, which has one element and may be a barrier."),
        (timeout(0, 5, "SEND") + timeout(1, 5, "RECV"), "send, call 5; rank 1 in recv, call 5."),
        (OLD, "rank 1 timed out in broadcast; rank 0 has no watchdog line."),
        ("world_size=64\n" + timeout(0), "ranks 1-63 have no watchdog line."),
        ("Starting with 2 processes\n" + timeout(0), "rank 1 has no watchdog line."),
        ("Starting with 50000 samples\n" + timeout(0), "rank 0 timed out in all_reduce, call 88."),
        (timeout(0, op="ALLGATHER", size=3, out=9), "ranks 1 and 2 have no watchdog line."),
        (
            both(0, group="1") + both(1, 5, group="2", member=0),
            "numbers its calls separately; rank 0 timed out in all_reduce, call 88; "
            "rank 1 timed out in all_reduce, call 5.",
        ),
        (  # No group is named, but both are rank 0 of their group, so there must be two groups.
            timeout(0) + timeout(1, op="BROADCAST", member=0),
            "call 88; rank 1 timed out in broadcast, call 88.",
        ),
        (both(0) + signal(1, 87, 87), "rank 1 is behind, and never made that call."),
        (timeout(0) + signal(1, 87, 87), "rank 1 is behind, and never made that call."),
        (both(0) + signal(1, 88, 87), "rank 1 has a call pending too."),
        (both(0) + signal(1, 88, 88), "rank 1 got past call 88."),
        (both(0, group="3") + signal(1, 87, 87), "rank 1 reports no timeout of its own."),
        (timeout(0) + signal(1, 4, 4), "rank 1 reports no timeout of its own."),
        (
            signal(0, 6, 6, "this local rank"),
            "0 timed out, in a call that this text does not show.",
        ),
        (both(0) + signal(1, 9, 9, "this local rank"), "rank 1 timed out too."),
        (
            signal(1, 6, 6) + signal(0, 7, 6),
            "1 has made fewer calls in the default group than others.",
        ),
    ],
)
def test_what_the_watchdog_tells(log, said):
    run = ddplab.explain(text=log)
    (finding,) = run.findings
    assert run.status == "timeout" and finding.message.endswith(said)
    assert "cannot tell which line" in finding.why


def test_the_failed_collectives_stack_names_the_line():
    (finding,) = ddplab.explain(text=both(0, size=1) + stack(0, "barrier")).findings
    assert finding.message == "rank 0 timed out in barrier, call 88 (line 57 of score.py)."
    assert [frame.line for frame in finding.sites[0].stack] == [57, 190]
    assert "cannot tell" not in finding.why


def test_each_rank_keeps_its_own_stack():
    (finding,) = ddplab.explain(text=both(0) + both(1) + stack(1, line=9) + stack(0)).findings
    assert "on different lines" in finding.message
    assert {site.ranks[0]: site.stack[0].line for site in finding.sites} == {0: 57, 1: 9}


def test_the_table_has_number_operation_and_size():
    assert "timed out in all_reduce  call 88, 1,024 elements, queued 90 and completed 87" in str(
        ddplab.explain(text=CLEAN)
    )


def each_line(prefix, end="\n"):
    return "".join(prefix + line + end for line in CLEAN.splitlines()).encode()


@pytest.mark.parametrize(
    "saved",
    [
        each_line(" 7: "),
        each_line("2026-03-12T09:15:02Z [default0]:"),
        each_line("\x1b[31m", "\x1b[0m\r\n"),
        each_line(" 41%|████      | 41/100 [00:12<00:17]\r 42%|██ | "),
        each_line("", ""),
        CLEAN.replace("Watchdog", "\x1b[1mWatchdog\x1b[0m").encode("utf-8-sig"),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        CLEAN.replace(", NumelIn", ",\n    NumelIn").replace(" WorkNCCL", "\nWorkNCCL").encode(),
        CLEAN.replace("OpType", "OpTy\npe").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        b"caf\xe9\n" + CLEAN.encode() + b"  what():  " + timeout(1).partition("] ")[2].encode(),
        b"x" * ((1 << 20) - 200) + CLEAN.encode(),
    ],
    ids=range(13),
)
def test_a_log_as_people_save_it_gives_the_clean_result(saved, tmp_path):
    (tmp_path / "job.log").write_bytes(saved)
    clean = ddplab.explain(text=CLEAN)
    assert ddplab.explain(tmp_path / "job.log").findings == clean.findings
    piped = CliRunner().invoke(main, ["explain", "-"], input=saved)
    assert (piped.exit_code, piped.output) == (1, f"{clean}\n")


def test_a_jobs_folder_may_hold_other_files(tmp_path):
    (tmp_path / "node0.log").write_text(timeout(0))
    (tmp_path / "node1.log").write_text(timeout(1))
    (tmp_path / "config.json").write_text('{"format": "parquet", "version": 2}')
    (tmp_path / "vocabulary.pkl").write_bytes(b"\x80\x04}.")
    assert ddplab.explain(tmp_path).findings[0].message.startswith("ranks 0 and 1 timed out")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_weights_are_not_read_as_a_log(dtype, tmp_path):
    torch.manual_seed(0)
    weights = {f"layer.{n}.weight": (torch.randn(200) * 30).to(dtype) for n in range(2000)}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    safetensors.torch.save_file({"w": torch.zeros(100_000)}, tmp_path / "zeros.safetensors")
    torch.save(weights, tmp_path / "model.pt")
    torch.save(weights, tmp_path / "model.bin", _use_new_zipfile_serialization=False)
    np.save(tmp_path / "model.npy", torch.randn(1000).numpy())
    with pytest.raises(ValueError) as raised:
        ddplab.explain(tmp_path)
    assert str(raised.value).count("is not a text file") == 5

    damaged = bytes(range(256)) * 1000 + b"\n" + CLEAN.encode() + b"epoch 4\n" * 10_000
    (tmp_path / "job.log").write_bytes(damaged)
    assert ddplab.explain(tmp_path).findings == ddplab.explain(text=CLEAN).findings


def test_nothing_recognisable_is_bad_input():
    result = CliRunner().invoke(main, ["explain", "-"], input="epoch 1\nloss 0.3\n")
    assert result.exit_code == 2 and "nothing that ddplab recognises" in result.output


def test_a_large_log_is_streamed(tmp_path):
    (tmp_path / "job.log").write_text("step 1 loss 0.25\n" * 700_000 + CLEAN)
    tracemalloc.start()
    findings = ddplab.explain(tmp_path / "job.log").findings
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert findings == ddplab.explain(text=CLEAN).findings and peak < 6_000_000


def test_it_does_not_matter_where_a_window_ends(monkeypatch):
    log = traceback("KeyError: 'boxes'") + both(0) + stack(0) + torchrun((1, 1))
    whole = ddplab.explain(text=log).findings
    monkeypatch.setattr(reading, "_CHUNK", 50)
    monkeypatch.setattr(reading, "_MARGIN", 1500)
    assert len(whole) == 2
    for padding in range(0, 1500, 97):
        assert ddplab.explain(text="\n" * padding + log + "\n" * 4000).findings == whole


@pytest.mark.parametrize("piece", ["[PG ", "a.", "File ", "Error "])
def test_one_long_line_of_repeats_is_read(piece):
    """A regular expression that scanned from each repeat to the line's end would take minutes."""
    log = "NCCL Error " + piece * (600_000 if piece == "[PG " else 30_000) + "\n" + CLEAN
    assert ddplab.explain(text=log).findings == ddplab.explain(text=CLEAN).findings


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (gzip.compress(b"KeyError"), "is compressed"),
        (bz2.compress(b"KeyError", 1), "is compressed"),
    ],
    # Name the cases: gzip's bytes hold the time, and pytest's workers must agree on test names.
    ids=["empty", "gzip", "bzip2"],
)
def test_a_named_file_that_cannot_be_read_is_reported(tmp_path, content, said):
    (tmp_path / "a.log").write_text(CLEAN)
    (tmp_path / "b.log").write_bytes(content)
    run = ddplab.explain([tmp_path / "a.log", tmp_path / "b.log"])
    assert f"b.log was left out: it {said}" in " ".join(str(run).split())
    with pytest.raises(ValueError, match=f"b.log {said}"):
        ddplab.explain(tmp_path / "b.log")
