"""Makes every `TCPStore` of this process listen on the loopback interface only.

Ranks find each other through a small server, the store. PyTorch opens that server on every network
interface, whichever address it is given, and the store asks for no password. `torchrun
--standalone` even unpickles what it reads from its store, so anyone who can reach the port can run
code on this machine.

No option of torchrun changes this. But `TCPStore` accepts a socket that is already open, and
torchrun, `env://` and `tcp://` all create a `TCPStore`. So we open the socket for them.
"""

import socket
import sys
from typing import Any

_LOOPBACK = "127.0.0.1"


def install(distributed: Any) -> None:
    original = distributed.TCPStore.__init__
    our_ports: set[int] = set()

    def __init__(
        store: Any,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if is_master and kwargs.get("master_listen_fd") is None:
            try:
                listener = socket.create_server((_LOOPBACK, port), backlog=socket.SOMAXCONN)
            except OSError:
                # The port is taken. If an earlier store of this process has it, PyTorch shares
                # that server. Otherwise Linux refuses PyTorch too, and the user sees the real
                # error. Other systems might let PyTorch listen on the remaining interfaces.
                if port not in our_ports and sys.platform != "linux":
                    raise
            else:
                port = listener.getsockname()[1]
                kwargs["master_listen_fd"] = listener.detach()
                our_ports.add(port)
        # torchrun gives the ranks this machine's network name, where no store listens any more.
        if is_master or _is_this_machine(host_name):
            host_name = _LOOPBACK
        original(store, host_name, port, world_size, is_master, *args, **kwargs)

    distributed.TCPStore.__init__ = __init__


def _is_this_machine(host: str) -> bool:
    """A socket can be bound only to an address of this machine."""
    try:
        family, *_, address = socket.getaddrinfo(host, 0)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
    except OSError:
        return host == socket.getfqdn()  # A laptop often cannot look up its own name.
    return True
