"""Groups with a timeout of their own, groups that torch misnames, and worlds that are made anew."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ddplab
from tests.helpers import record


def test_a_timeout_of_the_programs_own_is_no_hang():
    def program(rank):
        probe = dist.new_group(timeout=timedelta(seconds=2))
        if rank == 0:
            try:
                dist.all_reduce(torch.ones(1), group=probe)
            except RuntimeError:
                print("nobody answered")
        dist.barrier()

    run = ddplab.launch(program)
    run.assert_clean()
    assert "nobody answered" in run.outputs[0].splitlines()  # Torch 2.9 prints lines of its own.
    assert run.notes[0].startswith("rank 0 got an error from all_reduce")


def test_such_a_timeout_that_ends_the_rank_is_explained():
    def program(rank):
        probe = dist.new_group(timeout=timedelta(seconds=2))
        if rank == 0:
            dist.all_reduce(torch.ones(1), group=probe)
        dist.barrier()

    run = ddplab.launch(program, check=False)
    assert (run.status, run.findings[0].kind) == ("hung", "only-some-ranks")


def without_rank_zero(rank, folder, stray):
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        return None
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank - 1, world_size=2)
    dist.all_reduce(total := torch.tensor(rank))
    if stray and rank == 2:
        dist.all_reduce(total)
    dist.barrier()
    return total.item()


def test_the_others_go_on_in_a_world_that_is_numbered_anew(tmp_path):
    run = ddplab.launch(without_rank_zero, 3, args=(tmp_path, False))
    assert (run.results, run.findings) == ([None, 3, 3], [])


def test_a_bug_in_that_world_is_reported_with_the_first_numbers(tmp_path):
    run = ddplab.launch(without_rank_zero, 3, args=(tmp_path, True), check=False)
    assert (run.status, run.findings[0].parted.ranks) == ("hung", [2])
    assert run.findings[0].message.endswith("Rank 1 did not.")


@pytest.mark.slow
def test_a_recording_of_such_a_job_accuses_nobody(tmp_path):
    source = """
        init()
        dist.barrier()
        dist.destroy_process_group()
        if rank:
            store = dist.FileStore("second", 2)
            dist.init_process_group("gloo", store=store, rank=rank - 1, world_size=2)
            dist.all_reduce(torch.ones(1))
    """
    assert [done.returncode for done in record(tmp_path, source, ranks=3)] == [0, 0, 0]
    ddplab.explain(tmp_path / "out").assert_clean()


@pytest.mark.parametrize("is_member_only", [False, True])
def test_a_local_group_after_an_uneven_one_does_not_blame_the_outsider(is_member_only):
    def program(rank):
        dist.new_group([0])
        if rank < 2 or not is_member_only:
            dist.new_group([0, 1], use_local_synchronization=True)
        dist.barrier()

    run = ddplab.launch(program, 3, check=False)
    if torch.__version__ >= "2.14":  # These versions name such a group alike on all ranks.
        run.assert_clean()
        return
    (finding,) = run.findings
    assert finding.message.startswith("ranks 0 and 1 create the group of ranks 0 and 1")
    assert "use_local_synchronization" in finding.fix and "rank 2" not in finding.message


@pytest.mark.parametrize(("op", "peer"), [("send", 2), ("recv", 3), ("isend", -1)])
def test_a_message_to_or_from_no_rank_is_refused(op, peer):
    def job(rank):
        if rank == 0:
            getattr(dist, op)(torch.ones(1), peer)

    run = ddplab.launch(job, 2, check=False, deadline=60)
    assert run.status == "failed"
    assert f"names rank {peer}, but the ranks go from 0 to 1" in run.findings[0].message


def test_a_collective_of_ones_own_under_join_is_what_has_to_move():
    def job(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        with model.join():
            for _ in range([3, 2, 4][rank]):
                model(torch.ones(2)).sum().backward()
                dist.all_reduce(torch.ones(1))

    fixes = [finding.fix for finding in ddplab.launch(job, 3, check=False).findings]
    assert "`join()` stands in only for DDP's own collectives. Take the all_reduce" in fixes[0]
