"""Some ranks make a call that the others never make."""

from ddplab._diagnose import messages
from ddplab._diagnose.causes import Cause
from ddplab._diagnose.evidence import Dated, Evidence, Text
from ddplab._diagnose.rank_state import rank_state
from ddplab._trace import words
from ddplab._trace.events import Call
from ddplab._trace.trace import Trace
from ddplab._trace.words import agree, ranks, ranks_do

NAME, LESSON, IS_SILENT = "only-some-ranks", "04", False


def find(evidence: Evidence) -> Dated:
    return evidence.findings(NAME, _text)


def _text(trace: Trace, cause: Cause, call: Call) -> Text:
    fix, why = messages.for_control_flow(trace, cause, call), _why(trace, cause, call)
    if cause.divergence:
        return messages.divergence(trace, cause.divergence), why, fix
    if call.is_p2p:
        return _by_counts(trace, cause, call), why, fix
    return _by_counts(trace, cause, call), f"{why} {messages.GUESS}", fix


def _why(trace: Trace, cause: Cause, call: Call) -> str:
    if call.is_p2p:
        return "A send and a receive end only together, and must agree on peer, group and tag."
    if call.op == "new_group":
        return "Every rank must call new_group for every group, member or not, in the same order."
    why = "Every rank of a group must make the same collective calls in the same order."
    if _is_waiting(trace, cause):
        return why
    return f"{why} Calls pair up by their order, not by their line, so all later ones are shifted."


def _by_counts(trace: Trace, cause: Cause, call: Call) -> str:
    never = [rank for rank, count in cause.counts.items() if not count]
    some = [rank for rank, count in cause.counts.items() if count]
    if call.is_p2p:
        return (
            f"{ranks_do(some, 'wait')} in {call.name}, but {ranks(never)} finished without "
            f"a {words.partner(call)} to match."
        )
    if call.op == "new_group":
        members = ranks(trace.groups[call.group].ranks)
        return (
            f"{ranks_do(some, 'create')} the group of {members}, and {ranks_do(never, 'do')} not."
        )

    made = f"{ranks_do(some, 'call')} {call.name}{words.at_line(call.stack)}"
    if _is_waiting(trace, cause):
        made = f"{ranks_do(some, 'wait')} in {call.name}"
    instead = (trace.call(rank, cause.met[rank]) for rank in never if rank in cause.met)
    there = " on that line" if any(other.name == call.name for other in instead) else ""
    return f"{made}, which {ranks(never)} never {agree(never, 'call')}{there}."


def _is_waiting(trace: Trace, cause: Cause) -> bool:
    rank, index = min(cause.calls.items())
    return rank_state(trace, rank).call == index
