"""Made the files in this folder, with ddplab 89967b1: `python make.py`, run from here.

expected.json holds what each rank saw and computed when the job was never interrupted.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ddplab
from ddplab import patterns

RANKS = 2
SAVED_AT = 4  # An epoch has three steps, so this is the first step of the second epoch.


def plain_state():
    return {
        "weights": torch.arange(300.0).view(20, 15),
        "half": torch.ones(3, dtype=torch.bfloat16),
        "best": np.float64(0.5),
        "args": argparse.Namespace(lr=0.1, name="café"),
    }


def new_job(rank):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False).double())
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    samples = range(12)
    loader = DataLoader(samples, 2, sampler=DistributedSampler(samples))
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3),
        "loader": patterns.ResumableLoader(loader),
        "mean": patterns.Mean(),
        "binned": patterns.BinnedAUROC(bins=4),
        "seen": [],
    }


def train(parts, after_step):
    model, optimizer, loader = parts["model"], parts["optimizer"], parts["loader"]
    for _ in range(loader.epoch, 3):
        for batch in loader:
            loss = (model(batch[:, None].double() / 12) - torch.rand(1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            parts["scheduler"].step()
            parts["mean"].update(loss)
            parts["binned"].update(batch / 12, batch % 3 == 0)
            parts["seen"].append(batch.tolist())
            after_step(len(parts["seen"]))
    return {
        "seen": parts["seen"],
        "weight": model.module.weight.item(),
        "mean": parts["mean"].compute().item(),
        "binned": parts["binned"].compute().item(),
    }


def make(rank):
    from torch.distributed.tensor import Shard, distribute_tensor

    patterns.save_checkpoint(plain_state(), "plain.pt")
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    sharded = distribute_tensor(torch.arange(6.0), mesh, [Shard(0)])
    patterns.save_checkpoint({"sharded": sharded}, "sharded.pt")
    parts = new_job(rank)
    return train(parts, lambda step: step == SAVED_AT and patterns.save_job(parts, "job"))


if __name__ == "__main__":
    Path("expected.json").write_text(json.dumps(ddplab.launch(make, RANKS).results) + "\n")
