"""A report names the line where the ranks diverged, and its fix depends on who made the call."""

import atexit
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddplab
from ddplab import broken
from ddplab._diagnose.messages import GUESS
from tests.helpers import as_html, line_of, record


def first_finding(program, ranks=2, **options):
    return ddplab.launch(program, ranks, check=False, **options).findings[0]


def skips_a_batch(rank):
    model = DDP(nn.Linear(1, 1))
    for epoch in range(2):
        for step in range(100):
            loss = model(torch.ones(1))
            if rank == 0:
                print(loss.shape)
            if (rank, epoch, step) == (1, 1, 37):
                continue
            loss.backward()
        dist.barrier()


def test_the_branch_its_step_and_its_excerpt():
    run = ddplab.launch(skips_a_batch, 3, check=False)
    finding, line = run.findings[0], line_of(skips_a_batch, "(1, 1, 37)")
    assert str(run).startswith(
        f"Hung: at step 138, rank 1 took the branch on line {line} of test_divergence.py and "
        "skipped backward(). Ranks"
    )
    parted = finding.parted
    assert (parted.file, parted.line, parted.ranks, parted.step) == (__file__, line, [1], 138)
    assert finding.excerpt.sides == [[0, 2], [1]]
    assert {quoted.source.strip(): quoted.marks for quoted in finding.excerpt.lines} == {
        "if (rank, epoch, step) == (1, 1, 37):": ["ran", "ran"],
        "continue": ["", "ran"],
        "loss.backward()": ["here", ""],
        "dist.barrier()": ["", "later"],
    }
    assert "ranks diverge here" in str(run) and "ranks diverge here" in as_html(run)
    assert "all_reduce the condition" in finding.fix


def test_the_source_stays_text_in_a_page():
    def program(rank):
        if rank == 0:  # <script>
            dist.barrier()

    page = as_html(ddplab.launch(program, check=False))
    assert "&lt;script&gt;" in page and "<script>" not in page


def test_a_stack_is_shown_up_to_the_frame_that_diverged():
    def down(depth):
        if depth:
            return down(depth - 1)
        return dist.barrier()

    def program(rank):
        if rank == 0:
            down(6)

    run = ddplab.launch(program, check=False)
    assert run.findings[0].parted.line == line_of(program, "if rank")
    assert f"line {line_of(program, 'down(6)')}" in str(run)


def test_counts_are_measured():
    run = ddplab.launch(broken.get("streams_of_different_lengths"), 8, check=False)
    assert "pass 2 of the loop" in run.findings[0].message
    assert run.findings[0].message.endswith("left the loop after pass 1.")


def test_an_exception_that_skips_a_call():
    def program(rank):
        for step in range(4):
            try:
                value = torch.tensor(1 / (step + rank - 3))
                dist.all_reduce(value)
            except ZeroDivisionError:
                break
        dist.barrier()

    finding = first_finding(program)
    assert "rank 1 raised an exception" in finding.message
    assert (finding.parted.line, finding.parted.step) == (line_of(program, "value = "), 3)


def test_a_long_stretch_of_python_does_not_hide_a_later_divergence():
    def program(rank):
        total = 0
        for number in range(100_000):
            total += number
        dist.barrier()
        if rank == 1:
            dist.all_reduce(torch.ones(1))
        dist.barrier()

    assert first_finding(program).parted.line == line_of(program, "if rank")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["a long stretch", "a debugger"])
def test_where_lines_were_missed_the_report_says_that_it_guesses(way):
    def program(rank):
        if way == "a debugger":
            sys.settrace(lambda *_: None)
        for _ in range(100_000):
            pass
        if rank == 1:
            dist.all_reduce(torch.ones(1))
        dist.barrier()

    finding = first_finding(program)
    assert (finding.kind, finding.parted) == ("only-some-ranks", None) and GUESS in finding.why


@pytest.mark.slow
def test_a_recording_words_its_guess_as_one(tmp_path):
    record(tmp_path, "init()\nfor _ in range(2 + rank):\n    dist.barrier()", ranks=2)
    (finding,) = ddplab.explain(tmp_path / "out").findings
    assert (finding.kind, finding.parted) == ("uneven-steps", None) and GUESS in finding.why


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.rare = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, is_rare):
        x = self.common(x)
        if is_rare:
            x = self.rare(x)
        return x.sum()


def test_an_unused_parameter_comes_with_the_branch_as_an_observation():
    def program(rank):
        model = DDP(Expert())
        for step in range(4):
            model(torch.ones(4), (rank, step) != (1, 2)).backward()

    finding = first_finding(program)
    assert finding.parted.line == line_of(Expert.forward, "if is_rare")
    assert "Before that, only rank 0 took the branch" in finding.message + finding.why


@pytest.mark.parametrize("has_own_shard", [True, False])
def test_nobody_is_told_to_pad_or_move_a_call_of_fsdp(has_own_shard):
    def program(rank):
        from torch.distributed.fsdp import fully_shard

        model = Expert()
        if has_own_shard:
            fully_shard(model.rare)
        fully_shard(model)
        for step in range(4):
            model(torch.ones(4), (rank, step) != (1, 2)).backward()

    finding = first_finding(program)
    assert finding.parted.line == line_of(Expert.forward, "if is_rare")
    assert "every rank" in finding.fix
    assert not any(word in finding.fix for word in ("pad", "out of the loop", "join", "module("))


