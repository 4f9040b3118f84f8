"""The form of one entry in the catalogue of known errors."""

from typing import Literal, NamedTuple

# The part that an error plays in a failure. It decides which of a log's errors is reported first.
Role = Literal[
    "cause",
    "vague",  # It may be the cause, but a more specific error is preferred if there is one.
    "timeout",
    "nonsense",  # The rank went on with the result of a collective that had gone wrong.
    "peer-gone",  # The connection to another process was lost.
    "stopped",  # The job got a signal. Launchers also send one after something else has failed.
    "hint",  # Healthy jobs print it too, or it only repeats another error.
]
ONLY_LOGS, ONLY_RUNS = ("logs",), ("runs",)


class KnownError(NamedTuple):
    # Regular expressions, of which one must match. Searching for each separately is faster than
    # searching for `a|b`. A report quotes the matched text. In a log, a space also matches a line
    # break.
    patterns: tuple[str, ...]
    why: str
    fix: str
    lesson: str = ""
    role: Role = "cause"
    # Whether the entry applies to logs, to runs that ddplab launched or recorded, or to both.
    holds_in: tuple[str, ...] = ("logs", "runs")
    from_a_log: str = ""  # extra advice that is added only when the error was found in a log
