"""Starts, watches and ends ranks.

    your process ── keeper ── rank 0, rank 1, ...

Each launch has a keeper: a small process that owns the ranks and their temporary folder, and
clears both away when it is told to or when your process is gone. A warm keeper is forked from
a server that has imported torch, and forks its ranks. A fresh one starts new interpreters.
"""
