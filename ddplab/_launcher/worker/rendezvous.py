"""How ranks find each other: a store on a free loopback port, and torchrun's variables."""

import os
import socket
import sys
import time
from collections import Counter
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ddplab._launcher import system
from ddplab._launcher.job import START_UP
from ddplab._launcher.protocol import Folder, exit_after_failed_write
from ddplab._record import private
from ddplab._record.patching import patch

HOST = "127.0.0.1"
_HAS_LIBUV = sys.platform != "win32"  # as in torch.distributed.rendezvous
_servers: list[dist.Store] = []


def set_up(folder: Folder, rank: int, world_size: int) -> None:
    port = _serve(folder) if rank == 0 else _await_port(folder)
    os.environ.update(torchruns_variables(folder, rank, world_size))
    os.environ.update(WORLD_SIZE=str(world_size), MASTER_ADDR=HOST, MASTER_PORT=str(port))
    os.environ.update(system.loopback_variables())
    use_our_store(folder, "ddplab", all_meet_first=True)


def torchruns_variables(folder: Folder, rank: int, world_size: int) -> dict[str, str]:
    """The variables that tell a program that a launcher has already started its ranks."""
    return {
        **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank)),
        **dict.fromkeys(["LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], str(world_size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": folder.path.name,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def use_our_store(folder: Folder, prefix: str, *, all_meet_first: bool) -> None:
    """Whatever address the program names, it gets our store, so no two runs clash over a port."""
    port, attempts = _await_port(folder), Counter[object]()

    @patch(private.CREATE_STORE)
    def connect(original: Any, host: str, named_port: int, /, *_: Any, **__: Any) -> dist.Store:
        store = dist.TCPStore(
            HOST, port, is_master=False, timeout=timedelta(seconds=START_UP), use_libuv=_HAS_LIBUV
        )
        # Each default group gets its own key prefix, so that a second group cannot read the keys
        # of the first. The ranks may also split into several worlds, each with a port of its own.
        world = "first" if all_meet_first and not attempts else named_port
        attempts[world] += 1
        return dist.PrefixStore(f"{prefix}/{world}/{attempts[world]}", store)


def _serve(folder: Folder) -> int:
    """Host the store in rank 0, whose process lives until the run ends. Return the port.

    We bind the socket ourselves, because torch would listen on every network interface.
    """
    listener = socket.socket()
    listener.bind((HOST, 0))
    listener.listen(socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    try:
        folder.port.write_text(f"{port}\n")
    except OSError as error:
        exit_after_failed_write(error)
    _servers.append(
        dist.TCPStore(
            HOST,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=_HAS_LIBUV,
        )
    )
    return port


def _await_port(folder: Folder) -> int:
    pause = 0.001
    while not (folder.port.exists() and (text := folder.port.read_text()).endswith("\n")):
        time.sleep(pause := min(pause * 1.2, 0.05))
    return int(text)
