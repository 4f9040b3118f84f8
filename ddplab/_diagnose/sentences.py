"""Puts a cause into words: what happened, why that goes wrong, and the fix."""

from ddplab._diagnose.causes import Cause
from ddplab._diagnose.flow import is_under
from ddplab._diagnose.sites import Sites
from ddplab._diagnose.waits import Known, needs, open_waits, timed_out
from ddplab._trace import words
from ddplab._trace.events import Call
from ddplab._trace.findings import Finding, Status
from ddplab._trace.trace import Trace
from ddplab._trace.words import agree, group_by, listing, ranks, ranks_do

Text = tuple[str, str, str]  # message, why, fix

_SAME_CALLS = "Every rank of a group must make the same collective calls in the same order."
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


def explain(trace: Trace, cause: Cause, status: Status) -> Finding:
    rank, index = min(cause.calls.items())
    call = trace.call(rank, index)
    sites = Sites(trace)
    if cause.kind == "rank-failed" and call.handling:
        sites.place(cause.calls, call.handling.stack, f"raised {call.handling.type}")
    sites.calls(cause.calls).calls(cause.met)
    if status != "ok":
        sites.with_endings()
    message, why, fix = _WRITERS[cause.kind](trace, cause, call)
    return Finding(cause.kind, message, fix, sites.rows(), why)


def _is_waiting(trace: Trace, cause: Cause) -> bool:
    rank, index = min(cause.calls.items())
    return any(index in w.calls for w in open_waits(trace.ranks[rank], final=True))


def _only_some_ranks(trace: Trace, cause: Cause, call: Call) -> Text:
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

    why = _SAME_CALLS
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
            _ARGUMENT_FIXES["ranks"],
        )
    if "DDP's forward" in call.name:
        fix = "to run the model on some ranks only, call `model.module(...)`, which is local."
    elif "backward()" in call.name:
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


def _uneven_steps(trace: Trace, cause: Cause, call: Call) -> Text:
    if call.is_p2p:
        (rank,) = cause.calls
        (peer,) = cause.counts.keys() - {rank}
        return (
            f"rank {rank} called {call.op} {words.times(cause.counts[rank])}, and rank {peer} "
            f"finished after answering {words.times(cause.counts[peer])}.",
            "Each send needs one receive, and each receive one send.",
            "let both sides agree on the number of messages, for instance by sending it first.",
        )

    did = f"called {call.name}"
    if call.stack:
        line = words.place(call.stack[0])
        did = f"made the {call.name} of {line}" if cause.counts_calls else f"ran {line}"
    tallies = sorted(group_by(cause.counts, cause.counts.__getitem__).items(), reverse=True)
    (most, first), *rest = tallies
    did += " a total of" * (most >= 10)  # not "line 12 31 times"
    parts = [f"{ranks(first)} {did} {words.times(most)}"]
    parts += [f"{ranks(members)} {words.times(count)}" for count, members in rest[:4]]
    parts += ["and so on"] * (len(rest) > 4)
    why = f"Each {call.name} needs a partner on every rank of the group, so one pass more on "
    why += "some ranks leaves them waiting, or pairs them with an unrelated call."
    if "backward()" in call.name or "DDP" in call.name:
        fix = (
            "give every rank the same number of steps. Skip or stop together (all_reduce the "
            "flag), put a loop over uneven inputs in `with model.join():`, or use "
            "`model.no_sync()` where the gradients need not be shared."
        )
    else:
        fix = (
            "take the call out of the loop and make it once, after it. If it must stay, let all "
            "ranks skip or stop together: all_reduce the flag that decides."
        )
    return ", ".join(parts) + ".", why, fix


def _different_arguments(trace: Trace, cause: Cause, call: Call) -> Text:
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


def _wait_cycle(trace: Trace, cause: Cause, call: Call) -> Text:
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
    return message, why, fix


def _raised_on_the_way(trace: Trace, cause: Cause, call: Call) -> Text:
    error = call.handling
    assert error is not None
    return (
        f"{ranks(cause.calls)} raised {error.type}{words.at_line(error.stack)}, and called "
        f"{call.name} while handling it: {str(error).splitlines()[0][:300]}",
        "The other ranks are elsewhere, so that call finds no partner and hides the exception.",
        "mend this error first. Then keep collectives out of `finally` and `except` blocks.",
    )


_WRITERS = {
    "only-some-ranks": _only_some_ranks,
    "uneven-steps": _uneven_steps,
    "different-arguments": _different_arguments,
    "wait-cycle": _wait_cycle,
    "rank-failed": _raised_on_the_way,
}


def stalled(trace: Trace) -> Finding:
    """Time ran out with nothing proved: say where each rank stood."""
    waiting: dict[int, str] = {}
    awaited: set[int] = set()
    known: Known = {}
    for rank, state in enumerate(trace.ranks):
        for wait in open_waits(state, final=True):
            waiting[rank] = trace.call(rank, wait.calls[0]).name
            awaited.update(
                peer for need in needs(trace, rank, wait, known) for peer in need.missing
            )
    running = [r for r, state in enumerate(trace.ranks) if r not in waiting and not state.is_over]

    by_call = group_by(waiting, waiting.__getitem__)
    parts = [f"{ranks_do(members, 'wait')} in {name}" for name, members in by_call.items()]
    for stack, members in group_by(running, lambda rank: trace.ranks[rank].stood[:1]).items():
        parts.append(f"{ranks_do(members, 'are')} still running{words.at_line(stack)}")
    message = (listing(parts[:6]) or "no rank is left to wait for") + "."

    why = "Nothing proves a hang: with more time the run might have finished."
    late = sorted(awaited.intersection(running)) or running
    fix = f"see what keeps {ranks(late or waiting)} there. If it is only slow, "
    if trace.cutoff == "interrupt":
        fix += "let it run for longer."
    elif trace.cutoff == "deadline":
        fix += f"raise the deadline, now {trace.limit:g} s."
    elif any(map(timed_out, trace.ranks)):
        fix += "raise the process group's timeout."
    else:
        fix += f"raise the timeout, now {trace.limit:g} s."
    if threaded := [rank for rank in waiting if trace.ranks[rank].helpers]:
        why += f" Another thread is alive in {ranks(threaded)}, and could yet make a call."
    return Finding("stalled", message, fix, Sites(trace).with_endings().rows(), why)
