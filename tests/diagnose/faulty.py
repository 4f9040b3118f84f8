"""Faulty programs for real ranks. The line to blame ends in `# blame`."""

import datetime
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel as DDP

CASES = []


def case(kind, status="hung", ranks=2, says=""):
    def note(program):
        CASES.append((program, ranks, kind, status, says))
        return program

    return note


def one(size=1):
    return torch.ones(size)


def average(value):
    dist.all_reduce(value)
    return value / dist.get_world_size()


@case("only-some-ranks", ranks=3, says="rank 0 waits in all_gather, which ranks 1 and 2 never call")
def gather_on_rank_zero(rank):
    if rank == 0:
        dist.all_gather([one(), one(), one()], one())  # blame
    dist.barrier()


@case("only-some-ranks")
def extra_call_inside_the_loop(rank):
    for step in range(6):
        dist.all_reduce(one())
        if step == 3 and rank == 1:
            dist.barrier()  # blame


@case("only-some-ranks")
def validation_on_rank_zero_between_epochs(rank):
    model = DDP(nn.Linear(1, 1))
    for _ in range(2):
        for _ in range(3):
            model(one()).backward()
        if rank == 0:
            dist.all_gather_object([None, None], 0.5)  # blame


@case("only-some-ranks", says="all_reduce")
def extra_call_that_pairs_up_and_hangs_much_later(rank):
    if rank == 0:
        dist.all_reduce(one())  # blame
    for _ in range(50):
        dist.all_reduce(one())
    dist.barrier()


@case("only-some-ranks")
def extra_call_through_a_helper_that_all_ranks_use(rank):
    for step in range(4):
        average(one())
        if rank == 0 and step == 1:
            average(one())  # blame


@case("only-some-ranks")
def extra_call_after_a_harmless_branch(rank):
    if rank == 0:
        dist.all_reduce(one())
    else:
        dist.all_reduce(one() * 0)
    if rank == 1:
        dist.all_reduce(one())  # blame
    for _ in range(3):
        dist.all_reduce(one())


@case("only-some-ranks", status="failed")
def extra_call_that_aborts_against_the_gradients(rank):
    model = DDP(nn.Linear(20, 1))
    for step in range(4):
        model(one(20)).backward()
        if rank == 0 and step == 2:
            dist.all_reduce(one())  # blame


@case("only-some-ranks", says="buffer broadcast in DDP's forward()")
def forward_on_one_rank(rank):
    model = DDP(nn.BatchNorm1d(2))
    if rank == 0:
        model(torch.ones(2, 2))  # blame
    dist.barrier()


@case("only-some-ranks", ranks=3)
def subgroup_call_that_a_member_skips(rank):
    pair = dist.new_group([0, 1])
    if rank == 0:
        dist.all_reduce(one(), group=pair)  # blame
    dist.barrier()


@case("only-some-ranks", ranks=3, says="the group of ranks 0 and 1")
def group_made_by_one_rank(rank):
    if rank == 0:
        dist.new_group([0, 1])  # blame
    dist.barrier()


@case("only-some-ranks", ranks=3)
def groups_made_by_their_members_only(rank):
    for members in ([0, 1], [1, 2]):
        if rank in members:
            dist.new_group(members)  # blame
    dist.barrier()


@case("only-some-ranks", says="finished without a send")
def receive_that_nobody_answers(rank):
    if rank == 0:
        dist.recv(one(), 1)  # blame


@case("only-some-ranks", ranks=3)
def receive_from_anyone_that_nobody_answers(rank):
    if rank == 0:
        dist.recv(one())  # blame


@case("only-some-ranks")
def waiting_on_a_future(rank):
    if rank == 0:
        future = dist.all_reduce(one(), async_op=True).get_future()  # blame
        future.then(lambda done: done.value()).wait()


@case("only-some-ranks")
def functional_collective_on_one_rank(rank):
    if rank == 0:
        total = functional.all_reduce(one(), "sum", dist.group.WORLD)  # blame
        print(total + 1)


@case("only-some-ranks")
def an_idle_thread_does_not_hide_a_mismatch(rank):
    threading.Thread(target=threading.Event().wait).start()
    if rank == 0:
        dist.all_reduce(one())  # blame
    dist.barrier()


@case("only-some-ranks", ranks=3)
def two_ranks_are_stuck_while_a_third_works_on(rank):
    if rank == 2:
        time.sleep(600)
    if rank == 0:
        dist.all_reduce(one())  # blame
    dist.barrier()


@case("only-some-ranks", status="failed")
def a_rank_leaves_without_a_word(rank):
    if rank == 1:
        os._exit(0)
    dist.all_reduce(one())  # blame


@case("uneven-steps", ranks=3, says="twice, rank 2 once")
def five_samples_on_three_ranks(rank):
    for _ in range(5)[rank::3]:
        dist.all_gather_object([None] * 3, rank)  # blame


@case("uneven-steps", says="4 times, rank 0 3 times")
def uneven_batches_with_several_buckets(rank):
    model = DDP(nn.Sequential(*(nn.Linear(600, 600) for _ in range(3))), bucket_cap_mb=1)
    for _ in range(2):
        for _ in range(3 + rank):
            model(one(600)).sum().backward()  # blame
        dist.barrier()


