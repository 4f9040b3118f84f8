"""Arguments that differ, cycles of waits, and ranks that fail."""

import datetime
import threading
import time

import torch
import torch.distributed as dist

from tests.diagnose.faulty import case, one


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
def a_timeout_of_the_users_own_is_no_secondary_error(rank):
    if rank == 0:
        raise TimeoutError("the download timed out")  # blame
    dist.barrier()


@case("stalled", status="timeout", says="rank 1 is still running")
def the_programs_own_timeout_meets_a_slow_rank(rank):
    if rank == 1:
        time.sleep(600)  # blame
    dist.monitored_barrier(timeout=datetime.timedelta(seconds=0.5))
