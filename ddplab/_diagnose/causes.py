"""From where the ranks got stuck to what is to blame, which may lie well before.

We first search the lines that the ranks ran. If those do not show the cause, `guesses` judges by
the counts of calls and by the shape of the source.

What is to blame for a split or a wait. Each kind of finding puts its own causes into words.

Finds a deadlock among calls that returned once they were queued, as NCCL's do.

No rank is seen to wait there, and each has made all of its calls, so nothing looks amiss. We make
the calls again, each rank's in its own order, and let none end before its partners have started.
Two ranks that both send and then receive never get past the send.

Which call is to blame, judged without the lines that ran: by counts, and by the source's shape.

This is all that a recording or a dump allows. Findings that come from here say that they guess.
"""

import bisect
import functools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ddplab._diagnose.control_flow import CallSites, Fork, has, has_been_near, is_guarded, is_under
from ddplab._diagnose.deadlock import Need, cycle, stuck_ranks
from ddplab._diagnose.divergence import search
from ddplab._diagnose.divergence.search import Divergence, Parting
from ddplab._diagnose.mismatch import Split, family
from ddplab._diagnose.rank_state import raised_at_last_call
from ddplab._trace.events import Call
from ddplab._trace.trace import Stream, Trace
from ddplab._trace.words import group_by

Standing = dict[int, int | None]  # each rank's call number; None for a rank that has finished


@dataclass
class Cause:
    kind: str
    time: float
    calls: dict[int, int]  # the calls to blame, by rank
    met: dict[int, int] = field(default_factory=dict)  # the other calls at the split
    counts: dict[int, int] = field(default_factory=dict)  # how often each rank made that call
    argument: str = ""  # the one that differs
    waits_for: dict[int, int] = field(default_factory=dict)  # around a cycle
    is_replayed: bool = False  # The cycle is in the calls' order, and no rank was seen to wait.
    divergence: Divergence | None = None  # if the lines show why those calls were made
    parting: Parting | None = None  # the line to show, which may be no more than a clue


def _guess_from_control_flow(
    trace: Trace, sites: CallSites, standing: Standing, stream: Stream | None, time: float
) -> Cause:
    calls = {rank: index for rank, index in standing.items() if index is not None}
    met = {rank: trace.call(rank, index) for rank, index in calls.items()}
    if stream and stream.kind == "creations" and len({c.stack for c in met.values()}) == 1:
        # One line, reached for different groups or not at all: count by the group it creates.
        first = met[min(met)]
        blamed = {rank: calls[rank] for rank in met if met[rank].group == first.group}
        counts = {rank: int(rank in blamed) for rank in standing}
        return Cause("only-some-ranks", time, blamed, calls, counts)

    parties = list(group_by(standing, lambda r: r in met and sites.of(met[r])).values())
    rank, index = _earlier_extra_call(trace, sites, standing, parties) or _suspect(
        trace, sites, calls, [party for party in parties if party[0] in calls]
    )
    call = trace.call(rank, index)
    time = min(time, trace.ranks[rank].began[index])
    if call.handling and len(parties) > 1 and index != calls[rank]:
        return Cause("rank-failed", time, {rank: index}, calls)

    site = sites.of(call)
    members = [r for r in standing if call.creates_group or r in trace.groups[call.group].ranks]
    blamed = {rank: index}
    if index == calls[rank]:
        blamed = {r: calls[r] for r in met if sites.of(met[r]) == site}
    counts = {r: sites.count(r, site) for r in members}
    if len(set(counts.values())) == 1:  # They have caught up since.
        counts = {r: sites.count(r, site, standing[r]) for r in members}
    is_uneven = set(counts.values()) - {0, max(counts.values())}
    if is_uneven or any(has_been_near(trace, r, call) for r in members if not counts[r]):
        return Cause("uneven-steps", time, blamed, calls, counts)
    return Cause("only-some-ranks", time, blamed, calls, counts)


