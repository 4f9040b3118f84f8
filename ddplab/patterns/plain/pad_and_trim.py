import torch
import torch.distributed as dist


def all_gather_padded(rows: torch.Tensor) -> list[torch.Tensor]:
    """Every rank's tensor, where the ranks have different numbers of rows."""
    world_size = dist.get_world_size()

    # 1. Gather the sizes. A size is one number, so it has the same shape on every rank.
    size = torch.tensor(len(rows), device=rows.device)
    sizes = [torch.empty_like(size) for _ in range(world_size)]
    dist.all_gather(sizes, size)

    # 2. Pad to the largest, because all_gather needs one shape on all ranks.
    padded = rows.new_zeros(max(map(int, sizes)), *rows.shape[1:])
    padded[: len(rows)] = rows.detach()

    # 3. Gather the padded tensors.
    gathered = [torch.empty_like(padded) for _ in range(world_size)]
    dist.all_gather(gathered, padded)

    # 4. Trim, or the padding would count as data.
    return [part[:length] for part, length in zip(gathered, sizes, strict=True)]
