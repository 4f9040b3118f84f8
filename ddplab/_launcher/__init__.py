"""Starts the ranks of a job, watches them, and ends them.

    client (your process) ── reaper ── agent ── rank 0, rank 1, ...

Each folder holds the code that runs in one kind of process:

- `client/` runs in your process. It reads what the ranks record, and decides when the run is over.
- `agent/` runs in two small helper processes. The agent owns the ranks of one launch and their
  temporary folder, and removes both even if your process is killed. The reaper is the agent's
  parent, and ends the ranks if the agent itself is killed.
- `worker/` runs in each rank.

For a warm launch, the reaper is a fork server that has already imported torch. It forks the agent,
which forks the ranks. For a fresh launch, the agent starts each rank as a new interpreter.

`protocol.py` describes everything that passes between these processes.
"""
