"""A catalogue of the error messages that are common in distributed jobs, with causes and fixes.

The entries are in three files, by who is at fault: `programs`, `machines`, and `secondary` for
errors that one rank gets because of another. `entry` describes the fields of an entry.
"""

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

# What a backend raises when a peer does not answer in time, or has exited.
TIMED_OUT = re.compile(r"timed out|wait timeout|failed to pass monitoredBarrier", re.I)
PEER_GONE = re.compile(r"connection (was |likely )*(closed|reset)|broken pipe|pair closure", re.I)

UNREADABLE_FILE = re.compile(r"^FileNotFoundError|^EOFError|PytorchStreamReader failed reading zip")

# The order matters: if two entries match one message, the earlier one is used.
KNOWN_ERRORS = (*programs.ERRORS, *machines.ERRORS, *secondary.ERRORS)


def cause_in_a_run(message: str) -> KnownError | None:
    """Look up an exception that ended a rank, in a run that ddplab launched or recorded."""
    for error in KNOWN_ERRORS:
        is_eligible = error.role == "cause" and "runs" in error.holds_in
        if is_eligible and any(re.search(p, message) for p in error.patterns):
            return error
    return None
