import torch
import torch.distributed as dist


def ring_all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    """Sum a contiguous tensor over the ranks, in place, by talking only to the two neighbours."""
    rank, n = dist.get_rank(), dist.get_world_size()
    chunks = tensor.view(-1).tensor_split(n)  # views: changing a chunk changes the tensor
    for step in range(2 * (n - 1)):
        outgoing, own = chunks[(rank - step) % n], chunks[(rank - step - 1) % n]
        incoming = torch.empty_like(own)
        # Start both before waiting for either. If all ranks sent first, all would wait.
        send = dist.P2POp(dist.isend, outgoing, (rank + 1) % n)
        receive = dist.P2POp(dist.irecv, incoming, (rank - 1) % n)
        for transfer in dist.batch_isend_irecv([send, receive]):
            transfer.wait()
        if step < n - 1:
            own += incoming  # Reduce-scatter: each chunk goes round, and collects its sum.
        else:
            own.copy_(incoming)  # All-gather: each sum goes round once more.
    return tensor
