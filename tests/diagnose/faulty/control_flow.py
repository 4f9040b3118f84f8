"""Some ranks make a call that others do not, or make it more often."""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.diagnose.faulty import average, case, one


@case("only-some-ranks", ranks=3, says="and called all_gather. Ranks 1 and 2 did not.")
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


@case("only-some-ranks", says="called the model's forward()")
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


@case("only-some-ranks", ranks=3, says="called new_group. Ranks 1 and 2 did not.")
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


@case("only-some-ranks", says="rank 1 made no send to match")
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


@case("uneven-steps", ranks=3, says="Rank 2 left the loop after pass 1.")
def five_samples_on_three_ranks(rank):
    for _ in range(5)[rank::3]:
        dist.all_gather_object([None] * 3, rank)  # blame


@case("uneven-steps", says="rank 1 began pass 4")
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


@case("uneven-steps", ranks=3, says="Rank 2 left the loop after pass 1.")
def the_second_forward_is_the_first_to_make_a_call(rank):
    model = DDP(nn.Linear(1, 1))
    for sample in torch.ones(5, 1)[rank::3]:
        loss = model(sample)  # blame
        loss.backward()
    dist.barrier()


@case("uneven-steps", says="rank 0 began pass 3")
def uneven_loop_before_a_message(rank):
    for _ in range(3 - rank):
        dist.all_reduce(one())  # blame
    if rank == 0:
        dist.send(one(), 1)
    else:
        dist.recv(one(), 0)


@case("only-some-ranks")
def extra_call_before_a_harmless_branch(rank):
    if rank == 1:
        dist.all_reduce(one())  # blame
    if rank == 0:
        dist.all_reduce(one())
    else:
        dist.all_reduce(one() * 0)
