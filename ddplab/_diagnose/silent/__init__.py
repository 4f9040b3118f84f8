"""Bugs that neither hang nor raise. Each rule yields findings with the time at which they began."""

import math

from ddplab._diagnose.silent import calls, order, samplers, training
from ddplab._trace.findings import Finding
from ddplab._trace.trace import Trace

_RULES = (
    calls.unwaited,
    calls.not_contiguous,
    order.swapped_names,
    order.swapped_lines,
    training.replicas_diverged,
    training.same_data,
    samplers.repeated_samples,
    samplers.same_shuffle,
)


def find(trace: Trace, before: float) -> list[Finding]:
    """`before` is when the ranks' calls got out of step, if they did."""
    dated = sorted((pair for rule in _RULES for pair in rule(trace)), key=lambda pair: pair[0])
    first: dict[object, Finding] = {}
    for time, finding in dated:
        # Calls that are out of step also meet in the wrong order, but that is no news.
        if time < before and (before == math.inf or finding.kind != "different-order"):
            first.setdefault((finding.kind, *finding.sites[0].stack), finding)
    return list(first.values())
