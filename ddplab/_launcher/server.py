"""The fork server: imports torch once, then forks a keeper for each launch. Linux only.

The launching process itself is never forked. Once autograd, OpenMP or CUDA has run in a
process, its children hang or fail. The server runs nothing, and imports no code of the user's.
"""

import atexit
import contextlib
import gc
import importlib
import os
import socket
import subprocess
import sys
import threading

from ddplab._launcher import keeper, system
from ddplab._launcher.guard import Guard
from ddplab._launcher.job import environment
from ddplab._record import private

# torch._dynamo, because the first optimizer would import it, which takes seconds.
_PRELOAD = ("torch", "torch._dynamo", "numpy.random", "ddplab._launcher.rank")
# Libraries read these when they load, so a change needs a new server.
_READ_AT_IMPORT = ("TORCH", "PYTORCH", "OMP_", "MKL_", "OPENBLAS", "KMP_", "CUDA", "PYTHON", "LD_")
_SET_BY_TORCH = "TORCHINDUCTOR_CACHE_DIR"


class _Server:
    def __init__(self, settings: dict[str, str]) -> None:
        self.settings = settings
        self.requests, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                keeper.python_command(__name__, str(os.getpid())),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment(),
                cwd=os.sep,
                **system.detached(),
            )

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
    with _lock:
        _current()


def request_keeper(reading: int, writing: int) -> subprocess.Popen[bytes]:
    """Have a keeper forked that talks through these two pipes. Returns the server's process."""
    with _lock:
        server = _current()
        try:
            socket.send_fds(server.requests, [b"k"], [reading, writing])
        except ConnectionError:  # It died just now.
            server.close()
            server = _current()
            socket.send_fds(server.requests, [b"k"], [reading, writing])
        return server.process


def _current() -> _Server:
    global _server
    settings = {k: v for k, v in environment().items() if k.startswith(_READ_AT_IMPORT)}
    settings.pop(_SET_BY_TORCH, None)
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
    before = dict(os.environ)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Looking for GPUs must not start CUDA.
    gc.disable()
    for module in _PRELOAD:
        importlib.import_module(module)
    os.environ.clear()
    os.environ.update(before)
    _spare_the_ranks_work()
    gc.freeze()  # Or each rank's collector would walk, and so copy, all that is loaded.
    gc.enable()

    guard = Guard()
    requests = socket.socket(fileno=sys.stdin.fileno())
    while os.getppid() == int(owner):
        if not guard.watch(requests.fileno()):
            continue
        pipes: list[int] = []
        with contextlib.suppress(ConnectionError):
            pipes = list(socket.recv_fds(requests, 1, 2)[1])
        if not pipes:
            break
        guard.start_keeper(*pipes)
    guard.exit_after_keepers()


def _spare_the_ranks_work() -> None:
    from ddplab._record.calls import c10d_operators  # not above, since it imports torch

    with contextlib.suppress(AttributeError):  # Each rank then reports what it cannot see.
        c10d_operators()
    # A rank must look at the folders anew. Telling each cached finder so would copy its page.
    sys.path_importer_cache.clear()
    # A rank runs the exit handlers. Taking torch's operator tables apart there is wasted time.
    for finalizer in list(private.get(private.FINALIZERS)):
        finalizer.atexit = False
