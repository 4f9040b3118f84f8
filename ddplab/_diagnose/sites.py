"""The table under a finding: which ranks are where."""

from collections.abc import Iterable

from ddplab._diagnose.rank_state import is_fallout, open_waits, rank_state
from ddplab._trace import words
from ddplab._trace.events import Stack
from ddplab._trace.findings import Site
from ddplab._trace.trace import Trace, Waiting


class Sites:
    """Collects rows, and merges the ranks whose rows read the same."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._rows: dict[tuple[str | None, Stack, str, str], list[int]] = {}
        self._shown: set[tuple[int, int]] = set()
        self._placed: set[int] = set()

    def calls(self, calls: dict[int, int]) -> "Sites":
        for rank, index in sorted(calls.items()):
            if (rank, index) not in self._shown:
                self._shown.add((rank, index))
                call = self._trace.call(rank, index)
                what = f"{self._state(rank, index)} {call.name}"
                self._add(rank, call.op, call.stack, what, words.arguments(self._trace, call))
        return self

    def place(self, ranks: Iterable[int], stack: Stack, what: str) -> "Sites":
        for rank in ranks:
            self._placed.add(rank)
            self._add(rank, None, stack, what, "")
        return self

    def with_endings(self) -> "Sites":
        """Add every rank's last call, and where it stood if that was elsewhere."""
        for rank, state in enumerate(self._trace.ranks):
            waits, now = open_waits(state, final=True), rank_state(self._trace, rank)
            is_running = now.kind == "running" and not self._trace.is_recording
            if (is_running or now.kind == "absent") and rank not in self._placed:
                self.place([rank], now.stack, now.what)
            for waiting in waits:
                if not any((rank, index) in self._shown for index in waiting.calls):
                    self.calls({rank: waiting.calls[0]})
            if state.ids and not waits:
                self.calls({rank: len(state.ids) - 1})
            elif not state.ids and state.succeeded:
                self.place([rank], (), "finished without a call")
        return self

    def rows(self) -> list[Site]:
        return [
            Site(sorted(set(ranks)), op, list(stack), what, detail)
            for (op, stack, what, detail), ranks in self._rows.items()
        ]

    def _add(self, rank: int, op: str | None, stack: Stack, what: str, detail: str) -> None:
        self._rows.setdefault((op, stack, what, detail), []).append(rank)

    def _state(self, rank: int, index: int) -> str:
        state = self._trace.ranks[rank]
        if index in _awaited(open_waits(state, final=True)):
            return "gave up in" if is_fallout(state) else "waiting in"
        died_in = list(state.waits.values())
        if state.broken:
            died_in.append(state.broken)
        if state.failed_at is not None and index in _awaited(died_in):
            return "failed in"
        if index < len(state.ids) - 1 or state.waits:
            return "called"
        return "finished after" if state.succeeded else "last called"


def _awaited(waits: Iterable[Waiting]) -> set[int]:
    return {index for waiting in waits for index in waiting.calls}
