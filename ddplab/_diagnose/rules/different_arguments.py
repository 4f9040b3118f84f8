"""Calls that meet disagree on a shape, a dtype, a root or a reduce op."""

from ddplab._diagnose import messages
from ddplab._diagnose.causes import Cause
from ddplab._diagnose.evidence import Dated, Evidence, Text
from ddplab._trace import words
from ddplab._trace.events import Call
from ddplab._trace.trace import Trace
from ddplab._trace.words import first_few, group_by, ranks, ranks_do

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
    "ranks": messages.EVERY_GROUP,
}


def find(evidence: Evidence) -> Dated:
    return evidence.findings(NAME, _text)


def _text(trace: Trace, cause: Cause, call: Call) -> Text:
    if cause.argument == "name":
        return _misnamed(trace, cause, call)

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
    subject = "a send and its receive disagree" if call.is_p2p else f"ranks call {call.name} with"
    message = f"{subject} {'on the' if call.is_p2p else 'different'} "
    plural = cause.argument if call.is_p2p else cause.argument.removesuffix("s") + "s"
    message += f"{plural}: {first_few(parts, 4)}."

    why = "The backend moves bytes and trusts that the arguments agree. "
    states = {rank: trace.ranks[rank] for rank in cause.calls}
    if died := [rank for rank, state in states.items() if (state.exit_code or 0) < 0]:
        why += f"Here it aborted {ranks(died)}."
    elif all(state.succeeded for state in states.values()):
        why += "Here nothing failed, but the result cannot be trusted."
    else:
        why += "If they do not, it hangs, aborts or returns wrong numbers."
    if cause.parting and call.is_in_backward:
        message += messages.clue(cause.parting, call)
    return message, why, _fix(call, cause.argument)


def _fix(call: Call, argument: str) -> str:
    """The user can change the arguments only of a call of their own."""
    if call.origin == "user" or argument in ("ranks", "root"):
        return _ARGUMENT_FIXES[argument]
    if call.origin == "fsdp" and call.is_in_backward and argument != "dtype":
        return (
            "FSDP reduces the gradients that each rank has, so use the same parameters on every "
            "rank in every step. Run a layer that has no input too, and add its output times zero."
        )
    if call.origin in ("gradients", "ddp-constructor", "ddp-forward", "fsdp"):
        return (
            "give the model the same parameters and buffers on every rank, with the same shapes "
            "and dtypes, and freeze the same ones."
        )
    if call.origin == "pipeline":
        return (
            "give every micro-batch the shape and dtype that the pipeline's stages were set up for."
        )
    return (
        f"give {messages.subject(call)} values of one shape and dtype on every rank. Look at ranks "
        "with a short batch or no data."
    )


def _misnamed(trace: Trace, cause: Cause, call: Call) -> Text:
    members = ranks(trace.groups[call.group].ranks)
    return (
        f"{ranks_do(list(cause.calls), 'create')} the group of {members}"
        f"{words.at_line(call.stack)}, and torch has given it a different name on each.",
        "With use_local_synchronization, the name depends on how many groups the rank belongs to "
        "already. These ranks belong to different numbers, so they never find each other.",
        "leave use_local_synchronization out, and call new_group on every rank. Or create this "
        "group before those to which only some of its members belong.",
    )