def _earlier_extra_call(
    trace: Trace, sites: CallSites, standing: Standing, parties: list[list[int]]
) -> tuple[int, int] | None:
    """If a rank is stuck on a site that the others have long passed, find what set it back.

    An extra all_reduce pairs with the peers' next all_reduce if the shapes happen to agree.
    The rank then runs one call behind, and the hang comes much later, on an innocent line.
    """
    for rank, index in sorted(standing.items()):
        where = None if index is None else trace.locate(rank, index)
        if index is None or where is None or trace.call(rank, index).is_p2p:
            continue
        stream = where[0]
        site = sites.of(trace.call(rank, index))
        mine = sites.count(rank, site, index)
        for other, *same in parties:
            is_ahead = (
                rank not in [other, *same] and sites.count(other, site, standing[other]) >= mine
            )
            if is_ahead and (extra := _walk_back(trace, sites, stream, rank, index, other)):
                return extra
    return None


def _walk_back(
    trace: Trace, sites: CallSites, stream: Stream, rank: int, index: int, other: int
) -> tuple[int, int] | None:
    """Line the stuck call up with its true partner, and go back until the two ranks part."""
    site_of = functools.cache(lambda call_id: sites.of(trace.calls[call_id]))
    mine, theirs = trace.sequence(stream, rank), trace.sequence(stream, other)
    a = [site_of(trace.ranks[rank].ids[i]) for i in mine if i <= index]
    b = [site_of(trace.ranks[other].ids[i]) for i in theirs[: len(a)]]
    surplus = {site for site in set(a) if a.count(site) > b.count(site)}
    partners = (position for position, site in enumerate(b) if site == a[-1])
    wanted = a.count(a[-1])
    partner = next((position for n, position in enumerate(partners, 1) if n == wanted), None)
    if partner is None:
        return None
    here = len(a) - 1
    shift = here - partner
    while here >= shift and a[here] == b[here - shift]:
        here -= 1
    candidates = [*range(max(here - shift + 1, 0), here + 1), *range(here - shift, -1, -1)]
    return next(((rank, mine[p]) for p in candidates if a[p] in surplus), None)


class _Suspicion(NamedTuple):
    """Signs that a call should not be there, the strongest first."""

    outlasts_the_other: bool  # It is in a loop that the other rank has been in, and has left.
    is_guarded: bool  # `if rank == 0: all_gather()`, with no `else`
    is_in_a_branch: bool  # with an `else`, or after `if bad: continue`
    is_in_a_loop: bool  # which the other rank may never have entered
    is_new_to_the_other: bool  # The other rank has never made it.
    has_fewer_ranks: bool  # One rank against seven.


def _suspect(
    trace: Trace, sites: CallSites, calls: dict[int, int], parties: list[list[int]]
) -> tuple[int, int]:
    """Of the calls that met, the one that should not be there."""

    def call_of(party: list[int]) -> Call:
        return trace.call(party[0], calls[party[0]])

    def suspicion(party: list[int], other: list[int]) -> _Suspicion:
        call, rival = call_of(party), call_of(other)
        fork = Fork.between(call, rival)
        is_familiar = sites.count(other[0], sites.of(call), calls[other[0]]) > 0
        is_looping = is_familiar and (has("loop", fork.mine) or not fork.is_in_shared_loop)
        # The other's call is conditional, and this rank may have passed it on its way round.
        may_have_passed = fork.is_in_shared_loop or not fork.is_in_one_function
        return _Suspicion(
            outlasts_the_other=is_looping and not (has("branch", fork.theirs) and may_have_passed),
            is_guarded=is_guarded(fork.mine),
            is_in_a_branch=has("branch", fork.mine),
            is_in_a_loop=has("loop", fork.mine),
            is_new_to_the_other=not is_familiar,
            has_fewer_ranks=len(party) < len(other),
        )

    def worse(a: list[int], b: list[int]) -> list[int]:
        one, two = suspicion(a, b), suspicion(b, a)
        if one != two:
            return a if one > two else b
        return b if call_of(a).op == "barrier" else a

    rank = functools.reduce(worse, parties)[0]
    return rank, calls[rank]


