"""Recordings that stop without an ending: the job is still running, or it was killed."""

from ddplab._diagnose.sites import Sites
from ddplab._diagnose.waits import is_fallout, open_waits
from ddplab._trace.findings import Finding
from ddplab._trace.trace import Trace
from ddplab._trace.words import group_by, listing, ranks, ranks_do


def vanished(trace: Trace) -> list[Finding]:
    """Some ranks lost their connection to others, which wrote nothing of why they went."""
    gone = [rank for rank, state in enumerate(trace.ranks) if not state.is_over and not state.error]
    gone = [rank for rank in gone if not trace.ranks[rank].waits] or gone
    if not (trace.is_recording and gone and any(map(is_fallout, trace.ranks))):
        return []
    finding = Finding(
        "rank-failed",
        f"{ranks(gone)} stopped without an ending, and others lost their connection.",
        "look for a kill or a crash on that node: the scheduler's log, `dmesg` for lack of memory.",
        Sites(trace).with_endings().rows(),
        "A process that is killed, or crashes in native code, cannot write its last line.",
    )
    return [finding]


def standing(trace: Trace) -> Finding:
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
    parts += [f"{ranks_do(late, 'are')} behind the others"] * bool(late)
    parts += [f"{ranks_do(missing, 'have')} no file"] * bool(missing)
    fix = "if the job still runs, explain it again to see whether it moves, and run `py-spy dump` "
    return Finding(
        "stalled",
        (listing(parts) or "all ranks have made the same calls, and none is seen to wait") + ".",
        fix + f"on {ranks(late or missing) if late or missing else 'each rank'}.",
        Sites(trace).with_endings().rows(),
        "The files show no ending, and nothing in them proves a hang. A rank that is slow looks "
        "the same as one that was killed.",
    )
