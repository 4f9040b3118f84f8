"""Nothing is proved: time ran out, or a recording stops without an ending."""

import math

from ddplab._diagnose import summary
from ddplab._diagnose.deadlock import Known, needs
from ddplab._diagnose.evidence import Dated, Evidence
from ddplab._diagnose.rank_state import open_waits, timed_out
from ddplab._diagnose.sites import Sites
from ddplab._trace import words
from ddplab._trace.findings import Finding
from ddplab._trace.trace import Trace
from ddplab._trace.words import first_few, group_by, listing, ranks, ranks_do

NAME, LESSON, IS_SILENT = "stalled", "10", False


def find(evidence: Evidence) -> Dated:
    if evidence.status == "timeout":
        yield math.inf, _out_of_time(evidence.trace)
    elif evidence.status in ("hung", "unknown") and not evidence.causes:
        yield math.inf, _without_ending(evidence.trace)


def _out_of_time(trace: Trace) -> Finding:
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
    message = (first_few(parts, 6) or "no rank is left to wait for") + "."

    why = "Nothing proves a hang: with more time the run might have finished."
    late = sorted(awaited.intersection(running)) or running
    fix = f"see what keeps {ranks(late or waiting)} there. If it is only slow, "
    if late and all(summary.held_by(trace.ranks[rank]) for rank in late):
        why += f" An injected delay was holding {ranks(late)}."
        fix = "shorten the delay, or "
    if trace.cutoff == "interrupt":
        fix += "let it run for longer."
    elif trace.cutoff == "deadline":
        fix += f"raise the deadline, now {trace.limit:g} s."
    elif any(map(timed_out, trace.ranks)):
        fix += "raise the process group's timeout."
    else:
        fix += f"raise the timeout, now {trace.limit:g} s."
    if threaded := [r for r in waiting if trace.ranks[r].helpers or trace.ranks[r].daemons]:
        why += f" Another thread is alive in {ranks(threaded)}, and could yet make a call."
    return Finding(NAME, message, fix, Sites(trace).with_endings().rows(), why)


def _without_ending(trace: Trace) -> Finding:
    """Nothing is proved. Say who waits, who is behind, and who is missing."""
    states = dict(enumerate(trace.ranks))
    missing = [rank for rank, state in states.items() if state.started is None]
    waits = {r: w[0] for r, state in states.items() if (w := open_waits(state, final=True))}
    by_call = group_by(waits, lambda rank: trace.call(rank, waits[rank].calls[0]).name)
    parts = [f"{ranks_do(members, 'wait')} in {name}" for name, members in by_call.items()][:3]

    behind: set[int] = set()
    for stream in (stream for stream in trace.streams if stream.kind == "collectives"):
        counts = {r: len(trace.sequence(stream, r)) for r in trace.members(stream)}
        most = max(counts.values())
        behind.update(rank for rank, count in counts.items() if count < most)
    late = sorted(behind.difference(missing))
    if late:
        parts.append(f"{ranks_do(late, 'are')} behind the others")
    if missing:
        parts.append(f"{ranks_do(missing, 'have')} no file")
    fix = "if the job still runs, explain it again to see whether it moves, and run `py-spy dump` "
    return Finding(
        NAME,
        (listing(parts) or "all ranks have made the same calls, and none is seen to wait") + ".",
        fix + f"on {ranks(late or missing) if late or missing else 'each rank'}.",
        Sites(trace).with_endings().rows(),
        "The files show no ending, and nothing in them proves a hang. A rank that is slow looks "
        "the same as one that was killed.",
    )
