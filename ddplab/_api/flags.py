"""Faults and the link as `%%ranks` and `ddplab run` spell them."""

import re
from collections.abc import Iterable
from typing import Any

from ddplab._trace.errors import InputError
from ddplab._trace.faults import Delay, Fault, Kill, Link

DELAY: dict[str, Any] = {
    "metavar": "RANK:SECONDS[@CALL]",
    "help": "Hold a rank before that call, or before each.",
}
KILL: dict[str, Any] = {
    "metavar": "RANK[@CALL]",
    "help": "Kill a rank before that call, or before its first.",
}
LINK: dict[str, Any] = {
    "metavar": "BANDWIDTH[,LATENCY]",
    "help": "Emulate a link for sends and receives: bytes a second, seconds.",
}
_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"


def faults(delays: Iterable[str], kills: Iterable[str]) -> tuple[Fault, ...]:
    found: list[Fault] = []
    for text in delays:
        match = re.fullmatch(rf"(\d+):{_NUMBER}(?:@(\d+))?", text)
        if match is None:
            raise InputError(f"--delay takes {DELAY['metavar']}, such as 1:0.5@3, not {text!r}.")
        found.append(Delay(int(match[1]), float(match[2]), int(match[3]) if match[3] else None))
    for text in kills:
        match = re.fullmatch(r"(\d+)(?:@(\d+))?", text)
        if match is None:
            raise InputError(f"--kill takes {KILL['metavar']}, such as 1@3, not {text!r}.")
        found.append(Kill(int(match[1]), int(match[2] or 1)))
    return tuple(found)


def link(text: str | None) -> Link | None:
    if text is None:
        return None
    match = re.fullmatch(rf"{_NUMBER}(?:,{_NUMBER})?", text)
    if match is None:
        raise InputError(f"--link takes {LINK['metavar']}, such as 20e6,0.002, not {text!r}.")
    return Link(float(match[1]), float(match[2] or 0))
