"""A shuffling sampler gives two epochs the same order."""

from ddplab._diagnose.evidence import Dated, Evidence
from ddplab._diagnose.sites import Sites
from ddplab._diagnose.steps import sampler_loops
from ddplab._trace import words
from ddplab._trace.events import Pass
from ddplab._trace.findings import Finding, Onset

NAME, LESSON, IS_SILENT = "same-shuffle", "11", True


def find(evidence: Evidence) -> Dated:
    trace = evidence.trace
    found: dict[int, Pass] = {}
    for rank in range(len(trace.ranks)):
        last: dict[object, Pass] = {}
        loops = list(sampler_loops(trace, rank))
        # Validation may repeat its order. If no loop is seen to train, any with gradients might.
        training = [loop for loop in loops if loop.trained]
        for start, *_ in training or [loop for loop in loops if not loop.end.without_grad]:
            before, last[start.sampler, start.stack] = last.get((start.sampler, start.stack)), start
            if before and start.order is not None and _shuffle(before) == _shuffle(start):
                found.setdefault(rank, start)
    if found:
        start = found[min(found)]
        finding = Finding(
            NAME,
            f"two epochs{words.at_line(start.stack)} had the same order: the sampler's epoch "
            f"was {start.epoch} both times.",
            "call `sampler.set_epoch(epoch)` before each epoch's loop.",
            Sites(trace).place(found, start.stack, "looped over").rows(),
            "DistributedSampler shuffles by its epoch, so each rank gets the same batches again.",
            onset=Onset(min(found), start.calls),
        )
        yield start.time, finding


def _shuffle(start: Pass) -> object:
    return start.epoch, start.order
