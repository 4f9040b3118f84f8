"""A trace in, a status and findings out. Pure functions: no torch, no processes, no clock.

`waits` proves that a run cannot finish. `splits` finds where the ranks' calls stop pairing up,
and `causes` decides what is to blame for that. `sentences` and `failures` write the findings.
`silent` finds the bugs that never hang, and `logs` explains a log, which has no trace.
"""

import math
from collections.abc import Collection

from ddplab._diagnose import failures, sentences, silent, splits, unfinished
from ddplab._diagnose.causes import cause_of_split, cause_of_waits
from ddplab._diagnose.waits import is_fallout, stuck_ranks, timed_out
from ddplab._trace.findings import Finding, Status
from ddplab._trace.trace import Trace

_MOST_FINDINGS = 5


def diagnose(trace: Trace, ignore: Collection[str] = ()) -> tuple[Status, list[Finding]]:
    """The status of a run that is over, and its findings, root cause first."""
    stuck = stuck_ranks(trace, final=True)
    status = _status(trace, is_stuck=bool(stuck))
    found = splits.find(trace)

    causes = [cause_of_split(trace, split) for split in found]
    is_explained = any(split.blocks or split.stream.kind == "creations" for split in found)
    if not is_explained and (cause := cause_of_waits(trace, stuck)):
        causes.append(cause)
    dated = [(cause.time, sentences.explain(trace, cause, status)) for cause in causes]
    dated += failures.explain(trace, found)
    findings = [finding for _, finding in sorted(dated, key=lambda pair: pair[0])]

    if status == "timeout":
        findings.append(sentences.stalled(trace))
    elif status == "failed" and not findings:
        fallout = failures.explain(trace, [], with_fallout=True)
        findings += unfinished.vanished(trace) or [finding for _, finding in fallout]
    elif status != "ok" and not findings:
        findings.append(unfinished.standing(trace))
    # Once calls are out of step, what follows says nothing. And a hang is told first.
    out_of_step = [cause.time for cause in causes if cause.kind != "different-arguments"]
    findings += silent.find(trace, before=min(out_of_step, default=math.inf))
    distinct = {finding.message: finding for finding in findings if finding.kind not in ignore}
    return status, list(distinct.values())[:_MOST_FINDINGS]


def _status(trace: Trace, is_stuck: bool) -> Status:
    if all(state.succeeded for state in trace.ranks):
        return "ok"
    failed = [state for state in trace.ranks if state.failed_at is not None]
    gave_up = any(map(timed_out, failed))
    if failed and not (gave_up and all(map(is_fallout, failed))):
        return "failed"
    if is_stuck:
        return "hung"
    return "timeout" if gave_up or trace.cutoff else "unknown"
