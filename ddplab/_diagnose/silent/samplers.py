"""A sampler's padding that gets into a metric, and a shuffle that never changes."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ddplab._diagnose.agreement import family
from ddplab._diagnose.silent.calls import Dated
from ddplab._diagnose.sites import Sites
from ddplab._trace import words
from ddplab._trace.events import Call, Counted, Pass, PassEnd
from ddplab._trace.findings import Finding
from ddplab._trace.trace import Trace

_CALLS_AFTER = 32  # a pass, among which we look for its sum


class Loop(NamedTuple):
    """A pass that went through to its end."""

    start: Pass
    end: PassEnd
    next_start: int  # the rank's calls by the next pass
    trained: bool


def _loops(trace: Trace, rank: int) -> Iterator[Loop]:
    state = trace.ranks[rank]
    passes = state.all(Pass)
    for end in state.all(PassEnd):
        start, following = passes[end.number], passes[end.number + 1 : end.number + 2]
        next_start = max(following[0].calls if following else len(state.ids), end.calls)
        last = next_start if start.is_prefetched and not end.without_grad else end.calls
        has_gradients = any(_is_gradient(trace.call(rank, i)) for i in range(start.calls, last))
        yield Loop(start, end, next_start, has_gradients or end.steps > start.steps)


def _is_gradient(call: Call) -> bool:
    return call.name.endswith("in backward()")


def same_shuffle(trace: Trace) -> Dated:
    found: dict[int, Pass] = {}
    for rank in range(len(trace.ranks)):
        last: dict[object, Pass] = {}
        loops = list(_loops(trace, rank))
        # Validation may repeat its order. If no loop is seen to train, any with gradients might.
        training = [loop for loop in loops if loop.trained]
        for start, *_ in training or [loop for loop in loops if not loop.end.without_grad]:
            before, last[start.sampler, start.stack] = last.get((start.sampler, start.stack)), start
            if before and start.order is not None and _shuffle(before) == _shuffle(start):
                found.setdefault(rank, start)
    for start in list(found.values())[:1]:
        finding = Finding(
            "same-shuffle",
            f"two epochs{words.at_line(start.stack)} had the same order: the sampler's epoch "
            f"was {start.epoch} both times.",
            "call `sampler.set_epoch(epoch)` before each epoch's loop.",
            Sites(trace).place(found, start.stack, "looped over").rows(),
            "DistributedSampler shuffles by its epoch, so each rank gets the same batches again.",
        )
        yield start.time, finding


def _shuffle(start: Pass) -> object:
    return start.epoch, start.order


def repeated_samples(trace: Trace) -> Dated:
    repeats: dict[tuple[object, int], dict[int, tuple[Pass, int]]] = {}
    for rank in range(len(trace.ranks)):
        for loop in _loops(trace, rank):
            is_evaluation = loop.end.without_grad and not loop.trained
            if loop.start.repeats and is_evaluation and (index := _sum_of(trace, rank, loop)) >= 0:
                repeats.setdefault((loop.start.stack, loop.end.number), {})[rank] = (
                    loop.start,
                    index,
                )
    for ranks in repeats.values():
        start, _ = next(iter(ranks.values()))
        samples = sorted({sample for theirs, _ in ranks.values() for sample in theirs.repeats})
        listed = words.listing([*map(str, samples[:5]), *["more"] * (len(samples) > 5)])
        sites = Sites(trace).place(ranks, start.stack, "got a repeat in")
        finding = Finding(
            "repeated-samples",
            f"the loop{words.at_line(start.stack)} counts sample{'s' * (len(samples) > 1)} "
            f"{listed} again: {start.length + len(ranks)} are summed, of {start.length}.",
            "evaluate with an unpadded sampler, such as `ddplab.patterns.EvalSampler`, and reduce "
            "once, after the loop. Or gather the results with their indices, and drop the repeats.",
            sites.calls({rank: index for rank, (_, index) in ranks.items()}).rows(),
            "DistributedSampler repeats samples to make the shards equally long.",
        )
        yield start.time, finding


def _sum_of(trace: Trace, rank: int, loop: Loop) -> int:
    """The call that adds up the loop's results, or -1. After a gather, one can trim."""
    indices = range(loop.start.calls, min(loop.next_start, loop.end.calls + _CALLS_AFTER))
    every = ((index, trace.call(rank, index)) for index in indices)
    calls = dict(itertools.takewhile(lambda pair: not _is_gradient(pair[1]), every))
    # With `reduce`, only the root sees the total.
    if any(fact.call in calls for state in trace.ranks for fact in state.all(Counted)):
        return -1
    if any(family(call) in ("all_gather", "gather") for call in calls.values()):
        return -1
    return next((index for index, call in calls.items() if _is_sum(call)), -1)


def _is_sum(call: Call) -> bool:
    is_a_librarys_vote = call.name != call.op and "float" not in call.dtype
    return call.reduce in ("SUM", "AVG") and not is_a_librarys_vote and "DDP" not in call.name
