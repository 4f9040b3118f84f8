"""Starts, watches and ends ranks.

    your process ── guard ── keeper ── rank 0, rank 1, ...

Each launch has a keeper: a small process that owns the ranks and their temporary folder, and
clears both away when it is told to or when your process is gone. The guard ends the ranks if the
keeper itself is killed. For a warm launch the guard is a server that has imported torch: it forks
the keeper, which forks its ranks. For a fresh launch the keeper starts each rank as a new
interpreter. On a system that cannot fork, it starts those interpreters ahead of time.
"""
