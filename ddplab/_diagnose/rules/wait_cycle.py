"""Each rank waits for the next, and the last for the first."""

from ddplab._diagnose.causes import Cause
from ddplab._diagnose.evidence import Dated, Evidence, Text
from ddplab._trace.events import Call
from ddplab._trace.trace import Trace

NAME, LESSON, IS_SILENT = "wait-cycle", "01b", False


def find(evidence: Evidence) -> Dated:
    return evidence.findings(NAME, _text)


def _text(trace: Trace, cause: Cause, call: Call) -> Text:
    calls = {rank: trace.call(rank, index) for rank, index in cause.calls.items()}
    links = [f"in {calls[rank].name} for rank {peer}" for rank, peer in cause.waits_for.items()]
    if len(links) > 4:
        links[2:-1] = ["for the next, and so on to the last"]
    message = f"rank {next(iter(cause.waits_for))} waits " + ", which waits ".join(links) + "."
    ops = {call.op for call in calls.values()}
    why = "Each rank would make the call that frees the next one only after its own has ended."
    if ops == {"send", "recv"} and len(calls) == 2:
        why = "A send meets a receive only if they agree on peer, group and tag."
        fix = "pass the same tag and group on both sides, and keep the messages in one order."
    elif ops == {"send"}:
        fix = "start the send with isend, then receive, then wait. Or let one rank receive first."
    elif ops == {"recv"}:
        fix = "let one rank send first. Or start the receive with irecv, then send, then wait."
    else:
        fix = "make these calls in one order on all ranks, and check that each has its partner."
    if cause.is_replayed:
        message = f"if each call waits for the one before it, {message}"
        why += " These calls returned once they were queued, so ddplab replayed them in order."
    if cause.is_replayed and ops <= {"send", "recv"} and len(ops) == 1:
        fix = "let one rank send first and its peer receive first, or use batch_isend_irecv."
    if any(call.origin != "user" for call in calls.values()):
        fix = "run the lines above in one order on all ranks, and check that each has its partner."
    return message, why, fix