@case("uneven-steps")
def early_stop_and_then_a_gather_on_rank_zero(rank):
    for step in range(5):
        dist.all_reduce(one())  # blame
        if rank == 0 and step == 2:
            break
    if rank == 0:
        dist.barrier()


@case("uneven-steps")
def uneven_loop_that_pairs_with_the_call_after_it(rank):
    for _ in range(2 + rank):
        dist.all_reduce(one())  # blame
    dist.all_reduce(one())
    dist.barrier()


@case("uneven-steps")
def a_step_skipped_among_calls_of_one_shape(rank):
    for step in range(6):
        dist.all_reduce(one())
        if (rank, step) == (1, 2):
            continue
        dist.all_reduce(one())  # blame
    dist.barrier()


@case("uneven-steps", ranks=3)
def uneven_loop_in_a_subgroup(rank):
    pair = dist.new_group([0, 1])
    for _ in range([2, 3, 0][rank]):
        dist.all_reduce(one(), group=pair)  # blame
    dist.barrier()


@case("uneven-steps")
def more_receives_than_sends(rank):
    for _ in range(2 + rank):
        (dist.recv if rank else dist.send)(one(), 1 - rank)  # blame


@case("uneven-steps")
def exit_with_status_zero_in_the_loop(rank):
    for step in range(4):
        dist.all_reduce(one())  # blame
        if (rank, step) == (0, 1):
            sys.exit(0)


@case("different-arguments", status="failed", says="float32[3] on rank 0 and float32[2] on rank 1")
def gather_of_different_lengths(rank):
    mine = one(3 - rank)
    dist.all_gather([mine.clone(), mine.clone()], mine)  # blame


@case("different-arguments", status="failed")
def gather_that_torch_refuses_on_the_short_rank(rank):
    dist.all_gather([one(3), one(3)], one(3 - rank))  # blame


@case("different-arguments")
def empty_tensor_on_one_rank(rank):
    dist.all_reduce(one(rank))  # blame
    dist.barrier()


@case("different-arguments", status="ok", says="float32[2, 3]")
def transposed_shapes(rank):
    dist.all_reduce(torch.ones(2 + rank, 3 - rank))  # blame


@case("different-arguments", status="ok", says="SUM on rank 0 and MAX on rank 1")
def different_reduce_ops(rank):
    dist.all_reduce(one(), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])  # blame


@case("different-arguments", says="different roots")
def everyone_is_the_root(rank):
    dist.broadcast(one(), src=rank)  # blame


@case("different-arguments", status="ok")
def zeros_of_another_dtype_from_another_branch(rank):
    if rank == 0:
        dist.all_reduce(torch.zeros(1, dtype=torch.int32))  # blame
        return
    dist.all_reduce(one())


@case("different-arguments", status="ok", says="a send and its receive")
def receive_into_a_longer_buffer(rank):
    (dist.recv if rank else dist.send)(one(2 + rank), 1 - rank)  # blame


@case("different-arguments", status="failed", says="different sizes")
def all_to_all_with_splits_that_disagree(rank):
    dist.all_to_all_single(one(2), one(4), [1, 1], [2, 2] if rank else [1, 3])  # blame


@case("different-arguments")
def a_silent_mismatch_comes_before_a_hang(rank):
    dist.all_reduce(one().to([torch.int32, torch.float32][rank]))  # blame
    if rank == 0:
        dist.barrier()


@case("wait-cycle", ranks=3, says="rank 0 waits in send for rank 1, which waits in send for rank 2")
def everyone_sends_first(rank):
    dist.send(one(), (rank + 1) % 3)  # blame
    dist.recv(one(), (rank - 1) % 3)


@case("wait-cycle")
def tags_differ(rank):
    (dist.recv if rank else dist.send)(one(), 1 - rank, tag=rank)  # blame


@case("wait-cycle")
def two_groups_in_two_orders(rank):
    first, second = dist.new_group(), dist.new_group()
    if rank == 0:
        dist.barrier(first)  # blame
        dist.barrier(second)
    else:
        dist.barrier(second)
        dist.barrier(first)


@case("wait-cycle")
def a_cycle_is_certain_once_the_thread_has_ended(rank):
    threading.Thread(target=time.sleep, args=[0.5]).start()
    dist.irecv(one(), 1 - rank).wait()  # blame


@case("rank-failed", says="raised KeyError")
def barrier_in_finally(rank):
    try:
        {0: "cat"}[rank]  # blame
        dist.all_reduce(one())
    finally:
        dist.barrier()


@case("rank-failed", status="failed", ranks=3, says="ranks 0, 1 and 2 raised ValueError")
def every_rank_raises(rank):
    raise ValueError(rank)  # blame


@case("rank-failed", status="failed", says="TimeoutError")
def a_timeout_of_the_users_own_is_no_fallout(rank):
    if rank == 0:
        raise TimeoutError("the download timed out")  # blame
    dist.barrier()


@case("stalled", status="timeout", says="rank 1 is still running")
def the_programs_own_timeout_meets_a_slow_rank(rank):
    if rank == 1:
        time.sleep(600)  # blame
    dist.monitored_barrier(timeout=datetime.timedelta(seconds=0.5))
