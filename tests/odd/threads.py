"""Correct fragments with threads. A thread that communicates has a group of its own.

A daemon that returns from a gloo call while the interpreter shuts down aborts the process. So the
daemons that outlive main are joined by `atexit`. A forked rank skips both that and the shutdown.
"""

from tests.odd.pieces import Piece


def joined_thread(dice):
    return Piece(
        top=f"""
        def exchange_statistics(rank, group):
            for turn in range({dice.steps()}):
                time.sleep({dice.uneven(0, 3)}[rank] / 200)
                dist.all_reduce(torch.ones(2) * turn, group=group)
        """,
        body=f"""
        worker = threading.Thread(
            target=exchange_statistics,
            args=(rank, dist.new_group()),
            daemon={dice.chance(0.5)},
        )
        worker.start()
        for _ in range({dice.steps()}):
            {dice.collective()}
        worker.join()
        """,
    )


def late_thread(dice):
    """The thread is never joined, so it may communicate after main has returned."""
    return Piece(
        top=f"""
        def upload(rank, group):
            time.sleep({dice.uneven(1, 3)}[rank] / 10)
            dist.all_reduce(torch.ones(3), group=group)
            dist.barrier(group)
        """,
        body="threading.Thread(target=upload, args=(rank, dist.new_group())).start()",
    )


def heartbeat(dice):
    """A daemon thread sends heartbeats until exit, so the ranks may send different numbers."""
    return Piece(
        top=f"""
        def beat(group, leaving):
            with contextlib.suppress(RuntimeError):
                while True:
                    leavers = torch.tensor(int(leaving.is_set()))
                    dist.all_reduce(leavers, group=group)
                    if leavers > 0:
                        break
                    time.sleep({dice.pick(0.02, 0.05, 0.2)})
        """,
        body="""
        leaving = threading.Event()
        heart = threading.Thread(target=beat, args=(dist.new_group(), leaving), daemon=True)
        heart.start()
        atexit.register(heart.join)
        atexit.register(leaving.set)
        """,
    )


def listener(dice):
    """A daemon waits for the order to stop, which is not sent until the sender exits."""
    sender = dice.rank()
    return Piece(
        top=f"""
        def listen(group, stop):
            try:
                dist.recv(torch.zeros(1), src={sender}, group=group)
            except RuntimeError:
                return
            stop.set()
        """,
        body=f"""
        control, stop = dist.new_group(), threading.Event()
        if rank != {sender}:
            ear = threading.Thread(target=listen, args=(control, stop), daemon=True)
            ear.start()
            atexit.register(ear.join)
        else:
            for peer in set(range(size)) - {{rank}}:
                atexit.register(dist.send, torch.ones(1), dst=peer, group=control)
        {dice.collective()}
        """,
    )


def thread_on_one_rank(dice):
    """One rank makes a call in a thread, while the other ranks make it in the main thread."""
    return Piece(f"""
        side, total = dist.new_group(), torch.ones(4)
        if rank == {dice.rank()}:
            timer = threading.Timer(0.05, dist.all_reduce, (total,), dict(group=side))
            timer.start()
            timer.join()
        else:
            dist.all_reduce(total, group=side)
        assert total[0] == size
    """)


FRAGMENTS = [joined_thread, late_thread, heartbeat, listener, thread_on_one_rank]
