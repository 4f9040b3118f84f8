"""From where the ranks got stuck to what is to blame, which may lie well before."""

import functools
from dataclasses import dataclass, field

from ddplab._diagnose.flow import CallSites, Fork, has, is_guarded, is_under, share_a_body
from ddplab._diagnose.splits import Split
from ddplab._diagnose.waits import Need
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
    counts: dict[int, int] = field(default_factory=dict)  # passes through the blamed line
    counts_calls: bool = False  # the passes are equal, so `counts` holds calls
    argument: str = ""
    waits_for: dict[int, int] = field(default_factory=dict)  # around a cycle


def cause_of_split(trace: Trace, split: Split) -> Cause:
    standing: Standing = {**split.calls, **dict.fromkeys(split.absent)}
    if cause := _exception(trace, standing, split.time):
        return cause
    if split.stream.kind == "messages" and split.absent:
        return _unanswered(trace, split)
    sites = CallSites(trace, split.stream)
    if split.argument and _is_one_call(trace, sites, split):
        return Cause("different-arguments", split.time, split.calls, argument=split.argument)
    return _control_flow(trace, sites, standing, split.stream, split.time)


def cause_of_waits(trace: Trace, stuck: dict[int, Need]) -> Cause | None:
    """For ranks that wait for each other although no two calls have met wrongly."""
    waits_for = _cycle(stuck)
    if not waits_for:
        return _unanswered_wildcard(trace, stuck)
    indices = {rank: stuck[rank].call for rank in waits_for}
    time = max(trace.ranks[rank].began[index] for rank, index in indices.items())
    if cause := _exception(trace, {**indices}, time):
        return cause
    # Across groups, a rank may simply have gone past a call that its peer makes. It is a cycle
    # in earnest only if each was going to make the other's call too, in another order.
    sites = CallSites(trace, *(stream for stream in trace.streams if stream.kind == "collectives"))
    calls = {rank: trace.call(rank, index) for rank, index in indices.items()}
    pairs = [(calls[rank], calls[peer]) for rank, peer in waits_for.items()]
    if not any(_has_gone_past(sites, calls, peer, rank) for rank, peer in waits_for.items()) and (
        any(a.is_p2p or a.stack == b.stack for a, b in pairs)
        or all(sites.are_alternatives(a, b) and not a.creates_group for a, b in pairs)
    ):
        return Cause("wait-cycle", time, indices, waits_for=waits_for)
    standing: Standing = {rank: need.call for rank, need in stuck.items()}
    return _control_flow(trace, sites, standing, None, time)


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


def _cycle(stuck: dict[int, Need]) -> dict[int, int]:
    for rank in stuck:
        path: dict[int, int] = {}
        while rank not in path and (peers := [p for p in stuck[rank].missing if p in stuck]):
            path[rank] = peers[0]
            rank = peers[0]
        if rank in path:
            return dict(list(path.items())[list(path).index(rank) :])
    return {}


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


def _control_flow(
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
    # Say passes over the whole run if they differ, and fall back on what does.
    for passes, is_whole_run in ((True, True), (False, True), (False, False)):
        upto = dict.fromkeys(members) if is_whole_run else standing
        counts = {r: sites.count(r, site, upto[r], passes=passes) for r in members}
        ever = all(counts[r] or not sites.count(r, site) for r in members)
        if len(set(counts.values())) > 1 and (ever or not passes):
            break
    blamed = {rank: index}
    if index == calls[rank]:
        blamed = {r: calls[r] for r in met if sites.of(met[r]) == site}
    if set(counts.values()) - {0, max(counts.values())}:
        return Cause("uneven-steps", time, blamed, calls, counts, counts_calls=not passes)
    if rounds := _silent_passes(trace, sites, call, blamed, members):
        return Cause("uneven-steps", time, blamed, calls, rounds)
    return Cause("only-some-ranks", time, blamed, calls, counts)


def _silent_passes(
    trace: Trace, sites: CallSites, call: Call, blamed: dict[int, int], members: list[int]
) -> dict[int, int] | None:
    """Count passes through a line that made no call until now, by a neighbour that always does.

    DDP's second forward() broadcasts the order of its buckets, and its first does not. A rank
    that stopped after one step has passed that line all the same.
    """
    for neighbour in trace.calls:
        is_other = neighbour.group == call.group and sites.of(neighbour) != sites.of(call)
        if is_other and share_a_body(call, neighbour):
            counts = {r: sites.count(r, sites.of(neighbour), passes=True) for r in members}
            if neighbour.stack[0].line >= call.stack[0].line and not call.continues:
                counts |= {rank: counts[rank] + 1 for rank in blamed}  # It is yet to come.
            if 0 < min(counts.values()) < min(counts[rank] for rank in blamed):
                return counts
    return None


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


def _suspect(
    trace: Trace, sites: CallSites, calls: dict[int, int], parties: list[list[int]]
) -> tuple[int, int]:
    """Of the calls that met, the one that should not be there."""

    def call_of(party: list[int]) -> Call:
        return trace.call(party[0], calls[party[0]])

    def suspicion(party: list[int], other: list[int]) -> tuple[bool, ...]:
        call, rival = call_of(party), call_of(other)
        fork = Fork.between(call, rival)
        is_familiar = sites.count(other[0], sites.of(call), calls[other[0]]) > 0
        # The other rank has left a loop in which this one still goes round. Unless its call is
        # conditional and this rank has been past it, on the way to the next round of an outer loop.
        is_looping = is_familiar and (has("loop", fork.mine) or not fork.is_in_shared_loop)
        may_have_passed = fork.is_in_shared_loop or not fork.is_in_one_function
        return (
            is_looping and not (has("branch", fork.theirs) and may_have_passed),
            is_guarded(fork.mine),
            has("branch", fork.mine),
            has("loop", fork.mine),
            not is_familiar,
            len(party) < len(other),
        )

    def worse(a: list[int], b: list[int]) -> list[int]:
        one, two = suspicion(a, b), suspicion(b, a)
        if one != two:
            return a if one > two else b
        return b if call_of(a).op == "barrier" else a

    rank = functools.reduce(worse, parties)[0]
    return rank, calls[rank]
