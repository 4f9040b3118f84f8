"""One entry of the catalogue."""

from typing import Literal, NamedTuple

Role = Literal[
    "cause",
    "vague",  # It may be a cause, but a more specific error says it better.
    "timeout",
    "nonsense",  # The rank went on with the result of a collective that had gone wrong.
    "peer-gone",
    "stopped",  # by a signal, which launchers also send once something else has failed
    "hint",  # Healthy jobs print it too, or it only repeats another error.
]
ONLY_LOGS, ONLY_RUNS = ("logs",), ("runs",)


class KnownError(NamedTuple):
    # Regular expressions, of which one must match. They are kept apart because searching for
    # `a|b` is slow. A report quotes what matched. In a log, a space matches a line break too.
    patterns: tuple[str, ...]
    why: str
    fix: str
    lesson: str = ""
    role: Role = "cause"
    holds_in: tuple[str, ...] = ("logs", "runs")  # where the fix is sure to be right
    from_a_log: str = ""  # more advice, for a job that ddplab did not run
