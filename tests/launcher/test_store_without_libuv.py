"""PyTorch for Windows has no libuv, so its store has another server. That one runs here too."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import python, write

pytestmark = pytest.mark.slow

RANK = """
    import importlib, json, os, sys
    from pathlib import Path
    from unittest import mock

    import psutil, torch, torch.distributed as dist

    from ddplab._launcher.worker import rendezvous
    from ddplab._launcher.protocol import Folder

    with mock.patch.object(sys, "platform", "win32"):
        importlib.reload(rendezvous)

    real_store, stores = dist.TCPStore, []

    def noted_store(*args, **options):
        stores.append(real_store(*args, **options))
        return stores[-1]

    dist.TCPStore = noted_store
    rank = int(sys.argv[1])
    rendezvous.set_up(Folder(Path.cwd()), rank, 2)
    dist.init_process_group("gloo")
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)

    process, port = psutil.Process(), int(os.environ["MASTER_PORT"])
    sockets = getattr(process, "net_connections", None) or process.connections  # before psutil 6
    hosts = [one.laddr.ip for one in sockets() if one.status == "LISTEN" and one.laddr.port == port]
    libuv = [store.libuvBackend for store in stores]
    print(json.dumps({"total": total.item(), "serves on": hosts, "libuv": libuv}))
    dist.barrier()
    dist.destroy_process_group()
"""


def test_ranks_meet_on_loopback_in_a_store_that_never_asks_for_libuv(tmp_path):
    script = write(tmp_path / "rank.py", RANK)
    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(lambda rank: python(script, rank, cwd=tmp_path), range(2)))
    assert [rank.returncode for rank in ranks] == [0, 0], [rank.stderr for rank in ranks]
    first, second = (json.loads(rank.stdout.splitlines()[-1]) for rank in ranks)
    # Rank 0 has the server and a client. torch refuses libuv for a client as well.
    assert first == {"total": 3, "serves on": ["127.0.0.1"], "libuv": [False, False]}
    assert second == {"total": 3, "serves on": [], "libuv": [False]}
