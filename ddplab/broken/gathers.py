"""Gathers that hang, abort, or bring back the wrong thing."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddplab.broken._twin import fixes
from ddplab.patterns import (
    all_gather_in_order,
    all_gather_padded,
    all_gather_ragged,
    all_gather_with_grad,
)


def gather_on_rank_zero(rank: int) -> None:
    """Symptom: rank 0 hangs in all_gather.
    Cause: only the rank that logs takes part in the gather.
    Fix: gather on every rank, and use the result on rank 0.
    """
    mine = torch.arange(12.0)[rank :: dist.get_world_size()].sum()
    everyone = [torch.zeros(()) for _ in range(dist.get_world_size())]
    if rank == 0:
        dist.all_gather(everyone, mine)
        print(sum(everyone))
    dist.barrier()


@fixes(gather_on_rank_zero, "hang")
def gather_on_every_rank(rank: int) -> None:
    mine = torch.arange(12.0)[rank :: dist.get_world_size()].sum()
    everyone = [torch.zeros(()) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, mine)
    if rank == 0:
        print(sum(everyone))
    dist.barrier()


def short_last_batch(rank: int) -> int:
    """Symptom: gloo aborts a rank. On NCCL the outcome is undefined.
    Cause: all_gather needs one shape on all ranks, and 13 scores do not divide evenly.
    Fix: gather the sizes, pad the tensors, gather them, and trim the padding off.
    """
    scores = torch.arange(13.0).tensor_split(dist.get_world_size())[rank]
    everyone = [torch.empty_like(scores) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, scores)
    return len(torch.cat(everyone))


@fixes(short_last_batch, "abort")
def short_last_batch_padded(rank: int) -> int:
    scores = torch.arange(13.0).tensor_split(dist.get_world_size())[rank]
    everyone = all_gather_padded(scores)
    return len(torch.cat(everyone))


def rank_without_data(rank: int) -> int:
    """Symptom: the ranks that have data hang.
    Cause: there are more ranks than samples, and a rank with nothing to add skips the gather.
    Fix: let that rank call the gather too, with an empty tensor.
    """
    scores = torch.arange(2.0)[rank :: dist.get_world_size()]
    if len(scores) > 0:
        scores = torch.cat(all_gather_ragged(scores))
    return len(scores)


@fixes(rank_without_data, "hang", sizes=(3, 4, 5, 6, 7, 8))
def rank_with_an_empty_tensor(rank: int) -> int:
    scores = torch.arange(2.0)[rank :: dist.get_world_size()]
    scores = torch.cat(all_gather_ragged(scores))
    return len(scores)


def padding_left_in(rank: int) -> float:
    """Symptom: the mean is too low.
    Cause: the zeros that made the shapes equal are averaged as if they were data.
    Fix: gather the true sizes too, and trim.
    """
    losses = torch.ones(13).tensor_split(dist.get_world_size())[rank]
    padded = nn.functional.pad(losses, (0, 13 - len(losses)))
    everyone = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, padded)
    return torch.cat(everyone).mean().item()


@fixes(padding_left_in, "wrong number")
def padding_trimmed(rank: int) -> float:
    losses = torch.ones(13).tensor_split(dist.get_world_size())[rank]
    everyone = all_gather_padded(losses)
    return torch.cat(everyone).mean().item()


def gathered_out_of_order(rank: int) -> float:
    """Symptom: a perfect model scores as if it guessed.
    Cause: predictions come back rank by rank, and are compared with labels in dataset order.
    Fix: gather the indices too, and sort by them.
    """
    labels = torch.arange(12)
    indices = torch.arange(rank, 12, dist.get_world_size())
    predictions = torch.cat(all_gather_padded(labels[indices]))
    return (predictions == labels).float().mean().item()


@fixes(gathered_out_of_order, "wrong number")
def gathered_in_order(rank: int) -> float:
    labels = torch.arange(12)
    indices = torch.arange(rank, 12, dist.get_world_size())
    predictions: torch.Tensor = all_gather_in_order(labels[indices], indices)
    return (predictions == labels).float().mean().item()


def gather_drops_gradients(rank: int) -> object:
    """Symptom: a contrastive loss has gradients that shrink as ranks are added.
    Cause: only a rank's own part of the gather has a gradient, and DDP averages those parts.
    Fix: use a gather whose backward adds up the ranks' gradients.
    """
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(2, 2, bias=False))
    embeddings = model(torch.randn(12, 2).tensor_split(dist.get_world_size())[rank])
    parts = all_gather_padded(embeddings)
    parts[rank] = embeddings
    everyone = torch.cat(parts)
    nn.functional.cross_entropy(everyone @ everyone.T, torch.arange(12)).backward()
    return model.module.weight.grad


@fixes(gather_drops_gradients, "wrong number")
def gather_keeps_gradients(rank: int) -> object:
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(2, 2, bias=False))
    embeddings = model(torch.randn(12, 2).tensor_split(dist.get_world_size())[rank])
    everyone = all_gather_with_grad(embeddings)
    nn.functional.cross_entropy(everyone @ everyone.T, torch.arange(12)).backward()
    return model.module.weight.grad
