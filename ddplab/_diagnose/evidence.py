"""What every rule is given: the trace, and what has been worked out from it once for all."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from ddplab._diagnose.causes import Cause
from ddplab._diagnose.divergence import search
from ddplab._diagnose.divergence.search import Parting
from ddplab._diagnose.mismatch import Split
from ddplab._diagnose.sites import Sites
from ddplab._trace.events import Call
from ddplab._trace.findings import Finding, Status
from ddplab._trace.trace import Trace

Dated = Iterator[tuple[float, Finding]]  # each finding with the time at which its trouble began
Text = tuple[str, str, str]  # message, why, fix


@dataclass
class Evidence:
    trace: Trace
    status: Status
    splits: list[Split]
    causes: list[Cause]

    @property
    def out_of_step_since(self) -> float:
        """When calls began to meet the wrong partners. Silent findings after that are dropped."""
        shifts = (cause.time for cause in self.causes if cause.kind != "different-arguments")
        return min(shifts, default=math.inf)

    def findings(self, kind: str, write: Callable[[Trace, Cause, Call], Text]) -> Dated:
        """A finding for each cause of this kind. `write` gets the first call that is to blame."""
        for cause in (cause for cause in self.causes if cause.kind == kind):
            call, sites = self.trace.call(*min(cause.calls.items())), Sites(self.trace)
            if kind == "rank-failed" and call.handling:
                sites.place(cause.calls, call.handling.stack, f"raised {call.handling.type}")
            sites.calls(cause.calls).calls(cause.met)
            if self.status != "ok":
                sites.with_endings()
            message, why, fix = write(self.trace, cause, call)
            finding = Finding(
                kind,
                message,
                fix,
                sites.rows(),
                why,
                cycle=list(cause.waits_for),
                is_replayed=cause.is_replayed,
            )
            yield cause.time, with_parting(self.trace, finding, cause.parting, list(cause.calls))


def with_parting(
    trace: Trace, finding: Finding, parting: Parting | None, makers: list[int]
) -> Finding:
    if parting is None:
        return finding
    parted = search.parted(trace, parting, makers)
    return replace(finding, parted=parted, excerpt=search.excerpt(trace, parting))


def first_on_each_line(
    trace: Trace, is_suspect: Callable[[Call], bool], is_guilty: Callable[[int, int], bool]
) -> Iterator[tuple[float, Call, dict[int, int]]]:
    suspects = {i for i, call in enumerate(trace.calls) if is_suspect(call) and not call.refused}
    if not suspects:
        return
    lines: dict[object, dict[int, int]] = {}
    for rank, state in enumerate(trace.ranks):
        for index, call_id in enumerate(state.ids):
            if call_id in suspects and is_guilty(rank, index):
                lines.setdefault(trace.calls[call_id].stack, {}).setdefault(rank, index)
    for calls in lines.values():
        rank, index = min(calls.items())
        yield trace.ranks[rank].began[index], trace.call(rank, index), calls
