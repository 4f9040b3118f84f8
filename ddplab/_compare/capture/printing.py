"""Lines with numbers that the job prints, each with what it had done since its last step."""

import functools
import re
import sys
from collections import deque
from typing import Any

from ddplab._compare.capture.context import Context
from ddplab._compare.capture.forwards import Call, Forwards
from ddplab._compare.records import Printed
from ddplab._record import checksums
from ddplab._record.observers import Made, Observer

_MOST_LINES = 10_000  # from the start, and as many from the end
_LONGEST_LINE = 2000
_HAS_A_NUMBER = re.compile(r"\d|nan|inf", re.IGNORECASE)
_SMALL = 8  # elements


class Printing(Observer):
    sees = "the program's own reductions"

    def __init__(self, context: Context, forwards: Forwards) -> None:
        self._context, self._account, self._forwards = context, context.account, forwards
        # Whether a call with gradients was an evaluation shows only later.
        self._first: list[tuple[Printed, list[Call]]] = []
        self._last: deque[tuple[Printed, list[Call]]] = deque(maxlen=_MOST_LINES)
        self._reductions: int | None = None
        self._reduced: deque[float] = deque(maxlen=4 * _SMALL)
        self._begun: dict[int, str] = {}  # by stream
        for number, stream in enumerate((sys.stdout, sys.stderr)):
            vars(stream)["write"] = functools.partial(self._write, number, stream.write)

    def on_step(self, optimizer: Any) -> None:
        self._reductions = None

    def on_call(self, call: Made) -> None:
        if call.in_backward:  # DDP may compress gradients.
            for tensor in checksums.tensors_in(call.tensors):
                if tensor.is_floating_point():
                    self._forwards.note_dtype(tensor)
        elif _is_a_reduction(call):
            self._reductions = self._reductions or 0

    def on_result(self, call: Made) -> None:
        if not _is_a_reduction(call):
            return
        for tensor in checksums.tensors_in(call.tensors):
            self._reductions = checksums.of_tensor(tensor, self._reductions or 0)
            if tensor.is_floating_point() and tensor.numel() <= _SMALL:
                self._reduced.extend(tensor.detach().flatten().tolist())

    def finish(self) -> None:
        lines = [*self._first, *self._last, self._now("")]
        for line, calls in lines:
            line.has_evaluated |= not all(call.has_trained for call in calls)
        *self._account.printed, self._account.ending = (line for line, _ in lines)

    def _write(self, stream: int, original: Any, text: str) -> Any:
        written = original(text)
        if self._context.is_on:
            *lines, begun = (self._begun.get(stream, "") + text).split("\n")
            self._begun[stream] = begun[-_LONGEST_LINE:]
            with self._context.guarded():
                for line in lines:
                    self._note(line.rstrip("\r"))
        return written

    def _note(self, text: str) -> None:
        if "\r" in text or not _HAS_A_NUMBER.search(text):  # "\r" marks a progress bar.
            return
        place = self._context.recorder.here()
        if any(code.co_filename.endswith("warnings.py") for code in place.codes):
            return
        if len(self._last) == _MOST_LINES:
            self._account.lines_left_out += 1
        kept = self._first if len(self._first) < _MOST_LINES else self._last
        kept.append(self._now(text[:_LONGEST_LINE]))

    def _now(self, text: str) -> tuple[Printed, list[Call]]:
        account, recent = self._account, self._forwards.recent
        when = self._context.here(), account.count, self._forwards.count, len(account.losses)
        line = Printed(text, *when, recent.has_evaluated, self._reductions, tuple(self._reduced))
        return line, list(recent.calls)[-4:]


def _is_a_reduction(call: Made) -> bool:
    """Gathers and the user's broadcasts count too. A library broadcasts for its own bookkeeping."""
    if call.in_backward or call.place.origin not in ("user", "library"):
        return False
    is_users_broadcast = call.op == "broadcast" and call.place.origin == "user"
    return "reduce" in call.op or "gather" in call.op or is_users_broadcast
