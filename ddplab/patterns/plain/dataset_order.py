from typing import Any

import torch.distributed as dist


def all_gather_in_order(values: list[Any], indices: list[int]) -> list[Any]:
    """All ranks' values in dataset order. `indices` names their samples: `list(sampler)`.

    A gather returns values rank by rank, with the samples that DistributedSampler repeated to
    even out the shards. Only a sample's index tells its place, and whether it is a repeat.
    """
    mine = list(zip(indices, values, strict=True))
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)  # It pickles, so move tensors to the CPU first.

    by_index: dict[int, Any] = {}
    for theirs in everyones:
        for index, value in theirs:
            if index not in by_index:
                by_index[index] = value
    return [by_index[index] for index in sorted(by_index)]
