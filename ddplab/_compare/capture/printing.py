"""Records each printed line that contains a number, with what the job had done just before.

`print(f"acc {acc}")` after an evaluation and an all_reduce should give the same number in both
runs. `print(f"loss {loss}")` straight after a training step should not, because that loss comes
from one rank's batch. `verdict/outputs.py` uses what is recorded here to tell such cases apart.
"""

import functools
import re
import sys
from collections import deque
from typing import Any

from ddplab._compare.capture.context import Context
from ddplab._compare.capture.forwards import Forward, ForwardHooks
from ddplab._compare.records import PrintedLine
from ddplab._record import checksums
from ddplab._record.observers import Observer, RecordedCall

_MAX_LINES = 10_000  # We keep this many lines from the start of a log, and as many from its end.
_MAX_LINE_LENGTH = 2000
_HAS_A_NUMBER = re.compile(r"\d|nan|inf", re.IGNORECASE)
# A reduced tensor up to this size may be a metric, so we keep its values.
_MAX_REDUCED_ELEMENTS = 8


class PrintHooks(Observer):
    sees = "the program's own reductions"

    def __init__(self, context: Context, forwards: ForwardHooks) -> None:
        self._context, self._record, self._forwards = context, context.record, forwards
        # Each line is kept with the forward passes just before it. Only at the end do we know
        # whether those passes were trained on, or were an evaluation without `no_grad`.
        self._first_lines: list[tuple[PrintedLine, list[Forward]]] = []
        self._last_lines: deque[tuple[PrintedLine, list[Forward]]] = deque(maxlen=_MAX_LINES)
        self._reductions_checksum: int | None = None
        self._reduced_values: deque[float] = deque(maxlen=4 * _MAX_REDUCED_ELEMENTS)
        # For stdout and for stderr, this holds the text written since the last newline.
        self._unfinished: dict[int, str] = {}
        for number, stream in enumerate((sys.stdout, sys.stderr)):
            vars(stream)["write"] = functools.partial(self._write, number, stream.write)

    def on_step(self, optimizer: Any) -> None:
        self._reductions_checksum = None

    def on_call(self, call: RecordedCall) -> None:
        # A DDP communication hook may send gradients in a coarser dtype than the model's.
        if call.in_backward:
            for tensor in checksums.tensors_in(call.tensors):
                if tensor.is_floating_point():
                    self._forwards.note_dtype(tensor)
        elif _is_a_reduction(call):
            self._reductions_checksum = self._reductions_checksum or 0

    def on_result(self, call: RecordedCall) -> None:
        if not _is_a_reduction(call):
            return
        for tensor in checksums.tensors_in(call.tensors):
            self._reductions_checksum = checksums.of_tensor(tensor, self._reductions_checksum or 0)
            if tensor.is_floating_point() and tensor.numel() <= _MAX_REDUCED_ELEMENTS:
                self._reduced_values.extend(tensor.detach().flatten().tolist())

    def finish(self) -> None:
        lines = [*self._first_lines, *self._last_lines, self._line_with_context("")]
        for line, forwards in lines:
            line.has_evaluated |= not all(forward.was_trained_on for forward in forwards)
        *self._record.printed, self._record.ending = (line for line, _ in lines)

    def _write(self, stream: int, original: Any, text: str) -> Any:
        written = original(text)
        if self._context.is_recording:
            *lines, unfinished = (self._unfinished.get(stream, "") + text).split("\n")
            self._unfinished[stream] = unfinished[-_MAX_LINE_LENGTH:]
            with self._context.guarded():
                for line in lines:
                    self._record_line(line.rstrip("\r"))
        return written

    def _record_line(self, text: str) -> None:
        if "\r" in text or not _HAS_A_NUMBER.search(text):  # "\r" marks a progress bar.
            return
        place = self._context.recorder.here()
        if any(code.co_filename.endswith("warnings.py") for code in place.codes):
            return
        if len(self._last_lines) == _MAX_LINES:
            self._record.lines_left_out += 1
        kept = self._first_lines if len(self._first_lines) < _MAX_LINES else self._last_lines
        kept.append(self._line_with_context(text[:_MAX_LINE_LENGTH]))

    def _line_with_context(self, text: str) -> tuple[PrintedLine, list[Forward]]:
        record, recent = self._record, self._forwards.recent
        when = self._context.here(), record.step_calls, self._forwards.count, len(record.losses)
        reductions = self._reductions_checksum, tuple(self._reduced_values)
        line = PrintedLine(text, *when, recent.has_evaluated, *reductions)
        return line, list(recent.forwards)[-4:]


def _is_a_reduction(call: RecordedCall) -> bool:
    """Whether this call may combine the ranks' values into a result that the job then prints.

    Reductions and gathers count, and so does a broadcast in the user's own code. A library's
    broadcast does not count, since libraries broadcast things such as seeds and paths.
    """
    if call.in_backward or call.place.origin not in ("user", "library"):
        return False
    is_users_broadcast = call.op == "broadcast" and call.place.origin == "user"
    return "reduce" in call.op or "gather" in call.op or is_users_broadcast
