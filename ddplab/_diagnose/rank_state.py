"""Says what a rank is doing, and whether its failure was caused by another rank.

When rank 1 crashes, rank 0 soon raises "Connection closed by peer" in its all_reduce. We call that
a secondary error, because there is nothing to fix on rank 0. The diagnosis treats a rank with a
secondary error as if the rank were still blocked in that all_reduce.
"""

import math
import re
from typing import Literal, NamedTuple

from ddplab._logs.known_errors import PEER_GONE, TIMED_OUT
from ddplab._trace import words
from ddplab._trace.events import MAIN_THREAD, Stack
from ddplab._trace.trace import Rank, Trace, Waiting


class RankState(NamedTuple):
    kind: Literal["blocked", "failed", "finished", "running", "absent"]
    what: str  # "waiting in barrier", "raised KeyError"
    time: float  # when the rank entered this state
    stack: Stack = ()
    call: int | None = None  # the index of the call in which the rank is blocked

    def __str__(self) -> str:
        return self.what + words.at_line(self.stack)


def rank_state(trace: Trace, rank: int, *, final: bool = True) -> RankState:
    """The state is "absent" if the rank has not started yet, or a recording has no file for it."""
    state = trace.ranks[rank]
    if waits := open_waits(state, final=final):
        index = waits[0].calls[0]
        call, verb = trace.call(rank, index), "gave up" if has_secondary_error(state) else "waiting"
        return RankState("blocked", f"{verb} in {call.name}", waits[0].since, call.stack, index)
    if state.failed_at is not None:
        return RankState("failed", words.failure(state), state.failed_at, state.last_stack)
    if state.finished_at is not None:
        return RankState("finished", "finished", state.finished_at)
    if state.started is None:
        what = "no file" if trace.is_recording else "still starting"
        return RankState("absent", what, trace.stopped_at)
    what = "its recording ends" if trace.is_recording else "still running"
    return RankState("running", what, trace.stopped_at, state.stood)


def open_waits(state: Rank, *, final: bool) -> list[Waiting]:
    """The waits that keep a rank from finishing.

    `final` means that the run is over. A wait that ended in a timeout or a lost connection then
    counts too, because that call never got its partner.
    """
    if final and _gave_up_on_a_call(state):
        return [state.broken or Waiting((len(state.ids) - 1,), 0.0)] if state.ids else []
    if state.is_over:
        return []
    return [state.waits[t] for t in (MAIN_THREAD, *state.helpers) if t in state.waits]


def has_survived(trace: Trace, rank: int, index: int) -> bool:
    """Whether this call raised an error that the program caught.

    We know that the error was caught if the rank finished normally, or completed a later call.
    """
    state, in_thread = trace.ranks[rank], trace.call(rank, index).in_thread
    if index not in state.gave_up:
        return False

    def got_through(later: int) -> bool:
        call, is_fatal = trace.call(rank, later), state.broken and later in state.broken.calls
        if later in state.gave_up or call.refused or is_fatal or math.isnan(state.ended[later]):
            return False
        # Other threads and exit handlers keep running after an uncaught exception, so their calls
        # do not count.
        return call.in_thread == in_thread and state.began[later] < (state.failed_at or math.inf)

    return state.succeeded or any(map(got_through, range(index + 1, len(state.ids))))


def raised_at_last_call(trace: Trace, rank: int) -> bool:
    """Whether the rank raised on the user's line that made its last call."""
    state = trace.ranks[rank]
    if not state.ids or state.error is None:
        return False
    return trace.call(rank, len(state.ids) - 1).stack == state.error.stack


def timed_out(state: Rank) -> bool:
    """Whether the rank failed with a timeout error from the communication backend."""
    return _backend_said(state, TIMED_OUT)


def has_secondary_error(state: Rank) -> bool:
    """Whether the rank's error is secondary: a peer did not answer in time, or had exited."""
    return _gave_up_on_a_call(state) or _lost_the_store(state)


def _gave_up_on_a_call(state: Rank) -> bool:
    return timed_out(state) or _backend_said(state, PEER_GONE)


def _lost_the_store(state: Rank) -> bool:
    """Whether the rank lost its connection to the rendezvous store.

    That happens when the rank that hosts the store exits. It can happen outside any collective.
    """
    error = state.error
    return bool(error and error.type == "DistNetworkError" and PEER_GONE.search(error.message))


def _backend_said(state: Rank, pattern: re.Pattern[str]) -> bool:
    """Whether the rank's error matches `pattern`, and came from a communication call."""
    if state.error is None or not pattern.search(state.error.message):
        return False
    return state.broken is not None or "/gloo/" in state.error.message.replace("\\", "/")
