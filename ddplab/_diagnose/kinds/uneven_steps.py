"""All ranks make a call, but some make it more often than others."""

from ddplab._diagnose.causes import Cause
from ddplab._diagnose.evidence import Dated, Evidence, Text
from ddplab._trace import words
from ddplab._trace.events import Call
from ddplab._trace.trace import Trace
from ddplab._trace.words import group_by, ranks

NAME, LESSON, IS_SILENT = "uneven-steps", "05", False


def find(evidence: Evidence) -> Dated:
    return evidence.findings(NAME, _text)


def _text(trace: Trace, cause: Cause, call: Call) -> Text:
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
    if call.is_in_backward or call.is_ddps:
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
