"""Which call is to blame, judged without the lines that ran: by counts, and by the source's shape.

This is all that a recording or a dump allows. Findings that come from here say that they guess.
"""

import functools
from typing import NamedTuple

from ddplab._diagnose.cause import Cause, Standing
from ddplab._diagnose.flow import CallSites, Fork, has, has_been_near, is_guarded
from ddplab._trace.events import Call
from ddplab._trace.trace import Stream, Trace
from ddplab._trace.words import group_by


def control_flow(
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