def test_a_sharded_model_that_generates_is_told_to_agree_on_the_loops_condition():
    def program(rank):
        from torch.distributed.fsdp import fully_shard

        model, tokens = fully_shard(nn.Sequential(fully_shard(nn.Linear(2, 2)))), []
        with torch.no_grad():
            while len(tokens) < 2 + rank:
                tokens.append(model(torch.ones(2)))
        dist.barrier()

    assert "all_reduce the loop's condition" in first_finding(program).fix


def test_an_error_over_an_unrelated_calls_answer_is_blamed_on_the_divergence():
    def program(rank):
        for _ in range(2 + rank):
            dist.all_gather_object([None, None], rank)
        DDP(nn.Linear(1, 1))

    (finding,) = ddplab.launch(program, check=False).findings
    assert (finding.kind, finding.parted.line) == ("uneven-steps", line_of(program, "for _"))


def test_models_that_do_differ_keep_ddps_error():
    def program(rank):
        if rank == 0:
            DDP(nn.Linear(1, 1))
        else:
            DDP(nn.Linear(1, 1, bias=False))

    assert "DDP expects same model" in first_finding(program).message


def returns_early(rank):
    if rank != 0:
        return
    dist.all_reduce(torch.ones(1))


def short_circuits(rank):
    _ = rank == 0 and dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize("guarded", [returns_early, short_circuits])
def test_a_call_that_is_under_no_if_is_not_told_to_leave_one(guarded):
    finding = first_finding(lambda rank: (guarded(rank), dist.barrier()))
    assert finding.fix.endswith(
        f"whichever path it takes on line {line_of(guarded, '= 0')} of test_divergence.py."
    )


def test_a_librarys_reduction_is_not_told_to_join():
    def program(rank):
        from lightning.fabric.utilities.distributed import _sync_ddp

        DDP(nn.Linear(1, 1))
        for _ in range(2 + rank):
            _sync_ddp(torch.ones(1), reduce_op="sum")

    finding = first_finding(program, timeout=120)
    assert finding.parted.line == line_of(program, "for _") and "join" not in finding.fix


@pytest.mark.parametrize("is_at_work", [True, False])
def test_a_missing_file_gets_the_hint_of_a_barrier_only_if_a_rank_is_at_work(tmp_path, is_at_work):
    def program(rank):
        if rank == 0:
            time.sleep(600) if is_at_work else dist.barrier()
        else:
            time.sleep(0 if is_at_work else 1)
            (tmp_path / "weights").read_bytes()

    finding = first_finding(program)
    assert "FileNotFoundError" in finding.message and ("barrier" in finding.fix) == is_at_work


def test_a_key_that_mentions_cuda_is_only_a_key():
    finding = first_finding(lambda rank: {}["use_cuda_graphs"])
    assert "KeyError" in finding.message and "GPU" not in finding.fix


def test_an_idle_thread_hides_the_proof_but_not_the_line():
    def program(rank):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        crew = dist.new_group()
        if rank == 1:
            dist.barrier(crew)
        dist.barrier()

    run = ddplab.launch(program, timeout=2, check=False)
    assert (run.status, run.findings[0].parted.line) == ("timeout", line_of(program, "if rank"))
    assert "Another thread is still running" in run.findings[1].why


def test_what_another_thread_goes_on_doing_does_not_excuse_a_call():
    def beat(group):
        while True:
            dist.barrier(group)
            time.sleep(0.02)

    def program(rank):
        threading.Thread(target=beat, args=[dist.new_group()], daemon=True).start()
        try:
            if rank == 0:
                dist.monitored_barrier(timeout=timedelta(seconds=0.2))
        finally:
            time.sleep(1)

    run = ddplab.launch(program, check=False)
    assert run.findings[0].parted.line == line_of(program, "if rank") and not run.notes


@pytest.mark.parametrize("farewell", ["at exit", "finally"])
def test_a_last_message_does_not_pass_for_going_on_after_an_error(farewell):
    def program(rank):
        if rank == 0 and farewell == "at exit":
            atexit.register(dist.send, torch.ones(1), 1)
        try:
            if rank == 0:
                dist.all_reduce(torch.ones(12))
            dist.all_reduce(torch.ones(1))
        finally:
            if rank == 0 and farewell == "finally":
                dist.send(torch.ones(1), 1)

    run = ddplab.launch(program, check=False)
    assert run.findings[0].parted.line == line_of(program, "if rank == 0:") and not run.notes


def test_a_rank_that_waits_for_a_handle_is_not_said_to_be_on_the_line_of_its_call():
    def program(rank):
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), async_op=True)
            work.wait()

    run = ddplab.launch(program, check=False)
    marks = {quoted.line: quoted.marks for quoted in run.findings[0].excerpt.lines}
    assert marks[line_of(program, "async_op")] == ["awaited", ""]
    assert "waits for the call that it started on the line" in str(
        run
    ) and "on the line now" not in str(run)
