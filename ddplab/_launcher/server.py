"""The fork server: imports torch once, then forks a keeper for each launch. Linux only.

The launching process itself is never forked. Once autograd, OpenMP or CUDA has run in a
process, its children hang or fail. The server runs nothing, and imports no code of the user's.
"""

import atexit
import contextlib
import gc
import json
import os
import socket
import subprocess
import sys
import threading

from ddplab._launcher import interpreters, preload, system
from ddplab._launcher.guard import Guard
from ddplab._launcher.job import environment

_LONGEST_REQUEST = 1 << 16
# Moving to huge pages takes as long as it saves in about this many launches, so it waits for them.
_WORTH_HUGE_PAGES = 8


class _Server:
    def __init__(self, settings: dict[str, str]) -> None:
        self.settings = settings
        self._libraries: preload.Libraries = {}
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                interpreters.python_command(__name__, str(os.getpid())),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment(),
                cwd=os.sep,
                **system.detached(),
            )

    def request(self, *pipes: int) -> None:
        """Have it import the libraries that are new to it. With pipes, it then forks a keeper."""
        new = {name: file for name, file in preload.in_use().items() if name not in self._libraries}
        self._libraries |= new
        if new or pipes:
            socket.send_fds(self.requests, [json.dumps(new).encode()], pipes)

    def close(self) -> None:
        """Running launches go on: their keepers do not depend on the server."""
        self.requests.close()
        self.process.kill()
        self.process.wait()


_lock = threading.Lock()
_server: _Server | None = None
_retired: list[_Server] = []  # They may have requests or keepers, so they end in their own time.


def warm_up() -> None:
    """Start the server if need be, without waiting for it."""
    with _lock, contextlib.suppress(ConnectionError):
        _current().request()


def request_keeper(reading: int, writing: int) -> subprocess.Popen[bytes]:
    """Have a keeper forked that talks through these two pipes. Returns the server's process."""
    with _lock:
        server = _current()
        try:
            server.request(reading, writing)
        except ConnectionError:  # It died just now.
            server.close()
            server = _current()
            server.request(reading, writing)
        return server.process


def _current() -> _Server:
    global _server
    settings = preload.settings(environment())
    _retired[:] = [old for old in _retired if old.process.poll() is None]
    if _server and (_server.settings != settings or _server.process.poll() is not None):
        _server.requests.close()
        _retired.append(_server)
        _server = None
    _server = _server or _Server(settings)
    return _server


@atexit.register
def _shut_down() -> None:
    for server in filter(None, [_server, *_retired]):
        server.close()


def _forget() -> None:
    """In a forked child of the launching process, the server is not ours to use or to end."""
    global _lock, _server
    _lock, _server = threading.Lock(), None
    _retired.clear()


if system.CAN_FORK:
    os.register_at_fork(after_in_child=_forget)


def main(owner: str) -> None:
    system.wake_when_orphaned()
    _load({})
    guard = Guard()
    requests = socket.socket(fileno=sys.stdin.fileno())
    launches = 0  # since the last import
    while os.getppid() == int(owner):
        if not guard.watch(requests.fileno()):
            continue
        try:
            request, pipes, *_ = socket.recv_fds(requests, _LONGEST_REQUEST, 2)
        except ConnectionError:
            break
        if not request:
            break
        if libraries := json.loads(request):
            _load(libraries)
            launches = 0
        if pipes:
            launches += 1
            if launches == _WORTH_HUGE_PAGES:
                system.use_huge_pages()
            guard.start_keeper(*pipes)
    guard.exit_after_keepers()


def _load(libraries: preload.Libraries) -> None:
    gc.disable()
    preload.load(libraries)
    gc.freeze()  # Otherwise each rank's garbage collector would touch, and so copy, these pages.
    gc.enable()
