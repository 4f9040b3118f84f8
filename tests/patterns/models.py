"""One small network, which can be wrapped in DDP, FSDP or tensor parallelism."""

import torch
import torch.distributed as dist
from torch import nn


def parallel(model, kind):
    """Wrap or shard an nn.Sequential in the way that `kind` names."""
    if kind == "alone":
        return model
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    size = dist.get_world_size()
    if kind == "fsdp":
        mesh = dist.init_device_mesh("cpu", (size,))
    else:
        mesh = dist.init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("outer", "inner"))
    if kind == "fsdp and tp":
        for layer in model:
            if isinstance(layer, nn.Linear):
                parallelize_module(
                    layer, mesh["inner"], ColwiseParallel(output_layouts=Replicate())
                )
        mesh = mesh["outer"]
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def network(kind, seed=0):
    torch.manual_seed(seed)
    model = parallel(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4)).double(), kind)
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.eye(3).double()).square().mean().backward()
    optimizer.step()


def joined(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def whole(model):
    return {name: joined(t) for name, t in getattr(model, "module", model).state_dict().items()}


def gradients(model):
    return [joined(parameter.grad) for parameter in model.parameters()]
