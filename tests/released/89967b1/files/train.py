"""The job behind these files. Its argument picks the mistake: hang, failure or silent."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def main(rank, mistake):
    torch.manual_seed(0)
    data = torch.randn(9, 2)
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sampler = DistributedSampler(data)
    for epoch in range(3):
        if mistake != "silent":
            sampler.set_epoch(epoch)
        for batch in DataLoader(data, 3, sampler=sampler):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    pair = dist.new_group([0, 1])
    for name in ("loss", "accuracy"):
        dist.all_reduce(torch.ones(1), group=pair, async_op=True).wait()
        print(name, "réduit on", rank)
    if mistake == "failure" and rank == 1:
        raise KeyError("no such sample")
    if mistake == "hang" and rank == 0:
        dist.all_gather([torch.ones(4), torch.ones(4)], torch.ones(4))
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(dist.get_rank(), sys.argv[1])
    dist.destroy_process_group()
