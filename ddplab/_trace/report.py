"""All that is known of a run that is over. `show` presents it, and `files` saves it."""

from dataclasses import dataclass

from ddplab._trace.findings import Finding, Status
from ddplab._trace.trace import Trace


@dataclass
class Report:
    status: Status
    findings: list[Finding]
    outputs: list[str]
    trace: Trace

    @property
    def is_clean(self) -> bool:
        return self.status == "ok" and not self.findings

    @property
    def has_timeline(self) -> bool:
        has_calls = any(state.ids for state in self.trace.ranks)
        return has_calls or not (self.is_clean or self.trace.is_recording)
