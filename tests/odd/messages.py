"""Correct fragments with groups, point-to-point messages and async calls."""

from tests.odd.pieces import Piece


def passing_groups(dice):
    return Piece(f"""
        for members in {[dice.members() for _ in range(dice.randint(1, 3))]}:
            team = dist.new_group(members)
            if rank in members:
                dist.all_reduce(torch.ones(len(members)), group=team)
                dist.barrier(team)
                dist.destroy_process_group(team)
    """)


def subgroups_at_their_own_pace(dice):
    first = dice.some_ranks()
    second = [rank for rank in range(dice.size) if rank not in first]
    return Piece(f"""
        left, right = dist.new_group({first}), dist.new_group({second})
        if rank in {first}:
            for _ in range({dice.randint(1, 3)}):
                dist.all_reduce(torch.ones(2), group=left)
        else:
            for _ in range({dice.randint(4, 6)}):
                dist.broadcast(torch.ones(5), src={second[0]}, group=right)
        dist.barrier()
    """)


def ring(dice):
    return Piece(f"""
        for turn in range({dice.randint(1, 3)}):
            received = torch.zeros(2)
            sending = dist.isend(torch.full((2,), float(rank)), (rank + 1) % size, tag=turn)
            dist.recv(received, (rank - 1) % size, tag=turn)
            sending.wait()
            assert received[0] == (rank - 1) % size
    """)


def pipeline(dice):
    return Piece(f"""
        for _ in range({dice.randint(1, 4)}):
            activation = torch.zeros(3)
            if rank > 0:
                dist.recv(activation, rank - 1)
            if rank < size - 1:
                dist.send(activation + 1, rank + 1)
    """)


def collector(dice):
    chief = dice.rank()
    return Piece(f"""
        counts = {dice.uneven(1, 3)}
        if rank == {chief}:
            for peer in range(size):
                if peer == rank:
                    continue
                for _ in range(counts[peer]):
                    dist.recv(torch.zeros(2), src=peer)
        else:
            for _ in range(counts[rank]):
                dist.send(torch.ones(2), dst={chief})
    """)


def batched_neighbours(dice):
    width = dice.randint(1, 9)
    return Piece(f"""
        requests = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, torch.ones({width}), (rank + 1) % size),
                dist.P2POp(dist.irecv, torch.zeros({width}), (rank - 1) % size),
            ]
        )
        for request in requests:
            request.wait()
    """)


def async_calls(dice):
    return Piece(f"""
        tensors = [torch.ones(width + 1) for width in range({dice.steps()})]
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        {dice.collective()}
        if rank in {dice.some_ranks()}:
            works.reverse()
        for work in works:
            {dice.pick("work.wait()", "work.get_future().wait()")}
        assert all(tensor[0] == size for tensor in tensors)
    """)


def overlapped_steps(dice):
    return Piece(f"""
        pending = None
        for turn in range({dice.steps()}):
            if pending is not None:
                pending.wait()
            pending = dist.all_reduce(torch.ones(2) * turn, async_op=True)
        pending.wait()
    """)


FRAGMENTS = [
    passing_groups,
    subgroups_at_their_own_pace,
    ring,
    pipeline,
    collector,
    batched_neighbours,
    async_calls,
    overlapped_steps,
]
