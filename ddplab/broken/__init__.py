"""Realistic mistakes, each a whole `fn(rank)` beside its fix. Never use these in a real job.

twin = broken.get("gather_on_rank_zero")
ddplab.launch(twin.broken, twin.world_size, check=False)
print(broken.diff("gather_on_rank_zero"))
"""

import difflib
import inspect
import re

from ddplab.broken import barriers, gathers, metrics  # noqa: F401 (they add their twins)
from ddplab.broken._twin import TWINS, Program, Twin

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
    twin = get(name)
    lines = difflib.unified_diff(_body(twin.broken), _body(twin.fixed), "broken", "fixed", n=99)
    return "".join(line for line in lines if not line.startswith("@@"))


def _body(program: Program) -> list[str]:
    source = inspect.getsource(program)
    body = re.sub(r'(?s)\A.*?^def [^\n]*\n(    """.*?"""\n)?', "", source, count=1, flags=re.M)
    return body.splitlines(keepends=True)
