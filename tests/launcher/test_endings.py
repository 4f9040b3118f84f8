"""How a launch reports its ending, and its limits of time and size."""

import builtins
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ddplab
from tests.helpers import sources


def test_a_failure_raises_with_the_run_and_the_line(launch):
    def program(rank):
        if rank == 1:
            raise KeyError("cat")
        dist.barrier()

    with pytest.raises(ddplab.RunError, match="rank 1 raised KeyError") as caught:
        launch(program, 2)
    run = caught.value.run
    assert run.status == "failed"
    assert sources(run.findings[0]) == ['raise KeyError("cat")', "dist.barrier()"]
    assert 'raise KeyError("cat")' in run.outputs[1] and "_launcher" not in run.outputs[1]
    with pytest.raises(ddplab.RunError):
        _ = run.results


def test_a_traceback_is_shown_although_the_script_has_silenced_print():
    def program(rank):
        builtins.print = lambda *args, **kwargs: None
        raise KeyError("cat")

    assert "Traceback" in ddplab.launch(program, 1, check=False).outputs[0]


def test_a_finding_on_an_ok_run_is_shown_unless_ignored(launch, capsys):
    def program(rank):
        dist.all_reduce(torch.ones(1, dtype=[torch.int32, torch.float32][rank]))

    run = launch(program, 2)
    assert run.status == "ok" and "different dtypes" in capsys.readouterr().err
    with pytest.raises(ddplab.RunError, match="int32"):
        run.assert_clean()
    launch(program, 2, ignore=["different-arguments"]).assert_clean()
    assert capsys.readouterr().err == ""


def test_let_hang_shows_gloos_own_timeout(launch):
    def program(rank):
        if rank == 0:
            dist.all_reduce(torch.ones(1))

    run = launch(program, 2, let_hang=True, timeout=0.5, check=False)
    assert (run.status, [f.kind for f in run.findings]) == ("hung", ["only-some-ranks"])
    assert "Timed out waiting 500ms" in run.outputs[0]
    assert "own error, on rank 0: RuntimeError: Timed out waiting 500ms" in str(run)


@pytest.mark.parametrize("limit", [{"timeout": 1}, {"deadline": 2}], ids=["timeout", "deadline"])
def test_when_time_runs_out_each_rank_is_placed(launch, limit):
    def program(rank):
        if rank == 1:
            threading.Event().wait()
        dist.barrier()

    run = launch(program, 2, check=False, **limit)
    (finding,) = run.findings
    assert (run.status, finding.kind) == ("timeout", "stalled")
    assert sources(finding, 0) == ["dist.barrier()"]
    assert sources(finding, 1) == ["threading.Event().wait()"]
    assert f"raise the {next(iter(limit))}" in finding.fix


def test_the_timeout_counts_neither_start_up_nor_work(launch):
    class SlowToLoad:
        def __reduce__(self):
            return lambda: time.sleep(2 * int(os.environ["RANK"])), ()

    run = launch(lambda rank, _: time.sleep(1), 2, args=(SlowToLoad(),), timeout=0.5)
    assert run.status == "ok"


def test_32_ranks(no_ghosts):
    def program(rank):
        dist.all_reduce(total := torch.tensor(rank))
        if rank != 17:
            dist.barrier()
        print(total.item())

    run = ddplab.launch(program, 32, check=False, timeout=120)
    assert run.outputs[17] == "496\n"
    message = run.findings[0].message
    assert message.startswith("ranks 0-16 and 18-31 took the branch")
    assert message.endswith("and called barrier. Rank 17 did not.")
