"""Calls that meet disagree on a shape, a dtype, a root or a reduce op."""

from ddplab._diagnose.causes import Cause
from ddplab._diagnose.evidence import Dated, Evidence, Text
from ddplab._trace import words
from ddplab._trace.events import Call
from ddplab._trace.trace import Trace
from ddplab._trace.words import group_by, listing, ranks

NAME, LESSON, IS_SILENT = "different-arguments", "06", False


_ARGUMENT_FIXES = {
    "shape": "give the tensor one shape on every rank. If lengths really differ, gather the sizes "
    "first, pad to the largest, gather, and trim.",
    "sizes": "make the size that each rank sends to a peer equal the size that the peer expects "
    "from it. Exchange the sizes first if they are not known.",
    "dtype": "convert to one dtype on every rank. Look at ranks with no data, whose empty or "
    "default value often has another type.",
    "root": "pass the same src or dst on every rank. It names the root, not the caller.",
    "reduce op": "pass the same op on every rank.",
    "ranks": "create every group on every rank, in the same order, and keep the one you need.",
}


def find(evidence: Evidence) -> Dated:
    return evidence.findings(NAME, _text)


def _text(trace: Trace, cause: Cause, call: Call) -> Text:
    def given(rank: int) -> str:
        mine = trace.call(rank, cause.calls[rank])
        sends, expects = list(mine.sends) or mine.numel, list(mine.expects) or mine.numel
        return {
            "root": f"root {mine.peer}",
            "reduce op": mine.reduce,
            "ranks": str(list(trace.groups[mine.group].ranks)),
            "sizes": f"{sends} elements out and {expects} in",
        }.get(cause.argument, words.tensor(mine))

    parts = [
        f"{value} on {ranks(members)}" for value, members in group_by(cause.calls, given).items()
    ]
    if len(parts) > 4:
        parts[3:] = [f"{len(parts) - 3} more"]
    subject = "a send and its receive disagree" if call.is_p2p else f"ranks call {call.name} with"
    message = f"{subject} {'on the' if call.is_p2p else 'different'} "
    plural = cause.argument if call.is_p2p else cause.argument.removesuffix("s") + "s"
    message += f"{plural}: {listing(parts)}."

    why = "The backend moves bytes and trusts that the arguments agree. "
    states = {rank: trace.ranks[rank] for rank in cause.calls}
    if died := [rank for rank, state in states.items() if (state.exit_code or 0) < 0]:
        why += f"Here it aborted {ranks(died)}."
    elif all(state.succeeded for state in states.values()):
        why += "Here nothing failed, but the result cannot be trusted."
    else:
        why += "If they do not, it hangs, aborts or returns wrong numbers."
    return message, why, _ARGUMENT_FIXES[cause.argument]
