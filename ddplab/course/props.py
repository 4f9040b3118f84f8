"""The plumbing that would otherwise clutter a lesson."""

import atexit
import logging
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from typing import Any

import psutil
import torch

from ddplab._api.run import Run
from ddplab._launcher import system
from ddplab._trace.events import Call

_PROGRAMS = {"python": [], "torchrun": ["-m", "torch.distributed.run"], "ddplab": ["-m", "ddplab"]}


def calls(run: Run, rank: int = 0) -> list[Call]:
    """What a rank called, in order. Each call has `op`, `name`, `shape` and `numel`."""
    trace = run._report.trace
    return [trace.calls[call_id] for call_id in trace.ranks[rank].ids]


def enter_scratch_folder() -> None:
    """Work in an empty folder, which goes when the kernel does."""
    folder = tempfile.mkdtemp(prefix="lesson-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.chdir(folder)
    sys.path.insert(0, folder)


def shell(command: str) -> "subprocess.CompletedProcess[str]":
    """Run `python`, `torchrun` or `ddplab`, from this kernel's environment. Keeps the output."""
    program, *args = shlex.split(command)
    if program not in _PROGRAMS:
        raise ValueError(f"The command must start with one of {list(_PROGRAMS)}.")
    variables = {"GLOO_SOCKET_IFNAME": name} if (name := system.loopback_interface()) else {}
    return subprocess.run(
        [sys.executable, *_PROGRAMS[program], *args],
        env={**os.environ, **variables, "PYTHONIOENCODING": "utf-8"},
        capture_output=True,
        encoding="utf-8",
    )


def trainer(**options: Any) -> Any:
    """A real lightning.Trainer for DDP on the ranks that are running, without its chatter."""
    import lightning

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    usual = {"num_sanity_val_steps": 0, "enable_checkpointing": "callbacks" in options}
    devices = torch.distributed.get_world_size()
    settings: dict[str, Any] = quiet | usual | options
    return lightning.Trainer(accelerator="cpu", devices=devices, strategy="ddp", **settings)


def multilabel_data(samples: int, classes: int = 17) -> tuple[torch.Tensor, torch.Tensor]:
    """Made-up features [samples, 24] and 0/1 labels [samples, classes], from common to rare."""
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(samples, 24, generator=generator, dtype=torch.float64)
    noise = torch.randn(samples, classes, generator=generator, dtype=torch.float64)
    evidence = features[:, torch.arange(classes) % 24] + 0.7 * noise
    return features, (evidence > torch.linspace(0.5, 2.7, classes)).long()


def peak_memory(action: Callable[[], object]) -> float:
    """By how many megabytes this process grows during the action, sampled each millisecond."""
    process, is_done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample() -> None:
        while not is_done.wait(0.001):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        action()
    finally:
        is_done.set()
    return (max(*sizes, process.memory_info().rss) - sizes[0]) / 1e6
