"""What the diagnosis concludes. The field names are those of the JSON report."""

from typing import Literal

from msgspec import Struct

from ddplab._trace.events import Frame

Status = Literal["ok", "failed", "hung", "timeout", "unknown"]


class Site(Struct, frozen=True):
    """Some ranks, and a place in the program."""

    ranks: list[int]
    op: str | None  # None where the place is no communication call
    stack: list[Frame]
    what: str = ""  # "waits in all_gather"
    detail: str = ""  # "float32[4]"


class Finding(Struct, frozen=True):
    """One cause: what happened, where, why that goes wrong, and how to fix it."""

    kind: str
    message: str
    fix: str
    sites: list[Site]
    why: str = ""
