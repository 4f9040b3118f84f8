"""Several ranks train on the same batches."""

from collections.abc import Iterator, Mapping, Sequence

from ddplab._diagnose.evidence import Dated, Evidence
from ddplab._diagnose.mismatch import family
from ddplab._diagnose.sites import Sites
from ddplab._diagnose.steps import aligned_steps, iteration_of, iterations
from ddplab._trace import words
from ddplab._trace.events import Fed, Step
from ddplab._trace.findings import Finding, Onset
from ddplab._trace.trace import Trace

NAME, LESSON, IS_SILENT = "same-data", "11", True

Checks = Sequence[Mapping[int, Step | Fed]]  # for each checked step, by rank


def find(evidence: Evidence) -> Dated:
    trace = evidence.trace
    # A second optimizer, or a step without gradients, has no batch of its own.
    models: list[Checks] = [
        [steps for steps in aligned if all(step.forwards for step in steps.values())]
        for aligned in aligned_steps(trace)
    ]
    for checks in filter(None, [*models, *_under_fsdp(trace)]):
        for ranks, since in _alike_to_the_end(checks):
            if _is_telling(checks, ranks, since):
                yield checks[since][ranks[0]].time, _finding(trace, checks, ranks, since)
                break


def _under_fsdp(trace: Trace) -> Iterator[Checks]:
    """The checks of each group within which FSDP averages gradients.

    Other groups are left out, because tensor-parallel ranks are meant to share a batch.
    """
    scatters = (c for c in trace.calls if c.origin == "fsdp" and family(c) == "reduce_scatter")
    for group in sorted({call.group for call in scatters}):
        ranks = trace.groups[group].ranks
        fed = {rank: {fact.steps: fact for fact in trace.ranks[rank].all(Fed)} for rank in ranks}
        steps = sorted(set.intersection(*map(set, fed.values())))
        yield [{rank: fed[rank][step] for rank in ranks} for step in steps]


def _alike_to_the_end(checks: Checks) -> list[tuple[list[int], int]]:
    """Sets of ranks, each with the check from which on its batches are equal. Earliest first."""
    groups = [sorted(set.intersection(*map(set, checks)))]
    found: dict[tuple[int, ...], int] = {}
    for since in reversed(range(len(checks))):
        batch_of = {rank: fact.batch for rank, fact in checks[since].items()}
        groups = [
            ranks
            for group in groups
            for batch, ranks in words.group_by(group, batch_of.__getitem__).items()
            if len(ranks) > 1 and batch is not None
        ]
        found |= {tuple(ranks): since for ranks in groups}
    return sorted(((list(ranks), since) for ranks, since in found.items()), key=lambda p: p[1])


def _is_telling(checks: Checks, ranks: list[int], since: int) -> bool:
    if len({check[ranks[0]].batch for check in checks[since:]}) > 1:
        return True
    # One fixed input, such as a whole graph, may go with other targets on each rank.
    firsts = (checks[0][rank] for rank in ranks)
    gradients = {first.gradient if isinstance(first, Step) else None for first in firsts}
    return since == 0 and len(gradients) == 1 and None not in gradients


def _finding(trace: Trace, checks: Checks, ranks: list[int], since: int) -> Finding:
    first, every = checks[since][ranks[0]], iterations(trace.ranks[ranks[0]])
    if isinstance(first, Step):
        step = iteration_of(first, every).number
    else:
        step = every[first.steps - 1].number + 1 if 0 < first.steps <= len(every) else 1
    when = f"in each step that was checked ({len(checks) - since})"
    fix = (
        "give each rank its own shard, with `DistributedSampler` or a sharded stream. "
        "If the data are random, seed each rank differently."
    )
    if since:
        when = f"from step {step} on, {when}. Before that, they differed"
        fix = (
            "find what made the ranks alike before that step. If it is a resume, save and restore "
            "each rank's own place in the data, and its own random state."
        )
    return Finding(
        NAME,
        f"{words.ranks(ranks)} trained on identical batches{words.at_line(first.forward)}, {when}.",
        fix,
        Sites(trace).place(ranks, first.forward, "got the same batch").rows(),
        "The average of equal gradients is that gradient: the other ranks add nothing.",
        onset=Onset(ranks[0], first.calls, step),
    )
