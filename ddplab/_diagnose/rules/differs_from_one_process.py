"""The ranks compute something other than one process does."""

from ddplab._diagnose.evidence import Dated, Evidence

NAME, LESSON, IS_SILENT = "differs-from-one-process", "13", True


def find(evidence: Evidence) -> Dated:
    """One trace cannot show this. `_compare` writes these findings, from several runs."""
    yield from ()
