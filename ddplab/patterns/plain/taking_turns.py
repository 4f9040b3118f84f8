import contextlib
from collections.abc import Iterator

import torch.distributed as dist


@contextlib.contextmanager
def rank_zero_first() -> Iterator[None]:
    """Rank 0 runs the `with` block, to fill a cache say, and then the others run it.

    Every rank calls the barrier exactly once: the others before the block, and rank 0 after it.
    Calls pair up by their order and not by their line, so these two meet.
    """
    if dist.get_rank() != 0:
        dist.barrier()
    yield
    if dist.get_rank() == 0:
        dist.barrier()
