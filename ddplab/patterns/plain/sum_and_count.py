import torch
import torch.distributed as dist


def mean(values: torch.Tensor) -> torch.Tensor:
    """The mean of all ranks' values, however many each rank has.

    A mean of the ranks' means would give a short shard the weight of a long one, and is NaN if a
    shard is empty. Sums and counts have neither problem, so add those up, and divide last.
    """
    sums = torch.zeros(2, dtype=torch.float64, device=values.device)
    sums[0] = values.double().sum()
    sums[1] = values.numel()
    dist.all_reduce(sums)
    return sums[0] / sums[1]
