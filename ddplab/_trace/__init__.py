"""The data that the rest of ddplab shares. Nothing here starts a process or imports torch.

Each rank writes `events`. The events of all ranks add up to a `trace`. The diagnosis turns the
trace into `findings`, and a `report` holds both. `files` saves and loads them.
"""
