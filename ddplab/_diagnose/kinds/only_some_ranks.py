"""Some ranks make a call that the others never make."""

from ddplab._diagnose.causes import Cause
from ddplab._diagnose.evidence import Dated, Evidence, Text
from ddplab._diagnose.flow import is_under
from ddplab._trace import words
from ddplab._trace.events import Call
from ddplab._trace.standing import open_waits
from ddplab._trace.trace import Trace
from ddplab._trace.words import agree, ranks, ranks_do

NAME, LESSON, IS_SILENT = "only-some-ranks", "04", False


def find(evidence: Evidence) -> Dated:
    return evidence.findings(NAME, _text)


def _text(trace: Trace, cause: Cause, call: Call) -> Text:
    never = [rank for rank, count in cause.counts.items() if not count]
    some = [rank for rank, count in cause.counts.items() if count]
    if call.is_p2p:
        partner = "send" if call.op == "recv" else "recv"
        return (
            f"{ranks_do(some, 'wait')} in {call.name}, but {ranks(never)} finished without "
            f"a {partner} to match.",
            "A send and a receive end only together, and must agree on peer, group and tag.",
            f"add the {partner}, or correct the peer and the tag of this {call.op}.",
        )

    why = "Every rank of a group must make the same collective calls in the same order."
    if _is_waiting(trace, cause):
        message = f"{ranks_do(some, 'wait')} in {call.name}, which {ranks(never)} never"
    else:
        message = f"{ranks_do(some, 'call')} {call.name}{words.at_line(call.stack)}, "
        message += f"which {ranks(never)} never"
        why += " Calls pair up by their order, not by their line, so all later ones are shifted."
    is_elsewhere = any(
        trace.call(r, cause.met[r]).name == call.name for r in never if r in cause.met
    )
    message += f" {agree(never, 'call')}{' on that line' if is_elsewhere else ''}."

    if call.op == "new_group":
        members = ranks(trace.groups[call.group].ranks)
        return (
            f"{ranks_do(some, 'create')} the group of {members}, and {ranks(never)} "
            f"{'does' if len(never) == 1 else 'do'} not.",
            "Every rank must call new_group for every group, member or not, in the same order.",
            "create every group on every rank, in the same order, and keep the one you need.",
        )
    if call.origin == "ddp-forward":
        fix = "to run the model on some ranks only, call `model.module(...)`, which is local."
    elif call.is_in_backward:
        fix = (
            "call backward() on every rank, or run both forward and backward in `model.no_sync()`."
        )
    elif is_under("loop", call) and not is_under("branch", call):
        fix = "take the call out of the loop, which some ranks never enter, and make it once after."
    elif call.name == "barrier":
        fix = "call barrier on every rank, outside the `if`."
    else:
        called = call.name.rpartition(" in ")[2]
        fix = f"call {called} on every rank, and keep only the use of its result under the `if`."
    return message, why, fix


def _is_waiting(trace: Trace, cause: Cause) -> bool:
    rank, index = min(cause.calls.items())
    return any(index in w.calls for w in open_waits(trace.ranks[rank], final=True))
