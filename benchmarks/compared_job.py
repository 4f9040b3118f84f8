"""An ordinary job for `comparing`: `compared_job.py STEPS [--wrong]`, under torchrun."""

import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    x = torch.randn(1280, 64)
    y = (x[:, :10] + torch.randn(1280, 10)).argmax(1)
    layers = nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 256), nn.ReLU()
    model = DistributedDataParallel(nn.Sequential(*layers, nn.Linear(256, 10)))
    optimizer = torch.optim.AdamW(model.parameters())
    train = TensorDataset(x[:640], y[:640])
    sampler, start = DistributedSampler(train), time.time()
    for epoch in range(int(sys.argv[1]) // 10):
        sampler.set_epoch(epoch)
        model.train()
        for inputs, labels in DataLoader(train, 32, sampler=sampler):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            mine = slice(640 + rank, None, size)
            val_loss = F.cross_entropy(model.eval()(x[mine]), y[mine])
        if "--wrong" not in sys.argv:
            dist.all_reduce(val_loss, dist.ReduceOp.AVG)
        if rank == 0:
            took = time.time() - start
            print(f"epoch {epoch}: loss {loss:.4f}, val_loss {val_loss:.4f}, {took:.1f} s")
    # Under torchrun, gloo can abort at exit unless the model goes first, and then the group.
    dist.barrier()
    del model, optimizer, loss
    dist.destroy_process_group()
