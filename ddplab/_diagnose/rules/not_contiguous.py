"""A call that works in place is given a strided view with gaps, such as a matrix's column."""

from ddplab._diagnose.evidence import Dated, Evidence, first_on_each_line
from ddplab._diagnose.sites import Sites
from ddplab._trace import words
from ddplab._trace.findings import Finding, Onset

NAME, LESSON, IS_SILENT = "not-contiguous", "11", True


def find(evidence: Evidence) -> Dated:
    trace = evidence.trace
    for time, call, calls in first_on_each_line(trace, lambda c: c.has_gaps, lambda *_: True):
        finding = Finding(
            NAME,
            f"{words.ranks(calls)} gave {call.name} a tensor with gaps{words.at_line(call.stack)}.",
            "pass `tensor.contiguous()`, and copy the result back if the original needs it.",
            Sites(trace).calls(calls).rows(),
            "A column or a strided slice skips memory. Gloo ignores that, and works on the "
            "elements that follow the first one: the wrong ones.",
            onset=Onset(*min(calls.items())),
        )
        yield time, finding
