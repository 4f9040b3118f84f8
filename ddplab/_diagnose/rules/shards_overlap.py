"""Samplers that share out one dataset give several ranks the same samples."""

import itertools

from ddplab._diagnose.evidence import Dated, Evidence
from ddplab._diagnose.sites import Sites
from ddplab._trace import words
from ddplab._trace.events import Pass
from ddplab._trace.findings import Finding, Onset
from ddplab._trace.trace import Trace

NAME, LESSON, IS_SILENT = "shards-overlap", "11", True


def find(evidence: Evidence) -> Dated:
    loops: dict[object, dict[int, list[Pass]]] = {}
    for rank, state in enumerate(evidence.trace.ranks):
        for start in state.all(Pass):
            if start.shards > 1:
                loop = start.stack, start.length, start.whole, start.shards
                loops.setdefault(loop, {}).setdefault(rank, []).append(start)
    told: set[object] = set()
    for by_rank in loops.values():
        counts = set(map(len, by_rank.values()))
        # If one rank made more passes, we cannot tell which of the later ones belong together.
        for number in range(min(counts) if len(counts) == 1 else 1):
            passes = {rank: mine[number] for rank, mine in by_rank.items()}
            if not _are_whole_teams(passes) and (finding := _overlap(evidence.trace, passes)):
                first = passes[min(passes)]
                # A bad random_split shows in each of its subsets, so report it only once.
                if (first.whole, first.subset_at) not in told:
                    told.add((first.whole, first.subset_at))
                    yield first.time, finding
                break


def _are_whole_teams(passes: dict[int, Pass]) -> bool:
    """Two experiments side by side may each share out the dataset, with a seed of their own."""
    teams = words.group_by(passes, lambda r: (passes[r].seed, passes[r].epoch, passes[r].pool))
    return all(
        len({passes[rank].shard for rank in team}) == passes[team[0]].shards
        for team in teams.values()
    )


def _overlap(trace: Trace, passes: dict[int, Pass]) -> Finding | None:
    holders: dict[int, int] = {}
    pairs = (
        (holders.setdefault(sample, rank), rank, sample)
        for rank, start in passes.items()
        for sample in start.taken
    )
    found = next(((a, b, s) for a, b, s in pairs if passes[a].shard != passes[b].shard), None)
    if found is None:
        return None
    rank, other, sample = found
    mine, theirs = passes[rank], passes[other]
    sites = Sites(trace)
    for r, start in passes.items():
        sites.place([r], start.stack, "looped over")
    message = f"{words.ranks([rank, other])} both got sample {sample} in one epoch"
    message += f"{words.at_line(mine.stack)}, although they have different shards."
    if mine.pool != theirs.pool:
        why, fix = _of_subsets(passes)
        for r, start in passes.items():
            sites.place([r], start.subset_at, "made the subset in")
    else:
        why, fix = _of_shuffles(mine, theirs)
    return Finding(NAME, message, fix, sites.rows(), why, onset=Onset(rank, mine.calls))


def _of_subsets(passes: dict[int, Pass]) -> tuple[str, str]:
    why = "Each rank's sampler draws from another subset of the dataset."
    for (rank, mine), (other, theirs) in itertools.permutations(passes.items(), 2):
        if leaked := set(mine.taken) - set(theirs.pool):
            why += (
                f" Rank {rank} gets sample {min(leaked)}, which rank {other} holds out. So if this "
                "is a split for validation, the validation samples leak into training."
            )
            break
    return why, (
        "split with a seed that all ranks share, as in "
        "`random_split(data, sizes, generator=torch.Generator().manual_seed(0))`."
    )


def _of_shuffles(mine: Pass, theirs: Pass) -> tuple[str, str]:
    rule = "Shards are disjoint only if all ranks shuffle alike. Now other samples go unseen."
    if mine.seed != theirs.seed:
        return (
            f"Their samplers have different seeds. {rule}",
            "give `DistributedSampler` the same `seed` on every rank.",
        )
    if mine.epoch != theirs.epoch:
        return (
            f"Their samplers' epochs are {mine.epoch} and {theirs.epoch}. {rule}",
            "call `sampler.set_epoch(epoch)` on every rank, with the same number.",
        )
    return rule, "build the dataset and the sampler in the same way on every rank."
