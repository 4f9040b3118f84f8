"""Branches that decide whether a rank communicates: one function for each sort of fault.

Each is a fault if the ranks disagree on `when`, and is correct if they agree. Correct programs use
them too, so that no name or shape gives a fault away. Only the marked line may send ranks different
ways in a manner that changes their calls.
"""

from tests.odd.pieces import MARK, Piece, block, lines


def guarded_collective(dice, when):
    header = f"if {when.test}:{MARK}"
    if dice.chance(0.2):
        header = f"if ({MARK}\n    {when.test}\n    and size > 1\n):"
    return Piece(block(header, dice.pick("", "print('syncing')"), dice.collective()))


def guarded_helper(dice, when):
    return Piece(
        top=f"""
        def log_metric(rank, value):
            mean = mean_over_ranks(value)
            if rank == {dice.rank()}:
                print("metric", mean)
        """,
        body=f"""
        if {when.test}:{MARK}
            log_metric(
                rank,
                value=0.5 * rank,
            )
        """,
    )


def skipped_step(dice, when):
    body = block(f"if {when.test}:{MARK}", dice.pick("", "print('skipping')"), "continue")
    return Piece(body, leaves=True)


def early_break(dice, when):
    body = block(f"if {when.test}:{MARK}", dice.pick("", "print('stopping')"), "break")
    return Piece(body, leaves=True)


def early_return(dice, when):
    if dice.chance(0.5):
        return Piece(block(f"if {when.test}:{MARK}", "return"), leaves=True)
    return Piece(
        top=f"""
        def validate(rank, empty):
            if empty:{MARK}
                return
            {dice.collective()}
        """,
        body=f"validate(rank, {when.test})",
    )


def uneven_for(dice, when):
    return Piece(f"""
        shards = range({dice.randint(0, 3)} + int({when.test}))
        for shard in shards:{MARK}
            {dice.collective()}
    """)


def uneven_while(dice, when):
    return Piece(f"""
        residual = {dice.pick(1, 2, 4)} * (1 + int({when.test}))
        while residual > 1:{MARK}
            {dice.collective()}
            residual /= 2
    """)


def other_arm(dice, when):
    call = dice.collective()
    in_elif = f"""
        if size == 1:
            print("alone")
        elif {when.test}:{MARK}
            {call}
        else:
            print("nothing to do")
    """
    in_else = f"""
        if {when.test}:{MARK}
            print("using the cache")
        else:
            {call}
    """
    in_both = f"""
        if {when.test}:{MARK}
            dist.broadcast(torch.ones(2), src=0)
        else:
            dist.all_reduce(torch.ones(2))
    """
    return Piece(dice.pick(in_elif, in_else, in_both))


def distant_guard(dice, when):
    return Piece(
        top=f"""
        def collect_state(rank):
            {dice.collective()}
            return dict(rank=rank)


        def serialize(rank):
            if rank == {dice.rank()}:
                print("serializing")
            return [repr(collect_state(rank)) for _ in range({dice.randint(1, 2)})]


        def write_snapshot(rank):
            with contextlib.suppress(FileNotFoundError):
                return serialize(rank)


        def save(rank):
            return write_snapshot(rank)
        """,
        body=f"""
        if {when.test}:{MARK}
            {dice.pick("save", "write_snapshot")}(rank)
        """,
    )


def silent_pairing(dice, when):
    """The extra call has the same tensor shape as the next calls, so the job breaks only later."""
    call = dice.pick("mean_over_ranks(turn)", "dist.all_reduce(torch.ones(3))", "dist.barrier()")
    return Piece(f"""
        for turn in range({dice.steps()}):
            if turn == {dice.randint(0, 2)} and {when.test}:{MARK}
                {call}
            {call}
    """)


def in_subgroup(dice, when):
    others = [rank for rank in range(dice.size) if rank not in when.ranks]
    members = sorted({dice.choice(when.ranks), dice.choice(others), dice.rank()})
    return Piece(
        setup=f"crew = dist.new_group({members})",
        body=f"""
        if rank in {members}:
            if {when.test}:{MARK}
                dist.all_reduce(torch.ones({dice.randint(1, 3)}), group=crew)
            {dice.pick("dist.barrier(crew)", "dist.all_reduce(torch.ones(2), group=crew)")}
        """,
    )


def skipped_layer(dice, when):
    return Piece(
        top=f"""
        class Centre(nn.Module):
            def forward(self, x):
                mean = x.detach().mean(0)
                dist.all_reduce(mean)
                return x - mean / dist.get_world_size()


        class Encoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(
                    nn.Sequential(nn.Linear(4, 4), Centre()) for _ in range(3)
                )

            def forward(self, x, shallow):
                for depth, layer in enumerate(self.layers):
                    if depth != {dice.randint(0, 2)} or not shallow:{MARK}
                        x = layer(x)
                return x
        """,
        setup="encoder = Encoder()",
        body=f"features = encoder(torch.randn(8, 4, generator=seeded(rank)), {when.test})",
    )


def one_line(dice, when):
    count = f"count = {dice.randint(0, 2)} + int({when.test})"
    return dice.pick(
        Piece(f"if {when.test}: {dice.collective()}{MARK}"),
        Piece(f"if {when.test}: {dice.pick('continue', 'break', 'return')}{MARK}", leaves=True),
        Piece(f"score = mean_over_ranks(rank) if {when.test} else 0.0{MARK}"),
        Piece(lines(count, f"for _ in range(count): {dice.collective()}{MARK}")),
        Piece(lines(count, f"while count: {dice.collective()}; count -= 1{MARK}")),
        Piece(lines(count, f"scores = [mean_over_ranks(k) for k in range(count)]{MARK}")),
    )


BRANCHES = [
    guarded_collective,
    guarded_helper,
    skipped_step,
    early_break,
    early_return,
    uneven_for,
    uneven_while,
    other_arm,
    distant_guard,
    silent_pairing,
    in_subgroup,
    skipped_layer,
    one_line,
]
