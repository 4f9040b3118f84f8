"""How the ranks together went through their loaders, and what they fed to their models."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain, zip_longest

from ddplab._compare.records import (
    Account,
    Deal,
    Epoch,
    Inputs,
    LoaderKey,
)


def distinct_inputs(every: list[Inputs]) -> list[Inputs]:
    """Without duplicates, since tensor-parallel ranks share one batch."""
    return list({(one.total, one.rows.tobytes()): one for one in every}.values())


def count_inputs(every: Iterable[Inputs]) -> int:
    return sum(len(one.rows) for one in every)


def input_samples(every: Iterable[Inputs]) -> Counter[int]:
    return Counter(chain.from_iterable(one.rows for one in every))


def have_same_inputs(theirs: list[Inputs], ours: Inputs) -> bool:
    return ours.size > 0 and (_add_up(theirs, ours) or _add_up(distinct_inputs(theirs), ours))


def _add_up(theirs: list[Inputs], ours: Inputs) -> bool:
    extra = sum(one.size for one in theirs) - ours.size
    has_equal_rows = count_inputs(theirs) == len(ours.rows)
    if has_equal_rows and not extra:
        return input_samples(theirs) == input_samples([ours])
    gap = sum(one.total for one in theirs) - ours.total
    if not extra:  # The samples are not in rows, or each rank has a part of every sequence.
        return gap % 2**64 == 0
    # Each batch may be padded to its own longest sequence.
    edges = ours.edges.union(*(one.edges for one in theirs))
    return has_equal_rows and any((gap - extra * edge) % 2**64 == 0 for edge in edges)


def batch_plans(accounts: list[Account]) -> dict[LoaderKey, Deal]:
    """Each loader's deal, under rank 0's key for it, which is also one process's key.

    Rank 0 may have loaders that other ranks lack, so the ranks' loaders are matched by their lines.
    """
    first_inputs = [account.steps[0].inputs for account in accounts if account.steps]
    feeding = len(distinct_inputs([one for one in first_inputs if one.is_data]))
    by_line = [_by_line(account) for account in accounts]
    deals = {}
    for line, (key, _) in by_line[0].items():
        every = [mine[line][1] for mine in by_line if line in mine and mine[line][1]]
        if every and every[0][0].batches:
            deals[key] = _deal(every, feeding)
    return deals


def _by_line(account: Account) -> dict[object, tuple[LoaderKey, list[Epoch]]]:
    found: dict[object, tuple[LoaderKey, list[Epoch]]] = {}
    counts: dict[object, int] = {}
    for key, (stack, epochs) in account.loaders.items():
        counts[stack] = counts.get(stack, 0) + 1
        found[stack, counts[stack]] = key, epochs
    return found


def _deal(by_rank: list[list[Epoch]], feeding: int) -> Deal:
    """`feeding` ranks had distinct batches in the first step."""
    epochs = [_merged([e for e in every if e]) for every in zip_longest(*by_rank)]
    shards = len(_distinct([mine[0] for mine in by_rank]))
    if shards == 1 and any(epoch.has_trained for epoch in epochs):
        shards = feeding  # Equal indices may point into a stream, or into each rank's own data.
    own = max(len(batch) for epoch in by_rank[0] for batch in epoch.batches)
    return Deal(own * shards if shards > 1 else None, epochs)


def _distinct(every: list[Epoch]) -> list[Epoch]:
    """With workers, one rank may have drawn more batches than another."""
    common = min(len(epoch.batches) for epoch in every) or None
    return list({repr(epoch.batches[:common]): epoch for epoch in every}.values())


def _merged(every: list[Epoch]) -> Epoch:
    shards, is_whole = _distinct(every), all(epoch.is_whole for epoch in every)
    steps = list(zip_longest(*(epoch.batches for epoch in shards), fillvalue=[]))
    if not is_whole:
        steps = steps[: min(len(epoch.batches) for epoch in shards)]
    batches = [[i for row in zip_longest(*step) for i in row if i is not None] for step in steps]
    length = every[0].length if len({epoch.length for epoch in every}) == 1 else None
    return Epoch(length, batches, is_whole, every[0].has_trained)
