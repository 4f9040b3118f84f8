"""The state of the global random generators of Python, NumPy and torch."""

import random
from typing import Any

import numpy as np
import torch


def current() -> dict[str, Any]:
    """Those on the CPU, which data loading uses."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }


def current_with_gpu() -> dict[str, Any]:
    """Dropout on a GPU draws from that GPU's own generator."""
    return current() | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
