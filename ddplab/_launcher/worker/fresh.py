"""Where a rank starts if it is a new interpreter, and was not forked.

The interpreter imports torch first, and only then needs to know its job. That is why a pool of
interpreters can be started before the launch.
"""

import gc
import json
import os
import threading

from ddplab._launcher import preload
from ddplab._launcher.protocol import Assignment


def main(libraries: str) -> None:
    line = bytearray()

    def listen() -> None:
        while not line.endswith(b"\n"):
            data = os.read(0, 1 << 12)
            if not data:  # The agent is gone.
                os._exit(0)
            line.extend(data)

    listener = threading.Thread(target=listen)
    listener.start()
    gc.disable()
    from ddplab._launcher.worker.main import run_fresh

    preload.load(json.loads(libraries), is_too_late=lambda: not listener.is_alive())
    gc.freeze()
    gc.enable()
    listener.join()
    run_fresh(Assignment(*json.loads(line)))
