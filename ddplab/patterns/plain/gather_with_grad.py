from typing import Any

import torch
import torch.distributed as dist


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor) -> torch.Tensor:
        parts = [rows.new_empty(rows.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        # Every rank's loss used our rows, so the ranks' gradients add up. The sum is
        # world_size times too large, and DDP's average divides by exactly that.
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.tensor_split(dist.get_world_size())[dist.get_rank()]


def all_gather_with_grad(rows: torch.Tensor) -> Any:
    """All ranks' rows, joined, with gradients. Every rank must have equally many."""
    return AllGather.apply(rows)
