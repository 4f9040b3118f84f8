"""Does it hold up? `python -m benchmarks.soak [LAUNCHES]`. Exits non-zero if not. Linux only."""

import ast
import gc
import io
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from jupyter_client.manager import run_kernel

import ddplab
from benchmarks.measure import heading, row

VERDICTS = {
    "clean": ("ok", []),
    "slow": ("ok", []),
    "hang": ("hung", ["only-some-ranks"]),
    "exception": ("failed", ["rank-failed"]),
    "killed": ("failed", ["rank-failed"]),
    "interrupt": "interrupted",
}


def program(rank: int, kind: str, odd: int) -> None:
    dist.all_reduce(torch.ones(1))
    if rank == odd and kind == "hang":
        dist.all_gather_object([None] * dist.get_world_size(), 0)
    if rank == odd and kind == "exception":
        raise ValueError
    if rank == odd and kind == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == odd and kind in ("slow", "interrupt"):
        time.sleep(4 if kind == "slow" else 600)  # longer than any period of grace
    dist.barrier()


def is_right(kind: str, chance: random.Random) -> bool:
    size = chance.randint(2, 4)
    timer = threading.Timer(chance.uniform(0, 0.2), os.kill, [os.getpid(), signal.SIGINT])
    try:
        if kind == "interrupt":
            timer.start()
        run = ddplab.launch(
            program, size, args=(kind, chance.randrange(size)), check=False, timeout=120
        )
    except KeyboardInterrupt:
        return kind == "interrupt"
    return (run.status, [finding.kind for finding in run.findings]) == VERDICTS[kind]


def usage() -> tuple[int, float, int, int]:
    """Descriptors, megabytes, processes and temporary files, of us and of our fork server."""
    time.sleep(1)
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    files = list(Path(os.environ["TMPDIR"]).glob("ddplab-*"))
    megabytes = sum(process.memory_info().rss for process in family) / 1e6
    return sum(process.num_fds() for process in family), megabytes, len(family), len(files)


def many(count: int, kinds: list[str], seed: int) -> str:
    """This runs inside a kernel."""
    chance, wrong = random.Random(seed), Counter[str]()
    get_ipython().display_pub.publish = lambda *_, **__: None  # noqa: F821 (a thousand pictures)
    for kind in kinds:
        is_right(kind, chance)
    before = usage()
    for _ in range(count):
        wrong[kind := chance.choice(kinds)] += not is_right(kind, chance)
    return repr((dict(+wrong), before, usage()))


def in_a_kernel(count: int, kinds: list[str], seed: int = 0) -> tuple:
    printed = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        run_kernel(env=os.environ | {"TMPDIR": folder}, stderr=subprocess.DEVNULL) as client,
    ):
        reply = client.execute_interactive(
            f"from benchmarks.soak import many; print(many({count}, {kinds}, {seed}))",
            output_hook=lambda message: printed.write(message["content"].get("text", "")),
        )
    assert reply["content"]["status"] == "ok", reply["content"]
    return ast.literal_eval(printed.getvalue().splitlines()[-1])


def full_disk() -> str:
    """On a real file system of 64 KB, which takes root to mount."""

    def chatter(rank: int) -> None:
        for _ in range(5000):
            dist.all_reduce(torch.ones(1))

    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder], capture_output=True
        ).returncode:
            return "not tried: it needs root"
        os.environ["TMPDIR"], said = folder, "NO ERROR"
        try:
            ddplab.launch(chatter)
        except OSError as error:
            said = str(error)
        finally:
            del os.environ["TMPDIR"]
            subprocess.run(["umount", folder], check=True)
    return said


def main(count: int) -> bool:
    heading("Soak")
    wrong, before, after = in_a_kernel(count, [kind for kind in VERDICTS if kind != "slow"])
    row(f"{count} launches in one kernel", f"wrong verdicts: {wrong or 0}")
    for name, a, b in zip(
        ["descriptors", "MB", "processes", "temporary folders"], before, after, strict=True
    ):
        row(f"  {name}", f"{a:.0f} before, {b:.0f} after")
    is_well = (
        not wrong and after[0] <= before[0] and after[1] < before[1] + 30 and after[2:] == (2, 0)
    )

    with ThreadPoolExecutor(8) as pool:
        crowd = list(
            pool.map(lambda seed: in_a_kernel(10, ["clean", "slow", "hang"], seed), range(8))
        )
    wrong = sum((Counter(theirs) for theirs, *_ in crowd), Counter())
    row("8 kernels at once, 10 launches each", f"wrong verdicts: {dict(wrong) or 0}")

    ddplab.launch(program, args=("clean", 0))
    for server in psutil.Process().children():
        server.kill()
    row("the fork server killed", ddplab.launch(program, args=("clean", 0)).status)
    row("a full temporary folder", said := full_disk())
    return is_well and not wrong and said != "NO ERROR"


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 1000))
