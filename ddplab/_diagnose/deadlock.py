"""The proof of a hang: which ranks wait for something that can never happen."""

from typing import NamedTuple

from ddplab._diagnose.mismatch import can_meet
from ddplab._diagnose.rank_state import open_waits
from ddplab._trace.trace import Stream, Trace, Waiting


class Need(NamedTuple):
    """What one call waits for."""

    call: int
    missing: tuple[int, ...]  # ranks that have yet to make their call
    any_will_do: bool = False
    is_doomed: bool = False  # a peer has made another call in its place

    def can_be_met_by(self, ranks: set[int]) -> bool:
        if self.any_will_do:
            return not ranks.isdisjoint(self.missing)
        return not self.is_doomed and ranks.issuperset(self.missing)


Known = dict[tuple[Stream, int], Need]


def needs(trace: Trace, rank: int, waiting: Waiting, known: Known) -> list[Need]:
    """`known` remembers each collective, since a thousand ranks may wait in the same one."""
    found = []
    for index in waiting.calls:
        if where := trace.locate(rank, index):
            if where[0].kind != "collectives" or where not in known:
                known[where] = _need(trace, rank, index, *where)
            found.append(known[where]._replace(call=index))
    return found


def stuck_ranks(
    trace: Trace, *, final: bool = False, trust_threads: bool = True
) -> dict[int, Need]:
    """The ranks that can never finish, each with the call that holds it.

    We assume the best of every rank that is able to run: that it will make whichever calls the
    others need. That frees more ranks, and so on. Whoever is still waiting then waits for ever.
    So a slow rank never gets anyone called stuck. Unless `trust_threads` is off, a rank is able
    to run while any thread of the user's is.
    """
    if trace.misses_calls:
        return {}
    able: set[int] = set()
    known: Known = {}
    blocked: dict[int, list[list[Need]]] = {}  # for each waiting thread
    for rank, state in enumerate(trace.ranks):
        # While the run lasts, a wait with a timeout of its own may yet end and be handled.
        waits = [w for w in open_waits(state, final=final) if final or not w.bounded]
        if waits:
            blocked[rank] = [needs(trace, rank, waiting, known) for waiting in waits]
        threads = 1 + len(state.helpers) + len(state.daemons) if trust_threads else 1
        if len(waits) < threads and not state.is_over:
            able.add(rank)

    while freed := {
        rank
        for rank in blocked.keys() - able
        if any(all(need.can_be_met_by(able) for need in thread) for thread in blocked[rank])
    }:
        able |= freed

    stuck: dict[int, Need] = {}
    for rank, waiting_threads in blocked.items():
        for need in (need for thread in waiting_threads for need in thread):
            if not need.can_be_met_by(able):
                stuck.setdefault(rank, need)
    return stuck


def cycle(stuck: dict[int, Need]) -> dict[int, int]:
    """By each rank of a cycle, the one that it waits for. Empty if there is no cycle."""
    for rank in stuck:
        path: dict[int, int] = {}
        while rank not in path and (peers := [p for p in stuck[rank].missing if p in stuck]):
            path[rank] = peers[0]
            rank = peers[0]
        if rank in path:
            return dict(list(path.items())[list(path).index(rank) :])
    return {}


def _need(trace: Trace, rank: int, index: int, stream: Stream, position: int) -> Need:
    if stream.kind == "any-source":
        others = tuple(peer for peer in trace.members(stream) if peer != rank)
        channels = [stream._replace(kind="messages", source=peer) for peer in others]
        if any(len(trace.sequence(c, c.source)) > len(trace.sequence(c, rank)) for c in channels):
            return Need(index, ())
        return Need(index, others, any_will_do=True)

    meeting = trace.meeting(stream, position)
    missing = tuple(peer for peer in trace.members(stream) if peer not in meeting)
    if stream.kind == "messages":
        wildcard = Stream("any-source", stream.group, target=stream.target, tag=stream.tag)
        if rank == stream.source and trace.sequence(wildcard, stream.target):
            return Need(index, ())  # A receive from any rank may take this message.
        return Need(index, missing)
    calls = [trace.call(peer, number) for peer, number in meeting.items()]
    if not missing and _is_misnamed(trace, rank, index):
        return Need(index, missing, is_doomed=True)
    return Need(index, missing, is_doomed=not can_meet(calls))


def _is_misnamed(trace: Trace, rank: int, index: int) -> bool:
    """Whether a peer creates a different group at the same place in the order of creations.

    torch names groups by counting them, so both get one name, and their rendezvous keys collide.
    """
    turn, group = trace.turn(rank, index), trace.call(rank, index).group
    meeting = trace.meeting(*turn) if turn else {}
    return any(trace.call(peer, number).group != group for peer, number in meeting.items())