def cause_of_split(trace: Trace, split: Split) -> Cause:
    standing: Standing = {**split.calls, **dict.fromkeys(split.absent)}
    found = search.find(trace, split.stream, split.position, standing)
    is_measured = found is not None and _explains(trace, found)
    exception = _exception(trace, standing, split.time)
    if exception and not (found and is_measured and _is_innocent(trace, found)):
        return exception
    if found and is_measured:
        return _measured(trace, found, split.calls)

    sites = CallSites(trace, split.stream)
    if split.stream.kind == "messages" and split.absent:
        cause = _unanswered(trace, split)
    elif split.argument and _is_one_call(trace, sites, split):
        cause = Cause("different-arguments", split.time, split.calls, argument=split.argument)
    else:
        cause = _guess_from_control_flow(trace, sites, standing, split.stream, split.time)
    if found:
        # An earlier branch can change the calls that backward() makes, so it is worth showing
        # there. It need have nothing to do with a call whose arguments the user wrote.
        is_hidden = trace.call(*min(cause.calls.items())).is_in_backward
        cause.parting = found.cause or (found.clue if is_hidden else None)
    return cause


def _explains(trace: Trace, found: Divergence) -> bool:
    """Whether the first call after the parting is one that the other ranks have no match for."""
    if not found.instead:
        return False
    call = trace.call(*min(found.made.items()))
    others = [trace.call(r, index) for r, index in found.instead.items() if index is not None]
    # `if rank == 0: serve() else: work()`: these two calls were meant to meet, and the bug is in
    # their arguments, or further on.
    is_paired = bool(others) and all(
        family(call) == family(other) and Fork.between(call, other).are_arms_of_one_branch
        for other in others
    )
    if is_paired and not call.creates_group and len(others) == len(found.instead):
        return False
    if found.cause:
        return True
    # One statement made more calls on some ranks, or the two ends of a message are on two lines.
    return not call.is_p2p and (found.clue is not None or call.origin != "user")


def _is_innocent(trace: Trace, found: Divergence) -> bool:
    """Whether the exception is not to blame, because the ranks had parted before it was raised."""
    return not found.raised_first and not trace.call(*min(found.made.items())).handling


def _measured(trace: Trace, found: Divergence, met: dict[int, int]) -> Cause:
    rank, index = min(found.made.items())
    call, parting = trace.call(rank, index), found.cause
    is_uneven = any(has_been_near(trace, other, call) for other in found.instead)
    if call.is_p2p:
        where = trace.locate(rank, index)
        is_uneven = bool(where and all(trace.sequence(where[0], r) for r in found.instead))
    if parting and parting.how == "loop":
        is_uneven = parting.visit.position[-2] > 0
    elif parting and parting.visit.statement.leaves_the_pass:
        is_uneven = True
    kind = "uneven-steps" if is_uneven and not call.creates_group else "only-some-ranks"
    time = trace.ranks[rank].began[index]
    return Cause(kind, time, found.made, met, divergence=found, parting=parting or found.clue)


