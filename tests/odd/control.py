"""Correct fragments in which the ranks take different paths, and their calls still match."""

from tests.odd.pieces import Piece


def rank_zero_first(dice):
    return Piece(
        top="""
        @contextlib.contextmanager
        def chief_first(rank):
            if rank != 0:
                dist.barrier()
            yield
            if rank == 0:
                dist.barrier()
        """,
        body=f"""
        with chief_first(rank):
            vocabulary = sorted(str(word) for word in range({dice.randint(5, 50)}))
        """,
    )


def matching_branches(dice):
    chief = dice.rank()
    return Piece(f"""
        if rank == {chief}:
            dist.broadcast_object_list([dict(lr=0.1)], src={chief})
            dist.gather(torch.ones(2), [torch.zeros(2) for _ in range(size)], dst={chief})
        elif rank % 2:
            dist.broadcast_object_list([None], src={chief})
            dist.gather(torch.ones(2), dst={chief})
        else:
            settings = [None]
            dist.broadcast_object_list(settings, src={chief})
            dist.gather(
                torch.full((2,), settings[0]["lr"]),
                dst={chief},
            )
    """)


def caught_error(dice):
    call = dice.collective()
    return Piece(f"""
        try:
            share = 1 / int(rank in {dice.some_ranks()})
            {call}
        except ZeroDivisionError:
            {call}
        finally:
            {dice.collective()}
    """)


def stream_until_one_runs_out(dice):
    return Piece(
        top="""
        def in_lockstep(items):
            items = iter(items)
            while True:
                item = next(items, None)
                if on_any_rank(item is None):
                    return
                yield item
        """,
        body=f"""
        for x, y in in_lockstep(load(rank, {dice.uneven(2, 5)}[rank])):
            {dice.collective()}
        """,
    )


def stopwatch(dice):
    return Piece(
        top="""
        class Stopwatch:
            def __enter__(self):
                dist.barrier()
                self.start = time.monotonic()

            def __exit__(self, *error):
                seconds = mean_over_ranks(time.monotonic() - self.start)
                if dist.get_rank() == 0:
                    print("took", seconds)
        """,
        body=f"""
        with Stopwatch():
            for _ in range({dice.uneven(0, 300)}[rank]):
                torch.ones(4).sum()
        """,
    )


def padded_with_dummy_calls(dice):
    counts = dice.uneven(0, 4)
    return Piece(f"""
        mine = {counts}[rank]
        for item in range(mine):
            dist.all_reduce(torch.ones(2))
        for _ in range({max(counts)} - mine):
            dist.all_reduce(torch.zeros(2))
    """)


def agreed_convergence(dice):
    return Piece(f"""
        residual = {dice.uneven(2, 20)}[rank]
        while (
            mean_over_ranks(residual)
            > 1
        ):
            residual /= 2
    """)


def tree_of_metrics(dice):
    return Piece(
        top="""
        def average_tree(tree):
            if isinstance(tree, dict):
                return {key: average_tree(tree[key]) for key in sorted(tree)}
            return mean_over_ranks(tree)


        def show_tree(rank, tree):
            averages = average_tree(tree)
            if rank != 0:
                return
            print(averages)
        """,
        body=f"show_tree(rank, dict(loss=rank, top=dict(one=0.5, five={dice.randint(1, 9)})))",
    )


FRAGMENTS = [
    rank_zero_first,
    matching_branches,
    caught_error,
    stream_until_one_runs_out,
    stopwatch,
    padded_with_dummy_calls,
    agreed_convergence,
    tree_of_metrics,
]
