"""The fork server imports torch once, and then forks an agent for each warm launch. Linux only.

It computes nothing and imports none of the user's code, so it stays safe to fork. It is also the
reaper of the agents that it forks, which saves each launch one more process.
"""

import gc
import json
import os
import socket
import sys

from ddplab._launcher import preload, system
from ddplab._launcher.agent.reaper import Reaper
from ddplab._launcher.protocol import Libraries

_LONGEST_REQUEST = 1 << 16  # bytes


def main(owner: str) -> None:
    """Each request names libraries to import, and may carry the two pipes of a new agent."""
    system.wake_when_orphaned()
    _load({})
    reaper = Reaper()
    requests = socket.socket(fileno=sys.stdin.fileno())
    while os.getppid() == int(owner):
        if not reaper.watch(requests.fileno()):
            continue
        try:
            request, pipes, *_ = socket.recv_fds(requests, _LONGEST_REQUEST, 2)
        except ConnectionError:
            break
        if not request:
            break
        if libraries := json.loads(request):
            _load(libraries)
        if pipes:
            reaper.start_agent(*pipes)
    reaper.exit_after_agents()


def _load(libraries: Libraries) -> None:
    gc.disable()
    preload.load(libraries)
    gc.freeze()  # Otherwise each rank's garbage collector would touch, and so copy, these pages.
    gc.enable()
