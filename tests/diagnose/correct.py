"""Correct programs for three real ranks, each of which looks a little like a faulty one."""

import contextlib
import datetime
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def a_rank_is_slower_than_any_grace_period(rank):
    if rank != 0:
        dist.barrier()
    if rank == 0:
        time.sleep(4)
        dist.barrier()


@program
def each_trial_of_a_search_starts_with_the_same_order(rank):
    model, data = DDP(nn.Linear(1, 1)), torch.arange(12.0)[:, None]
    for rate in (0.001, 0.002):
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for batch in DataLoader(data, 2, sampler=DistributedSampler(data)):
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()


@program
def a_chain_waits_for_a_slow_head(rank):
    if rank == 0:
        time.sleep(0.5)
    else:
        dist.recv(torch.ones(1), rank - 1)
    if rank < 2:
        dist.send(torch.ones(1), rank + 1)
    dist.barrier()


def _cycle_that_a_thread_breaks(rank, daemon):
    def send_later():
        dist.send(torch.ones(1), (rank + 1) % 3, tag=1)
        time.sleep(0.5)
        dist.send(torch.ones(1), (rank + 1) % 3)

    thread = threading.Thread(target=send_later, daemon=daemon)
    thread.start()
    dist.recv(torch.ones(1), (rank - 1) % 3, tag=1)
    dist.recv(torch.ones(1), (rank - 1) % 3)
    thread.join()


@program
def a_thread_sends_late(rank):
    _cycle_that_a_thread_breaks(rank, daemon=False)


@program
def a_daemon_that_has_sent_before_sends_late(rank):
    _cycle_that_a_thread_breaks(rank, daemon=True)


@program
def a_server_receives_from_anyone(rank):
    for _ in range(3):
        if rank == 0:
            for _ in range(2):
                dist.send(torch.ones(1), dist.recv(torch.ones(2)))
        else:
            time.sleep(0.1 * rank)
            dist.send(torch.ones(2), 0)
            dist.recv(torch.ones(1), 0)


@program
def asynchronous_calls_on_two_groups_in_two_orders(rank):
    groups = [dist.new_group(), dist.new_group()][:: 1 if rank else -1]
    pending = [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in groups]
    time.sleep(0.2 * rank)
    for work in pending:
        work.wait()


@program
def a_group_that_only_its_members_make(rank):
    if rank < 2:
        dist.barrier(dist.new_group([0, 1], use_local_synchronization=True))
    dist.barrier()


@program
def a_root_in_a_subgroup(rank):
    tail = dist.new_group([1, 2])
    if rank > 0:
        dist.broadcast(torch.ones(1), src=2, group=tail)
        (dist.send if rank == 1 else dist.recv)(torch.ones(1), 3 - rank, group=tail)


@program
def shapes_that_hold_the_same_elements_in_the_same_order(rank):
    dist.all_reduce(torch.ones([(), (1,), (1, 1)][rank]))
    dist.broadcast(torch.ones([(2, 3), (6,), (1, 2, 3)][rank]), src=0)


@program
def two_spellings_of_all_gather(rank):
    if rank == 0:
        dist.all_gather(list(torch.ones(3, 1)), torch.ones(1))
    else:
        dist.all_gather_into_tensor(torch.ones(3), torch.ones(1))


@program
def all_to_all_with_uneven_splits(rank):
    dist.all_to_all_single(torch.ones(3 * rank, 2), torch.ones(3, 2), [rank] * 3, [0, 1, 2])


@program
def a_refused_call_is_caught(rank):
    if rank == 0:
        with contextlib.suppress(RuntimeError, ValueError):
            dist.all_gather([torch.ones(1)], torch.ones(1))
    dist.barrier()


@program
def a_rank_joins_in_from_an_except_block(rank):
    try:
        loss = torch.tensor(1 / rank)
    except ZeroDivisionError:
        dist.all_reduce(torch.tensor(0.0))
    else:
        dist.all_reduce(loss)


@program
def a_wait_with_its_own_timeout_is_handled(rank):
    first, second = dist.new_group(), dist.new_group()
    if rank == 0:
        work = dist.barrier(first, async_op=True)
        with contextlib.suppress(RuntimeError):
            work.wait(datetime.timedelta(seconds=0.5))
        dist.barrier(second)
        work.wait()
    else:
        dist.barrier(second)
        dist.barrier(first)


@program
def join_with_uneven_inputs_and_unused_parameters(rank):
    model = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), find_unused_parameters=True)
    for _ in range(2):
        with model.join():
            for _ in range(1 + 2 * rank):
                time.sleep(0.05)
                model(torch.randn(3, 2)).sum().backward()


@program
def accumulation_with_a_hook_and_checkpointing(rank):
    class Net(nn.Linear):
        def forward(self, batch):
            return checkpoint(super().forward, batch, use_reentrant=True)

    model = DDP(Net(2, 2))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    for step in range(6):
        time.sleep(0.05 * rank)
        with model.no_sync() if step % 2 == 0 else contextlib.nullcontext():
            model(torch.ones(2, requires_grad=True)).sum().backward()
