"""Ranks that do not wait, stop or loop together."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddplab.broken._twin import fixes
from ddplab.patterns import Mean, ShardedStream, any_rank, in_step, on_rank_zero


def barrier_on_rank_zero(rank: int) -> float:
    """Symptom: everything hangs after the download.
    Cause: the barrier is indented into the `if`. The others go on to their next collective.
    Fix: every rank calls the barrier.
    """
    if rank == 0:
        print("downloading")
        dist.barrier()
    total = torch.arange(12.0)[rank :: dist.get_world_size()].sum()
    dist.all_reduce(total)
    return total.item()


@fixes(barrier_on_rank_zero, "hang")
def barrier_on_every_rank(rank: int) -> float:
    if rank == 0:
        print("downloading")
    dist.barrier()
    total = torch.arange(12.0)[rank :: dist.get_world_size()].sum()
    dist.all_reduce(total)
    return total.item()


def early_stop_on_one_rank(rank: int) -> int:
    """Symptom: training hangs in backward() when early stopping fires.
    Cause: rank 0 decides, and leaves the loop alone.
    Fix: share the decision, and stop together.
    """
    model = DistributedDataParallel(nn.Linear(1, 1))
    for epoch in range(5):
        model(torch.ones(1)).backward()
        should_stop = rank == 0 and epoch == 2
        if should_stop:
            break
    return epoch


@fixes(early_stop_on_one_rank, "hang")
def early_stop_together(rank: int) -> int:
    model = DistributedDataParallel(nn.Linear(1, 1))
    for epoch in range(5):
        model(torch.ones(1)).backward()
        should_stop = rank == 0 and epoch == 2
        if any_rank(should_stop):
            break
    return epoch


def metric_on_rank_zero_only(rank: int) -> bool:
    """Symptom: the other ranks raise KeyError when they look for the metric that they monitor.
    Cause: it was logged on rank 0 alone, but early stopping and checkpoints run everywhere.
    Fix: compute on rank 0, and share the result.
    """
    logged = {}
    if rank == 0:
        logged["val_map"] = 0.75
    return logged["val_map"] > 0.5


@fixes(metric_on_rank_zero_only, "error")
def metric_shared_by_rank_zero(rank: int) -> bool:
    logged = {}
    logged["val_map"] = on_rank_zero(lambda: 0.75)
    return logged["val_map"] > 0.5


def reduce_inside_eval_loop(rank: int) -> float:
    """Symptom: at the end of evaluation two ranks hang, while the third has finished.
    Cause: 5 samples on 3 ranks make loops of different lengths, with a collective inside.
    Fix: add up locally, and reduce once, after the loop.
    """
    total = torch.zeros(())
    for loss in torch.arange(5.0)[rank :: dist.get_world_size()]:
        dist.all_reduce(loss)
        total += loss
    return total.item()


@fixes(reduce_inside_eval_loop, "hang", sizes=(2, 3, 4, 6, 7, 8))
def reduce_after_eval_loop(rank: int) -> float:
    total = torch.zeros(())
    for loss in torch.arange(5.0)[rank :: dist.get_world_size()]:
        total += loss
    dist.all_reduce(total)
    return total.item()


def backward_at_test_time(rank: int) -> float:
    """Symptom: evaluation that needs gradients, for saliency say, hangs on its last samples.
    Cause: DDP's backward() is a collective, and unpadded shards differ in length.
    Fix: run forward and backward under no_sync().
    """
    torch.manual_seed(0)
    model, saliency = DistributedDataParallel(nn.Linear(1, 1)), Mean()
    for value in range(5)[rank :: dist.get_world_size()]:
        sample = torch.tensor([float(value)], requires_grad=True)
        model(sample).square().backward()
        saliency.update(sample.grad)
    return float(saliency.compute())


@fixes(backward_at_test_time, "hang", sizes=(2, 3, 4, 6, 7, 8))
def backward_without_sync(rank: int) -> float:
    torch.manual_seed(0)
    model, saliency = DistributedDataParallel(nn.Linear(1, 1)), Mean()
    for value in range(5)[rank :: dist.get_world_size()]:
        sample = torch.tensor([float(value)], requires_grad=True)
        with model.no_sync():
            model(sample).square().backward()
        saliency.update(sample.grad)
    return float(saliency.compute())


def streams_of_different_lengths(rank: int) -> object:
    """Symptom: training on an IterableDataset hangs at the end of the epoch.
    Cause: no sampler can even out a stream, so one rank has one batch more than the others.
    Fix: end all loops when the first stream ends, which leaves the others' last batch unread.
    """
    model = DistributedDataParallel(nn.Linear(1, 1))
    for batch in ShardedStream(torch.ones(13, 1)):
        model.zero_grad()
        model(batch).backward()
    return model.module.weight.grad


@fixes(streams_of_different_lengths, "hang")
def streams_in_step(rank: int) -> object:
    model = DistributedDataParallel(nn.Linear(1, 1))
    for batch in in_step(ShardedStream(torch.ones(13, 1))):
        model.zero_grad()
        model(batch).backward()
    return model.module.weight.grad


def everyone_sends_first(rank: int) -> float:
    """Symptom: a ring of ranks hangs in send.
    Cause: a send blocks until its peer receives, and no rank ever reaches its receive.
    Fix: start the send, receive, and only then wait for the send.
    """
    size = dist.get_world_size()
    passing = torch.arange(12.0)[rank::size].sum()
    total = passing.clone()
    for _ in range(size - 1):
        outgoing, passing = passing, torch.empty(())
        dist.send(outgoing, (rank + 1) % size)
        dist.recv(passing, (rank - 1) % size)
        total += passing
    return total.item()


@fixes(everyone_sends_first, "hang")
def send_and_receive_at_once(rank: int) -> float:
    size = dist.get_world_size()
    passing = torch.arange(12.0)[rank::size].sum()
    total = passing.clone()
    for _ in range(size - 1):
        outgoing, passing = passing, torch.empty(())
        sending = dist.isend(outgoing, (rank + 1) % size)
        dist.recv(passing, (rank - 1) % size)
        sending.wait()  # type: ignore[union-attr]
        total += passing
    return total.item()
