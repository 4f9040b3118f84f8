"""The imports and small helpers with which every program starts."""

PRELUDE = """\
import atexit
import contextlib
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_net(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def load(rank, steps):
    inputs = torch.randn(steps, 8, 4, generator=seeded(100 * steps + rank))
    return list(zip(inputs, inputs.sum(2, keepdim=True)))


def mean_over_ranks(value):
    total = torch.tensor([float(value)])
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def on_any_rank(flag):
    return mean_over_ranks(flag) > 0"""
