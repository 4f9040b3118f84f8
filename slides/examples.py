"""Every piece of code on a slide. The build runs each, and so does tests/test_slides.py."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler

from ddplab import patterns

EXPECTED = {}  # by name: the world size, and the kind of the first finding
score, is_right = torch.ones(1), torch.tensor([1.0, 0, 0, 0, 0])
everyone = [torch.zeros(1) for _ in range(3)]
scores, labels = torch.arange(9.0), torch.arange(9) % 2


def example(finding=None, ranks=3):
    def note(program):
        EXPECTED[program.__name__] = ranks, finding
        return program

    return note


@example()
def hello(rank):
    mine = torch.tensor([1, 2, 3]) * 10**rank
    dist.all_reduce(mine)
    print(mine)


@example("only-some-ranks")
def trap(rank):
    if rank == 0:
        dist.all_gather(everyone, score)
        print(everyone)
    dist.barrier()


@example()
def trap_fixed(rank):
    dist.all_gather(everyone, score)
    if rank == 0:
        print(everyone)
    dist.barrier()


@example("wait-cycle")
def send_first(rank):
    right, left = (rank + 1) % 3, (rank - 1) % 3
    dist.send(score, right)
    dist.recv(torch.empty(1), left)


@example(ranks=2)
def training(rank):
    model = DDP(nn.Linear(4, 1))
    for _ in range(2):
        model(torch.randn(4)).backward()


@example("repeated-samples")
def padded(rank):
    sums = torch.zeros(2)  # hits, samples
    with torch.no_grad():
        for i in DistributedSampler(is_right, shuffle=False):
            sums += torch.tensor([is_right[i], 1])
    dist.all_reduce(sums)


@example("uneven-steps")
def unpadded(rank):
    for i in range(rank, 5, 3):
        dist.all_reduce(is_right[i])


@example()
def evaluation(rank):
    hits = torch.zeros(())
    for i in patterns.EvalSampler(is_right):
        hits += is_right[i]
    dist.all_reduce(hits)


@example("different-arguments", ranks=2)
def short_batch(rank):
    mine = torch.ones(4 if rank == 0 else 2)
    room = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(room, mine)


@example()
def metric(rank):
    metric = patterns.AveragePrecision()
    metric.update(scores[rank::3], labels[rank::3])  # local
    print(metric.compute())  # on every rank


@example("rank-failed", ranks=2)
def wrong_device(rank):
    gpus_only = dist.new_group(backend="cuda:gloo")
    error = torch.tensor(score.numpy().mean())
    dist.all_reduce(error, group=gpus_only)


@example("different-order", ranks=2)
def swapped(rank):
    logged = {"loss": 3.0, "accuracy": 0.5}
    for name in reversed(logged) if rank == 1 else logged:
        dist.all_reduce(torch.tensor(logged[name]))


@example("same-shuffle", ranks=2)
def no_set_epoch(rank):
    model, sampler = DDP(nn.Linear(1, 1)), DistributedSampler(scores)
    for _epoch in range(2):
        for i in sampler:
            model(scores[i, None]).backward()
