"""A trace in, a status and findings out. Pure functions: no torch, no processes, no clock.

`waits` proves that a run cannot finish. `splits` finds where the ranks' calls stop pairing up,
and `causes` decides what is to blame for that. Each module of `kinds` then writes its findings.
"""

from collections.abc import Collection

from ddplab._diagnose import mismatch, summary
from ddplab._diagnose.causes import (
    cause_among_queued_calls,
    cause_despite_threads,
    cause_of_split,
    cause_of_waits,
    cause_of_wrong_answer,
)
from ddplab._diagnose.deadlock import stuck_ranks
from ddplab._diagnose.evidence import Evidence
from ddplab._diagnose.rank_state import is_fallout, timed_out
from ddplab._diagnose.rules import KINDS
from ddplab._trace.findings import Finding, Status
from ddplab._trace.report import Report
from ddplab._trace.trace import Trace

_MOST_FINDINGS = 5


def report(trace: Trace, outputs: list[str] | None = None, ignore: Collection[str] = ()) -> Report:
    status, findings = diagnose(trace, ignore)
    outputs = outputs or [""] * len(trace.ranks)
    return Report(status, findings, outputs, trace, summary.checked(trace), summary.notes(trace))


def diagnose(trace: Trace, ignore: Collection[str] = ()) -> tuple[Status, list[Finding]]:
    """The status of a run that is over, and its findings, root cause first."""
    stuck = stuck_ranks(trace, final=True)
    status = _status(trace, is_stuck=bool(stuck))
    found = mismatch.find(trace)

    causes = [cause_of_split(trace, split) for split in found]
    is_explained = any(split.blocks or split.stream.kind == "creations" for split in found)
    if not is_explained:
        cause = cause_of_waits(trace, stuck) or cause_among_queued_calls(trace)
        if cause is None and status == "timeout":
            cause = cause_despite_threads(trace)
        if cause is None and status == "failed":
            cause = cause_of_wrong_answer(trace)
        if cause:
            causes.append(cause)
    evidence = Evidence(trace, status, found, causes)
    findings = [finding for finding in _findings(evidence) if finding.kind not in ignore]
    return status, findings[:_MOST_FINDINGS]


def _findings(evidence: Evidence) -> list[Finding]:
    """Hangs and failures first, then silent bugs. Both are sorted by time, without duplicates."""
    dated = [pair for kind in KINDS.values() for pair in kind.find(evidence)]
    loud: dict[object, Finding] = {}
    silent: dict[object, Finding] = {}
    for time, finding in sorted(dated, key=lambda pair: pair[0]):
        if not KINDS[finding.kind].IS_SILENT:
            # One skipped step can put several groups out of step.
            line = finding.parted and (finding.parted.file, finding.parted.line)
            loud.setdefault(line or finding.message, finding)
        elif time < evidence.out_of_step_since:
            silent.setdefault((finding.kind, *finding.sites[0].stack), finding)
    return [*loud.values(), *silent.values()]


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
