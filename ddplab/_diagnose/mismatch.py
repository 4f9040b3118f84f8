"""Walks each stream, and finds the positions at which the ranks' calls do not pair up.

What the calls that meet must have in common.
"""

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ddplab._diagnose.rank_state import has_survived
from ddplab._trace.events import Call
from ddplab._trace.trace import Ints, Rank, Stream, Trace

_SPELLINGS = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "gather")


def family(call: Call) -> str:
    """all_gather meets all_gather_into_tensor, and a send meets a receive."""
    if call.is_p2p:
        return "message"
    return next((name for name in _SPELLINGS if call.op.startswith(name)), call.op)


def same_operation(calls: Sequence[Call]) -> bool:
    return len({family(call) for call in calls}) <= 1


def difference(calls: dict[int, Call]) -> str | None:
    """The argument on which calls of one operation disagree, by their place in the group."""
    every = list(calls.values())
    if len({call.group for call in every}) > 1:
        return "ranks"
    if len({call.dtype for call in every}) > 1:
        return "dtype"
    if family(every[0]) == "all_to_all" or any(map(_is_ragged, every)):
        if any(_sent(a, j) != _expected(b, i) for i, a in calls.items() for j, b in calls.items()):
            return "sizes"
    elif len({call.numel for call in every}) > 1 or len(_layouts(every)) > 1:
        return "shape"
    if not every[0].is_p2p and len({call.peer for call in every}) > 1:
        return "root"
    if len({call.reduce for call in every}) > 1:
        return "reduce op"
    return None


def can_meet(calls: Sequence[Call]) -> bool:
    """Whether the backend could complete these calls, if only with wrong numbers."""
    if not same_operation(calls) or len({call.peer for call in calls}) > 1:
        return False
    if family(calls[0]) == "all_to_all" or any(map(_is_ragged, calls)):
        return True
    return len({call.numel * _bits(call.dtype) for call in calls}) == 1


def _is_ragged(call: Call) -> bool:
    return any(size != call.numel for size in call.sends + call.expects)


def _sent(call: Call, to: int) -> int:
    return call.sends[to] if to < len(call.sends) else call.numel


def _expected(call: Call, source: int) -> int:
    return call.expects[source] if source < len(call.expects) else call.numel


def _layouts(calls: Sequence[Call]) -> set[tuple[int, ...]]:
    """2×3 against 3×2 mixes elements up. A flat buffer of 6, or 1×2×3, against 2×3 does not."""
    shapes = {tuple(size for size in call.shape if size != 1) for call in calls if call.numel}
    return {shape for shape in shapes if len(shape) > 1}


def _bits(dtype: str) -> int:
    digits = "".join(filter(str.isdigit, dtype.partition("_")[0]))
    return int(digits or 8)  # "float32", or "bool"


_STRIDE = 4096


class Split(NamedTuple):
    stream: Stream
    position: int
    calls: dict[int, int]  # each rank's call at this position
    absent: list[int]  # ranks that finished without getting this far
    argument: str | None  # the one that differs, if the operation is the same
    blocks: bool  # some rank never got past it
    time: float


def find(trace: Trace) -> list[Split]:
    found: list[Split] = []
    # A skipped new_group shows in two streams. The stream of creations goes first, because it
    # also covers the ranks outside the new group.
    for stream in sorted(trace.streams, key=lambda stream: stream.kind != "creations"):
        if stream.kind != "any-source" and not trace.misses_calls:
            # Stop at a call whose error the program caught, such as a timeout: it was handled.
            found += itertools.takewhile(
                lambda s: not _is_handled(trace, s), _splits(trace, stream)
            )
    return found


def _is_handled(trace: Trace, split: Split) -> bool:
    return any(has_survived(trace, rank, index) for rank, index in split.calls.items())


def unlike_meetings(trace: Trace, stream: Stream) -> Iterator[tuple[int, dict[int, int]]]:
    """The first position of each distinct meeting of unequal calls, and the calls' ids."""
    sequences = sorted(trace.streams[stream].items())
    seen: set[tuple[int | None, ...]] = set()
    for start in range(0, max(len(sequence) for _, sequence in sequences), _STRIDE):
        ids = [_ids(trace, rank, calls[start : start + _STRIDE]) for rank, calls in sequences]
        if all(column == ids[0] for column in ids):
            continue
        for position, row in enumerate(itertools.zip_longest(*ids), start):
            if row not in seen:
                seen.add(row)
                met = {r: i for (r, _), i in zip(sequences, row, strict=True) if i is not None}
                if len(set(met.values())) > 1:
                    yield position, met


def _ids(trace: Trace, rank: int, indices: Ints) -> Ints:
    ids = trace.ranks[rank].ids
    if indices and indices[-1] - indices[0] == len(indices) - 1:
        return ids[indices[0] : indices[-1] + 1]
    return array("I", map(ids.__getitem__, indices))


def _splits(trace: Trace, stream: Stream) -> Iterator[Split]:
    members = trace.members(stream)
    slots = {rank: slot for slot, rank in enumerate(members)}
    lengths = {rank: len(trace.sequence(stream, rank)) for rank in members}
    finished = [rank for rank in members if _is_through(trace.ranks[rank], stream)]
    end = min((lengths[rank] for rank in finished), default=max(lengths.values()))

    reported = set()
    for position, met in unlike_meetings(trace, stream):
        if position >= end:
            break
        calls = {slots[rank]: trace.calls[call_id] for rank, call_id in met.items()}
        is_same_operation = same_operation(list(calls.values()))
        argument = difference(calls) if is_same_operation else None
        lines = frozenset(call.stack for call in calls.values())
        if is_same_operation and argument is None:
            continue
        split = _split(trace, stream, position, [], argument)
        if split.blocks or lines not in reported:
            yield split
        if split.blocks or not is_same_operation or stream.kind == "creations":
            return  # Whatever follows is out of step because of this.
        reported.add(lines)

    if end < max(lengths.values()):
        absent = [rank for rank in finished if lengths[rank] == end]
        split = _split(trace, stream, end, absent, None)
        # A receive that nobody waits for may be a listener that was never needed.
        if stream.kind != "messages" or split.blocks:
            yield split


def _is_through(state: Rank, stream: Stream) -> bool:
    """It will make no more calls in this stream, and not because it failed."""
    return state.succeeded or (stream.group in state.closed and state.failed_at is None)


def _split(
    trace: Trace, stream: Stream, position: int, absent: list[int], argument: str | None
) -> Split:
    calls = trace.meeting(stream, position)
    blocks = any(_never_got_past(trace, rank, index) for rank, index in calls.items())
    time = min(trace.ranks[rank].began[index] for rank, index in calls.items())
    return Split(stream, position, calls, absent, argument, blocks, time)


def _never_got_past(trace: Trace, rank: int, index: int) -> bool:
    state = trace.ranks[rank]
    if state.succeeded:
        return False
    return math.isnan(state.ended[index]) or bool(state.broken and index in state.broken.calls)