def cause_of_waits(trace: Trace, stuck: dict[int, Need]) -> Cause | None:
    """For ranks that wait for each other although no two calls have met wrongly."""
    waits_for = cycle(stuck)
    if not waits_for:
        return _unanswered_wildcard(trace, stuck)
    indices = {rank: stuck[rank].call for rank in waits_for}
    time = max(trace.ranks[rank].began[index] for rank, index in indices.items())
    if cause := _exception(trace, {**indices}, time) or _misnamed(trace, indices, time):
        return cause
    calls = {rank: trace.call(rank, index) for rank, index in indices.items()}
    # Across groups, a rank may simply have skipped a call that its peer makes. We report a wait
    # cycle only if each was going to make the other's call too, in another order.
    for rank, peer in waits_for.items():
        # A skipped new_group concerns the ranks outside the group too.
        where = trace.turn(rank, indices[rank]) or trace.locate(rank, indices[rank])
        if where and not Fork.between(calls[rank], calls[peer]).are_arms_of_one_branch:
            stream, position = where
            found = search.find(trace, stream, position, stuck.keys() & trace.members(stream))
            if found and found.cause and _explains(trace, found):
                return _measured(trace, found, {r: need.call for r, need in stuck.items()})

    sites = CallSites(trace, *(stream for stream in trace.streams if stream.kind == "collectives"))
    pairs = [(calls[rank], calls[peer]) for rank, peer in waits_for.items()]
    is_passed = any(_has_gone_past(sites, calls, peer, rank) for rank, peer in waits_for.items())
    is_one_line = any(a.is_p2p or a.stack == b.stack for a, b in pairs)
    are_arms = all(sites.are_alternatives(a, b) and not a.creates_group for a, b in pairs)
    if not is_passed and (is_one_line or are_arms):
        return Cause("wait-cycle", time, indices, waits_for=waits_for)
    standing: Standing = {rank: need.call for rank, need in stuck.items()}
    return _guess_from_control_flow(trace, sites, standing, None, time)


def cause_of_wrong_answer(trace: Trace) -> Cause | None:
    """A library raised over what it received, because its call had met an unrelated one.

    DDP() and all_gather_object both begin by gathering one number, so they can answer each other.
    """
    for rank, state in enumerate(trace.ranks):
        if state.broken or not raised_at_last_call(trace, rank):
            continue
        index = len(state.ids) - 1
        call, where = trace.call(rank, index), trace.locate(rank, index)
        if not where or call.is_p2p:
            continue
        meeting = trace.meeting(*where)
        if any(trace.call(peer, number).name != call.name for peer, number in meeting.items()):
            found = search.find(trace, *where, meeting)
            if found and found.cause and _explains(trace, found):
                return _measured(trace, found, meeting)
    return None


def cause_despite_threads(trace: Trace) -> Cause | None:
    """An idle thread keeps a hang from being proved. The lines still show where ranks parted."""
    stuck = stuck_ranks(trace, final=True, trust_threads=False)
    in_threads = {call.group for call in trace.calls if call.in_thread}
    if any(trace.call(rank, need.call).group in in_threads for rank, need in stuck.items()):
        return None
    cause = cause_of_waits(trace, stuck)
    return cause if cause and cause.divergence else None


def _misnamed(trace: Trace, indices: dict[int, int], time: float) -> Cause | None:
    """Ranks that make a group of the same members, to which torch has given different names."""
    calls = [trace.call(rank, index) for rank, index in indices.items()]
    groups = [trace.groups[call.group] for call in calls]
    is_local = all(call.op == "new_group" for call in calls) and not any(g.parent for g in groups)
    if is_local and len({group.ranks for group in groups}) == 1:
        return Cause("different-arguments", time, indices, argument="name")
    return None


def _has_gone_past(sites: CallSites, calls: dict[int, Call], rank: int, waiter: int) -> bool:
    """Whether the rank has made the waiter's collective already, left its loop or skipped it."""
    awaited = calls[waiter]
    if awaited.is_p2p:
        return False
    fork, made = Fork.between(awaited, calls[rank]), sites.count(rank, sites.of(awaited))
    if made >= sites.count(waiter, sites.of(awaited)):
        return True
    if made and has("loop", fork.mine) and not fork.is_in_shared_loop:
        return True
    return is_guarded(fork.mine) and not is_guarded(fork.theirs)


def _exception(trace: Trace, standing: Standing, time: float) -> Cause | None:
    """Some ranks, not all, made their call while an exception was on its way out."""
    calls = {rank: index for rank, index in standing.items() if index is not None}
    raising = {r: index for r, index in calls.items() if trace.call(r, index).handling}
    if not raising or len(raising) == len(standing):
        return None
    return Cause("rank-failed", time, raising, {r: calls[r] for r in calls.keys() - raising})


