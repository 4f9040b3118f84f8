"""An asynchronous call whose handle was never waited for."""

import math

from ddplab._diagnose.evidence import Dated, Evidence, first_on_each_line
from ddplab._diagnose.sites import Sites
from ddplab._trace import words
from ddplab._trace.findings import Finding, Onset

NAME, LESSON, IS_SILENT = "unwaited", "11", True


def find(evidence: Evidence) -> Dated:
    trace = evidence.trace

    def is_forgotten(rank: int, index: int) -> bool:
        if not (trace.ranks[rank].succeeded and math.isnan(trace.ranks[rank].waited[index])):
            return False
        where = trace.locate(rank, index)
        # A receive that nothing was sent to may be a listener that was never needed.
        return where is not None and len(trace.meeting(*where)) > 1

    for time, call, calls in first_on_each_line(trace, lambda c: c.needs_wait, is_forgotten):
        finding = Finding(
            NAME,
            f"{words.ranks(calls)} never waited for the asynchronous {call.name}"
            f"{words.at_line(call.stack)}.",
            "keep the handle, and call `.wait()` on it before you read or change the tensor.",
            Sites(trace).calls(calls).rows(),
            "Until then the tensor may hold the old values, the new ones, or a mixture.",
            onset=Onset(*min(calls.items())),
        )
        yield time, finding
