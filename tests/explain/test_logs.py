"""The watchdog lines are our own samples, in the formats of PyTorch's source and public reports."""

import tracemalloc

import pytest
from click.testing import CliRunner

import ddplab
from ddplab._cli import main
from ddplab._trace.known_errors import KNOWN_ERRORS

GLOG = "[rank{0}]:[E0312 09:15:02.120394857 ProcessGroupNCCL.cpp:629] "


def timeout(rank, number=88, op="ALLREDUCE", size=1024, member=None):
    return (
        f"{GLOG.format(rank)}[Rank {rank if member is None else member}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={number}, OpType={op}, NumelIn={size}, "
        f"NumelOut={size}, Timeout(ms)=600000) ran for 600{rank}1 milliseconds before timing out.\n"
    )


def status(rank, enqueued, group="0(default_pg)", member=None):
    return (
        f"{GLOG.format(rank)}[PG ID 0 PG GUID {group} Rank {rank if member is None else member}]  "
        f"failure detected by watchdog at work sequence id: 88 PG status: last enqueued work: "
        f"{enqueued}, last completed work: 87\n"
    )


HEARD = (
    f"{GLOG.format(2)}[PG ID 0 PG GUID 0(default_pg) Rank 2] Received a dump signal due to a "
    "collective timeout from rank 0. Last enqueued NCCL work: 87, last completed NCCL work: 87.\n"
)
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
        (timeout(0) + timeout(1) + timeout(2, 87), "rank 2 is behind, in all_reduce, call 87."),
        (timeout(0) + timeout(1, size=7), "rank 1 has another size, 7 elements."),
        (timeout(0) + timeout(1) + HEARD, "rank 2 is behind, and never made that call."),
        (OLD, "rank 1 timed out in broadcast; rank 0 has no watchdog line."),
        ("world_size=64\n" + timeout(0), "ranks 1-63 have no watchdog line."),
        (
            timeout(0) + status(0, 88, "1") + timeout(1, 5, member=0) + status(1, 5, "2", 0),
            "in 2 groups, whose numbers cannot be compared.",
        ),
    ],
)
def test_what_the_watchdog_tells(log, said):
    run = ddplab.explain(text=log)
    (finding,) = run.findings
    assert run.status == "timeout" and finding.message.endswith(said)
    assert "cannot tell" in finding.why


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
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        b"caf\xe9\n" + CLEAN.encode() + b"  what():  " + timeout(1).partition("] ")[2].encode(),
        b"x" * ((1 << 20) - 200) + CLEAN.encode(),
    ],
    ids=range(12),
)
def test_a_log_as_people_save_it_gives_the_clean_result(saved, tmp_path):
    (tmp_path / "job.log").write_bytes(saved)
    clean = ddplab.explain(text=CLEAN)
    assert ddplab.explain(tmp_path / "job.log").findings == clean.findings
    piped = CliRunner().invoke(main, ["explain", "-"], input=saved)
    assert (piped.exit_code, piped.output) == (1, f"{clean}\n")


IN_LOGS = [error for error in KNOWN_ERRORS if "logs" in error.holds_in]
ERRORS = [
    "AttributeError: Can't pickle local object 'metric.<locals>.wrapper'",
    "AttributeError: Can't get attribute 'train' on <module '__main__' (built-in)>",
    "RuntimeError: Tensors must be CUDA and dense",
    "RuntimeError: Expected all tensors to be on the same device, but found at least two",
    "RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with",
    "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
    "port: 29500, code: -98, name: EADDRINUSE, message: address already in use",
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
    "RuntimeError: Expected to have finished reduction in the prior iteration before",
    "what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 12 vs 8",
    "RuntimeError: [Rank 0]: Ranks 1, 2 failed to pass monitoredBarrier in 2000 ms",
    "RuntimeError: [unbound_buffer.cc:78] Timed out waiting 3000ms for recv operation to complete",
    "RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.2]:4242",
]


@pytest.mark.parametrize(("line", "known"), list(zip(ERRORS, IN_LOGS, strict=True)))
def test_each_known_error_comes_with_its_lesson(line, known):
    (finding,) = ddplab.explain(text=f"[rank3]: {line}").findings
    assert (finding.kind, finding.why, finding.sites[0].ranks) == ("known-error", known.why, [3])
    assert f"lesson {known.lesson}" in finding.fix


def test_a_cause_comes_before_the_timeouts_and_closed_connections_after_it():
    findings = ddplab.explain(text=f"{ERRORS[-1]}\n{CLEAN}{ERRORS[7]}").findings
    assert ["memory" in findings[0].message, "timed out" in findings[1].message] == [True, True]


def test_a_jobs_folder_may_hold_other_files(tmp_path):
    (tmp_path / "node0.log").write_text(timeout(0))
    (tmp_path / "node1.log").write_text(timeout(1))
    (tmp_path / "config.json").write_text('{"format": "parquet", "version": 2}')
    (tmp_path / "vocabulary.pkl").write_bytes(b"\x80\x04}.")
    assert ddplab.explain(tmp_path).findings[0].message.startswith("ranks 0 and 1 timed out")


def test_nothing_recognisable_is_bad_input():
    result = CliRunner().invoke(main, ["explain", "-"], input="epoch 1\nloss 0.3\n")
    assert result.exit_code == 2 and "nothing that ddplab recognises" in result.output


def test_a_large_log_is_streamed(tmp_path):
    (tmp_path / "job.log").write_text("step 1 loss 0.25\n" * 2_000_000 + CLEAN)
    tracemalloc.start()
    findings = ddplab.explain(tmp_path / "job.log").findings
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert findings == ddplab.explain(text=CLEAN).findings and peak < 10_000_000
