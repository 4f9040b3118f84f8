"""Where ranks cannot be forked, a keeper and a few interpreters are started between launches.

These standbys hold about 1 GB. That is worth it only where every launch would otherwise wait for
`import torch`. Where we can fork, a fresh launch is the exception, so there are no standbys.
"""

import atexit
import os
import sys
import threading
from typing import NamedTuple

from ddplab._launcher import preload, system
from ddplab._launcher.channel import Channel
from ddplab._launcher.job import Job, environment
from ddplab._launcher.spares import StandBy

_INTERPRETERS = 4
_IDLE = 600.0  # seconds
_TO_END = 10.0


class _Waiting(NamedTuple):
    channel: Channel
    surroundings: object


_lock = threading.Lock()
_waiting: list[_Waiting] = []  # one at most


def warm_up() -> None:
    """Start a standby keeper in the background, unless one that is up to date is waiting."""
    if system.CAN_FORK:
        return
    with _lock:
        _drop_if_outdated()
        if not _waiting and os.environ.get("DDPLAB_STANDBY") != "0":
            channel = Channel(fresh=True)
            channel.send(
                StandBy(_INTERPRETERS, _IDLE, environment(), preload.in_use(), os.getpid())
            )
            _waiting.append(_Waiting(channel, _surroundings()))


def take(job: Job) -> Channel | None:
    """The standby keeper, if there is one. It serves only fresh launches of a function."""
    if not (job.options.fresh and job.function):
        return None
    with _lock:
        _drop_if_outdated()
        return _waiting.pop().channel if _waiting else None


@atexit.register
def drop() -> None:
    while _waiting:
        _waiting.pop().channel.close(_TO_END)


def _drop_if_outdated() -> None:
    if any(not one.channel.is_open or one.surroundings != _surroundings() for one in _waiting):
        drop()


def _surroundings() -> object:
    """What an interpreter reads as it starts. If any of it changes, the standby is outdated."""
    return environment(), list(sys.path), os.getcwd()


def _forget() -> None:
    """In a forked child of the launching process, they are not ours to use or to end."""
    global _lock
    _lock = threading.Lock()
    _waiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
