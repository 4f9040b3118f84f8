"""Correct fragments in which a timeout of the program's own fires, and is caught."""

from tests.odd.pieces import Piece


def group_timeout(dice):
    """The timeout also bounds the rendezvous, so on a busy machine the ranks try again."""
    return Piece(
        top="""
        def impatient_group(seconds):
            while True:
                dist.barrier()
                try:
                    group = dist.new_group(timeout=timedelta(seconds=seconds))
                except RuntimeError:
                    group = None
                if not on_any_rank(group is None):
                    return group
                seconds *= 2
        """,
        body=f"""
        probe = impatient_group(0.3)
        answered = True
        if rank in {dice.some_ranks()}:
            try:
                {dice.pick("dist.barrier(probe)", "dist.all_reduce(torch.ones(1), group=probe)")}
            except RuntimeError:
                answered = False
        assert on_any_rank(not answered)
        {dice.pick("dist.destroy_process_group(probe)", "print('going on without the probe')")}
        """,
    )


def wait_timeout(dice):
    return Piece(f"""
        if rank == {dice.rank()}:
            time.sleep(0.25)
        total = torch.ones(2)
        work = dist.all_reduce(total, async_op=True)
        try:
            work.wait(timedelta(seconds={dice.pick(0.02, 0.1)}))
        except RuntimeError:
            print("still waiting for a straggler")
            work.wait()
        assert total[0] == size
    """)


def roll_call_with_absentee(dice):
    """A timeout leaves the process group unusable, so this does not use the default group."""
    return Piece(f"""
        roll = dist.new_group()
        if rank != {dice.randrange(1, dice.size)}:
            try:
                dist.monitored_barrier(roll, timeout=timedelta(seconds=0.2))
            except RuntimeError as error:
                print("somebody is missing:", type(error).__name__)
        dist.barrier()
    """)


def roll_call_with_straggler(dice):
    return Piece(f"""
        roll = dist.new_group()
        if rank == {dice.randrange(1, dice.size)}:
            time.sleep(0.3)
        with contextlib.suppress(RuntimeError):
            dist.monitored_barrier(roll, timeout=timedelta(seconds=0.1))
        {dice.collective()}
    """)


FRAGMENTS = [group_timeout, wait_timeout, roll_call_with_absentee, roll_call_with_straggler]
