"""Realistic mistakes, each a whole `fn(rank)` beside its fix. Never use these in a real job.

twin = broken.get("gather_on_rank_zero")
ddplab.launch(twin.broken, twin.world_size, check=False)
twin  # In a notebook, it shows its symptom, cause and cure, and the lines that differ.
"""

import difflib

from ddplab.broken import barriers, gathers, metrics, training  # noqa: F401 (they add their twins)
from ddplab.broken._twin import TWINS, Twin

__all__ = ["Twin", "diff", "get", "names"]


def names() -> list[str]:
    return sorted(TWINS)


def get(name: str) -> Twin:
    if name not in TWINS:
        close = difflib.get_close_matches(str(name), TWINS, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "broken.names() lists them."
        raise KeyError(f"There is no twin named {name!r}. {hint}")
    return TWINS[name]


def diff(name: str) -> str:
    """The mistake's lines, marked `-`, and the fix's, marked `+`, among those that they share."""
    return get(name)._diff()  # noqa: SLF001
