"""All ranks make a call, but some make it more often than others."""

from ddplab._diagnose import messages
from ddplab._diagnose.causes import Cause
from ddplab._diagnose.evidence import Dated, Evidence, Text
from ddplab._trace import words
from ddplab._trace.events import Call
from ddplab._trace.trace import Trace
from ddplab._trace.words import group_by, ranks

NAME, LESSON, IS_SILENT = "uneven-steps", "05", False
_MOST_TALLIES = 5


def find(evidence: Evidence) -> Dated:
    return evidence.findings(NAME, _text)


def _text(trace: Trace, cause: Cause, call: Call) -> Text:
    fix = messages.for_control_flow(trace, cause, call)
    why = (
        f"Each {call.name} needs a partner on every rank of the group, so one more on some ranks "
        "leaves them waiting, or pairs them with an unrelated call."
    )
    if call.is_p2p:
        why = "Each send needs one receive, and each receive one send."
    if cause.divergence:
        return messages.divergence(trace, cause.divergence), why, fix
    if call.is_p2p:
        return _messages(cause, call), why, fix
    return _by_counts(cause, call), f"{why} {messages.GUESS}", fix


def _messages(cause: Cause, call: Call) -> str:
    rank = min(cause.calls)
    (peer,) = cause.counts.keys() - {rank}
    return (
        f"rank {rank} called {call.op} {words.times(cause.counts[rank])}, and rank {peer} "
        f"finished after answering {words.times(cause.counts[peer])}."
    )


def _by_counts(cause: Cause, call: Call) -> str:
    tallies = sorted(group_by(cause.counts, cause.counts.__getitem__).items(), reverse=True)
    (most, first), *rest = tallies
    parts = [f"{ranks(first)} made the {call.name}{words.at_line(call.stack)} {words.times(most)}"]
    parts += [f"{ranks(members)} {words.times(count)}" for count, members in rest]
    if len(parts) > _MOST_TALLIES:
        parts[_MOST_TALLIES:] = ["and so on"]
    return ", ".join(parts) + "."
