"""The plumbing that would otherwise clutter a lesson."""

import logging
import threading
import warnings
from collections.abc import Callable
from typing import Any

import psutil
import torch

from ddplab._api.run import Run, report_of
from ddplab._trace.events import Call


def calls(run: Run, rank: int = 0) -> list[Call]:
    """What a rank called, in order. Each call has `op`, `name`, `shape` and `numel`."""
    trace = report_of(run).trace
    return [trace.calls[call_id] for call_id in trace.ranks[rank].ids]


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