def _unanswered(trace: Trace, split: Split) -> Cause:
    counts = {rank: len(trace.sequence(split.stream, rank)) for rank in trace.members(split.stream)}
    kind = "uneven-steps" if all(counts.values()) else "only-some-ranks"
    return Cause(kind, split.time, split.calls, counts=counts)


def _unanswered_wildcard(trace: Trace, stuck: dict[int, Need]) -> Cause | None:
    for rank, need in stuck.items():
        if need.any_will_do and all(trace.ranks[peer].succeeded for peer in need.missing):
            counts = {rank: 1, **dict.fromkeys(need.missing, 0)}
            time = trace.ranks[rank].began[need.call]
            return Cause("only-some-ranks", time, {rank: need.call}, counts=counts)
    return None


def _is_one_call(trace: Trace, sites: CallSites, split: Split) -> bool:
    """Were these calls meant to meet? If not, their arguments are beside the point."""
    calls = [trace.call(rank, index) for rank, index in split.calls.items()]
    if split.stream.kind == "creations":
        return len({call.stack for call in calls}) == 1 and not is_under("branch", calls[0])
    if split.stream.kind == "messages" or len({sites.of(call) for call in calls}) == 1:
        return True
    lengths = {len(trace.sequence(split.stream, rank)) for rank in split.calls}
    return len(lengths) == 1 and all(trace.ranks[rank].succeeded for rank in split.calls)


def cause_among_queued_calls(trace: Trace) -> Cause | None:
    backends = {group.backend for group in trace.groups.values()}
    # A call that ended on gloo has really ended. A job that ended has got through, unless its
    # backend is torch's `fake`, which never waits.
    has_ended = all(state.succeeded for state in trace.ranks) and "fake" not in backends
    is_orderly = not trace.misses_calls and not any(call.in_thread for call in trace.calls)
    if backends == {"gloo"} or has_ended or not is_orderly or len(trace.streams) < 2:
        return None
    stuck = _replay(trace)
    if not (waits_for := cycle(stuck)):
        return None
    calls = {rank: stuck[rank].call for rank in waits_for}
    time = max(trace.ranks[rank].began[index] for rank, index in calls.items())
    return Cause("wait-cycle", time, calls, waits_for=waits_for, is_replayed=True)


def _replay(trace: Trace) -> dict[int, Need]:
    waits = {rank: _waits(trace, rank) for rank in range(len(trace.ranks))}

    def has_started(rank: int, index: int) -> bool:
        return not waits[rank] or index <= waits[rank][0][0]

    def need(rank: int, index: int) -> Need:
        where = trace.locate(rank, index)
        if where is None or where[0].kind == "any-source":
            return Need(index, ())
        # Only recorded partners count. A call that has none is left to `splits` and `waits`.
        meeting = trace.meeting(*where).items()
        return Need(index, tuple(peer for peer, i in meeting if not has_started(peer, i)))

    stuck: dict[int, Need] = {}
    has_moved = True
    while has_moved:
        has_moved, stuck, ready = False, {}, set()
        for rank, mine in waits.items():
            while mine:
                where = trace.locate(rank, mine[0][1])
                if where not in ready and (found := need(rank, mine[0][1])).missing:
                    stuck[rank] = found
                    break
                ready.add(where)  # for the other ranks in the same collective
                mine.popleft()
                has_moved = True
    return stuck


def _waits(trace: Trace, rank: int) -> deque[tuple[int, int]]:
    """For each wait in turn: the last call that the rank had started, and the one it waits for."""
    state, found = trace.ranks[rank], []
    pending = {index for waiting in state.waits.values() for index in waiting.calls}
    for index, waited in enumerate(state.waited):
        if index in pending or not math.isnan(state.ended[index]):
            later = bisect.bisect_left(state.began, state.began[index] + waited) - 1
            found.append((max(index, later, *(pending if index in pending else ())), index))
    return deque(sorted(found))
