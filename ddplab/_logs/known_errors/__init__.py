"""Error messages that people meet in distributed jobs, and what each one means."""

import re

from ddplab._logs.known_errors import machines, programs, secondary
from ddplab._logs.known_errors.entry import KnownError
from ddplab._logs.known_errors.programs import UNUSED_PARAMETERS

__all__ = [
    "KNOWN_ERRORS",
    "PEER_GONE",
    "TIMED_OUT",
    "UNREADABLE_FILE",
    "UNUSED_PARAMETERS",
    "KnownError",
    "cause_in_a_run",
]

# What a backend says when it is the peers' fault.
TIMED_OUT = re.compile(r"timed out|wait timeout|failed to pass monitoredBarrier", re.I)
PEER_GONE = re.compile(r"connection (was |likely )*(closed|reset)|broken pipe|pair closure", re.I)

UNREADABLE_FILE = re.compile(r"^FileNotFoundError|^EOFError|PytorchStreamReader failed reading zip")

# The order matters: if two entries match one message, the earlier one is used.
KNOWN_ERRORS = (*programs.ERRORS, *machines.ERRORS, *secondary.ERRORS)


def cause_in_a_run(message: str) -> KnownError | None:
    """What we know of an exception that ended a rank."""
    for error in KNOWN_ERRORS:
        is_eligible = error.role == "cause" and "runs" in error.holds_in
        if is_eligible and any(re.search(p, message) for p in error.patterns):
            return error
    return None
