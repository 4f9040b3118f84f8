"""What a log tells: NCCL's watchdog lines side by side, or a message from the catalogue."""

from ddplab._diagnose.evidence import Dated, Evidence

NAME, LESSON, IS_SILENT = "known-error", "10", False


def find(evidence: Evidence) -> Dated:
    """A trace has no findings of this kind. A log, which has no trace, goes to `_diagnose.logs`."""
    yield from ()
