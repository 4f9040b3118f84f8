"""The recorder. It runs inside each rank, and writes an event for everything that the rank does.

In this package, a "call" is a call into torch.distributed: a collective such as `all_reduce`, a
send or a receive, or the creation of a process group. The recorder makes no call of its own,
because that could change a hang or hide it.

    hooks.py        installs everything below. Start reading there.
    calls.py        sees each collective, send and receive, and each wait for one
    groups.py       sees process groups being created and destroyed
    operators.py    reads a call's arguments
    call_sites.py   finds the line of the user's code that made a call
    observers/      note facts about training, such as checksums of the weights
    recorder.py     writes the events to the rank's file
    standalone.py   records under `ddplab record`, with the help of startup/
"""
