"""Control flow: how two calls lie to each other in the source, and how often each was made."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ddplab._diagnose.mismatch import family, unlike_meetings
from ddplab._trace.events import Block, Call
from ddplab._trace.trace import Stream, Trace

CallSite = Hashable


def call_site(call: Call) -> CallSite:
    """Calls are "the same line" if all of the user's frames agree, whatever the shapes."""
    return call.stack, call.op, call.name, "" if call.creates_group else call.group


class Fork(NamedTuple):
    """The blocks around two calls, from the point at which their paths part."""

    mine: list[Block]
    theirs: list[Block]
    is_in_shared_loop: bool
    is_in_one_function: bool  # if not, a library chose between them, by code that we do not see

    @classmethod
    def between(cls, a: Call, b: Call) -> "Fork":
        paths = [list(zip(c.stack, c.blocks, strict=True))[::-1] for c in (a, b)]
        shared: list[Block] = []
        while all(paths) and paths[0][0] == paths[1][0]:
            shared += paths[0].pop(0)[1]
            paths[1].pop(0)
        functions = {(path[0][0].file, path[0][0].function) if path else None for path in paths}
        is_in_one_function = len(functions) == 1 and None not in functions
        mine, theirs = ([block for _, blocks in path for block in blocks] for path in paths)
        while is_in_one_function and mine and theirs and mine[0] == theirs[0]:
            shared.append(mine.pop(0))
            theirs.pop(0)
        return cls(mine, theirs, has("loop", shared), is_in_one_function)

    @property
    def are_arms_of_one_branch(self) -> bool:
        if not (self.is_in_one_function and self.mine and self.theirs):
            return False
        a, b = self.mine[0], self.theirs[0]
        return a.kind == b.kind == "branch" and a.line == b.line


def has(kind: str, blocks: list[Block] | tuple[Block, ...]) -> bool:
    return any(block.kind == kind for block in blocks)


def is_in_a_loop(call: Call) -> bool:
    """Whether any of the user's frames has a loop around the call."""
    return any(has("loop", blocks) for blocks in call.blocks)


def is_guarded(blocks: list[Block]) -> bool:
    """Whether a rank can skip the call with nothing else to do in its place."""
    return any(block.is_lone for block in blocks)


def has_been_near(trace: Trace, rank: int, call: Call) -> bool:
    """Whether the rank has made this call before, or another one in the same body of a loop.

    DDP's second forward() broadcasts the order of its buckets, and its first does not. A rank
    that stopped after one step has never made that call, but has made the one in backward().
    """
    made = (trace.calls[call_id] for call_id in set(trace.ranks[rank].ids))
    is_looped = is_in_a_loop(call)
    return any(
        _share_a_body(call, other) and (is_looped or other.stack == call.stack) for other in made
    )


def _share_a_body(a: Call, b: Call) -> bool:
    """Whether a rank that passes the line of one must pass that of the other as often."""
    if not (a.stack and b.stack) or (a.stack[1:], a.blocks) != (b.stack[1:], b.blocks):
        return False
    return (a.stack[0].file, a.stack[0].function) == (b.stack[0].file, b.stack[0].function)


def is_under(kind: str, call: Call) -> bool:
    """Whether the call's own function has it in a "loop" or a "branch"."""
    return bool(call.blocks) and has(kind, call.blocks[0])


def _arms(trace: Trace) -> Iterator[list[Call]]:
    """Calls of one kind, each alone in its arm of one branch, whether or not they have met."""
    branches: dict[object, dict[int, dict[CallSite, Call]]] = {}
    for call in trace.calls:
        if not call.is_p2p and is_under("branch", call):
            *around, arm = call.blocks[0]
            key = call.stack[0].file, call.stack[1:], *around, arm.line, family(call), call.group
            branches.setdefault(key, {}).setdefault(arm.arm, {})[call_site(call)] = call
    for arms in branches.values():
        if all(len(lines) == 1 for lines in arms.values()):
            yield [call for lines in arms.values() for call in lines.values()]


class CallSites:
    """Counts calls by their line. Lines that stand in for each other count as one site.

    A rank that adds zeros from another branch, or receives a broadcast on another line than
    the root's, does take part. Counted by line, it would seem to be behind for ever after.
    """

    def __init__(self, trace: Trace, *streams: Stream) -> None:
        self._trace = trace
        self._lines: dict[int, set[CallSite]] = {}
        self._counts: dict[tuple[int, int | None], Counter[int]] = {}
        self._merged: dict[CallSite, CallSite] = {}
        meetings = (meeting for stream in streams for meeting in unlike_meetings(trace, stream))
        met = ([trace.calls[call_id] for call_id in set(ids.values())] for _, ids in meetings)
        for first, *others in itertools.chain(_arms(trace), met):
            for other in others:
                if self.of(first) != self.of(other) and self.stand_in(first, other):
                    self._merged[self.of(other)] = self.of(first)

    def of(self, call: Call) -> CallSite:
        site = call_site(call)
        while site in self._merged:
            site = self._merged[site]
        return site

    def stand_in(self, a: Call, b: Call) -> bool:
        """Whether the two are one call, written once for some ranks and again for others."""
        return family(a) == family(b) and not a.creates_group and self.are_alternatives(a, b)

    def are_alternatives(self, a: Call, b: Call) -> bool:
        fork = Fork.between(a, b)
        if fork.are_arms_of_one_branch:
            return True
        a_is_in_branch, b_is_in_branch = has("branch", fork.mine), has("branch", fork.theirs)
        if a_is_in_branch != b_is_in_branch or (fork.is_in_one_function and not a_is_in_branch):
            return False
        if fork.is_in_one_function and is_guarded(fork.mine) != is_guarded(fork.theirs):
            return False
        both = {call_site(a), call_site(b)}
        return not any(both <= self._lines_of(rank) for rank in range(len(self._trace.ranks)))

    def count(self, rank: int, site: CallSite, upto: int | None = None) -> int:
        """The rank's calls at a site, up to and with call number `upto`."""
        if (rank, upto) not in self._counts:
            ids = self._trace.ranks[rank].ids
            self._counts[rank, upto] = Counter(ids if upto is None else ids[: upto + 1])
        calls = ((self._trace.calls[call_id], n) for call_id, n in self._counts[rank, upto].items())
        return sum(n for c, n in calls if self.of(c) == site)

    def _lines_of(self, rank: int) -> set[CallSite]:
        if rank not in self._lines:
            ids = set(self._trace.ranks[rank].ids)
            self._lines[rank] = {call_site(self._trace.calls[call_id]) for call_id in ids}
        return self._lines[rank]
