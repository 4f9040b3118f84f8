"""Mistakes that show in a single call."""

import math
from collections.abc import Callable, Iterator

from ddplab._diagnose.sites import Sites
from ddplab._trace import words
from ddplab._trace.events import Call
from ddplab._trace.findings import Finding
from ddplab._trace.trace import Trace

Dated = Iterator[tuple[float, Finding]]


def unwaited(trace: Trace) -> Dated:
    def is_forgotten(rank: int, index: int) -> bool:
        if not (trace.ranks[rank].succeeded and math.isnan(trace.ranks[rank].waited[index])):
            return False
        where = trace.locate(rank, index)
        # A receive that nothing was sent to may be a listener that was never needed.
        return where is not None and len(trace.meeting(*where)) > 1

    for time, call, calls in _first_on_each_line(trace, lambda c: c.needs_wait, is_forgotten):
        finding = Finding(
            "unwaited",
            f"{words.ranks(calls)} never waited for the asynchronous {call.name}"
            f"{words.at_line(call.stack)}.",
            "keep the handle, and call `.wait()` on it before you read or change the tensor.",
            Sites(trace).calls(calls).rows(),
            "Until then the tensor may hold the old values, the new ones, or a mixture.",
        )
        yield time, finding


def not_contiguous(trace: Trace) -> Dated:
    for time, call, calls in _first_on_each_line(trace, lambda c: c.has_gaps, lambda *_: True):
        finding = Finding(
            "not-contiguous",
            f"{words.ranks(calls)} gave {call.name} a tensor with gaps{words.at_line(call.stack)}.",
            "pass `tensor.contiguous()`, and copy the result back if the original needs it.",
            Sites(trace).calls(calls).rows(),
            "A column or a strided slice skips memory. Gloo ignores that, and works on the "
            "elements that follow the first one: the wrong ones.",
        )
        yield time, finding


def _first_on_each_line(
    trace: Trace, is_suspect: Callable[[Call], bool], is_guilty: Callable[[int, int], bool]
) -> Iterator[tuple[float, Call, dict[int, int]]]:
    suspects = {i for i, call in enumerate(trace.calls) if is_suspect(call) and not call.refused}
    lines: dict[object, dict[int, int]] = {}
    for rank, state in enumerate(trace.ranks if suspects else ()):
        for index, call_id in enumerate(state.ids):
            if call_id in suspects and is_guilty(rank, index):
                lines.setdefault(trace.calls[call_id].stack, {}).setdefault(rank, index)
    for calls in lines.values():
        rank, index = min(calls.items())
        yield trace.ranks[rank].began[index], trace.call(rank, index), calls
