"""Runs a test's program on real ranks, and returns each rank's result or error."""

import numpy as np
import torch.distributed as dist

import ddplab


def on_ranks(program, size=3, *args, **options):
    """The results of a run that must be free of findings."""
    run = ddplab.launch(program, size, args=args, **options)
    run.assert_clean()
    return run.results


def errors_on_ranks(program, size=3):
    """Each rank's error message. Every rank must raise, and still reach a barrier afterwards."""

    def guarded(rank):
        try:
            program(rank)
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
        else:
            message = None
        dist.barrier()
        assert message, "it did not raise"
        return message

    return on_ranks(guarded, size)


def uneven_shard(random, length, rank, size):
    """A slice for this rank, often empty. Every rank must pass a generator in the same state."""
    edges = [0, *np.sort(random.choice([0, length, *random.integers(0, length + 1, 6)], size - 1))]
    return slice(edges[rank], [*edges, length][rank + 1])
