"""A sampler's padding gets into a sum over the ranks."""

import itertools

from ddplab._diagnose.evidence import Dated, Evidence
from ddplab._diagnose.mismatch import family
from ddplab._diagnose.sites import Sites
from ddplab._diagnose.steps import Loop, sampler_loops
from ddplab._trace import words
from ddplab._trace.events import Call, Counted, Pass
from ddplab._trace.findings import Finding, Onset
from ddplab._trace.trace import Trace

NAME, LESSON, IS_SILENT = "repeated-samples", "05", True


_CALLS_AFTER = 32  # We look for a loop's sum up to this many calls after the loop's end.


def find(evidence: Evidence) -> Dated:
    trace = evidence.trace
    repeats: dict[tuple[object, int], dict[int, tuple[Pass, int]]] = {}
    for rank in range(len(trace.ranks)):
        for loop in sampler_loops(trace, rank):
            is_evaluation = loop.end.without_grad and not loop.trained
            if loop.start.repeats and is_evaluation and (index := _sum_of(trace, rank, loop)) >= 0:
                which_pass = loop.start.stack, loop.end.number
                repeats.setdefault(which_pass, {})[rank] = loop.start, index
    for ranks in repeats.values():
        first, (start, index) = next(iter(ranks.items()))
        samples = sorted({sample for theirs, _ in ranks.values() for sample in theirs.repeats})
        listed = words.first_few(list(map(str, samples)), 5)
        noun = "samples" if len(samples) > 1 else "sample"
        sites = Sites(trace).place(ranks, start.stack, "got a repeat in")
        finding = Finding(
            NAME,
            f"the loop{words.at_line(start.stack)} counts {noun} {listed} "
            f"again: {start.length + len(ranks)} are summed, of {start.length}.",
            "evaluate with an unpadded sampler, such as `ddplab.patterns.EvalSampler`, and reduce "
            "once, after the loop. Or gather the results with their indices, and drop the repeats.",
            sites.calls({rank: index for rank, (_, index) in ranks.items()}).rows(),
            "DistributedSampler repeats samples to make the shards equally long.",
            onset=Onset(first, index),
        )
        yield start.time, finding


def _sum_of(trace: Trace, rank: int, loop: Loop) -> int:
    """The call that adds up the loop's results, or -1 if there is none or it may be correct.

    A program that gathers its results can still drop the repeated samples, so it is not blamed.
    """
    indices = range(loop.start.calls, min(loop.next_start, loop.end.calls + _CALLS_AFTER))
    every = ((index, trace.call(rank, index)) for index in indices)
    calls = dict(itertools.takewhile(lambda pair: not pair[1].is_in_backward, every))
    # Look for `Counted` on every rank, because with `reduce` only the root sees the total.
    if any(fact.call in calls for state in trace.ranks for fact in state.all(Counted)):
        return -1
    if any(family(call) in ("all_gather", "gather") for call in calls.values()):
        return -1
    return next((index for index, call in calls.items() if _is_sum(call)), -1)


def _is_sum(call: Call) -> bool:
    is_a_librarys_vote = call.origin != "user" and "float" not in call.dtype
    return call.reduce in ("SUM", "AVG") and not is_a_librarys_vote and not call.is_ddps
