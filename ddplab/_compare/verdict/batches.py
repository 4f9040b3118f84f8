"""Joins the ranks' batches into global batches, and checks that both runs got the same inputs.

Two ranks with a batch size of 4 train on 8 samples in each step. The reference run computes the
same gradient only if its step has those same 8 samples. `batch_plans` tells the reference run's
DataLoaders which indices to draw. Afterwards, `have_same_inputs` checks what really reached the
model, because the job may also change or choose samples outside a DataLoader.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import chain, zip_longest

from ddplab._compare.records import BatchPlan, Epoch, LoaderKey, ModelInputs, RankRecord
from ddplab._compare.verdict.runs import FinishedRun


def batch_plans(records: list[RankRecord]) -> dict[LoaderKey, BatchPlan]:
    """A plan for each training loader. The keys are rank 0's, which the reference run has too.

    Rank 0 may make loaders that the other ranks do not make, which shifts its keys. So the ranks'
    loaders are matched with each other by the line of code that made them.
    """
    first_inputs = [record.steps[0].inputs for record in records if record.steps]
    distinct_batches = len(_distinct_inputs([one for one in first_inputs if one.is_data]))
    loaders_by_rank = [_loaders_by_line(record) for record in records]
    plans = {}
    for line, (key, _) in loaders_by_rank[0].items():
        found = (loaders[line][1] for loaders in loaders_by_rank if line in loaders)
        epochs_by_rank = [epochs for epochs in found if epochs]
        trains = any(epoch.was_trained_on for epochs in epochs_by_rank for epoch in epochs)
        if trains and epochs_by_rank[0][0].batches:
            plans[key] = _batch_plan(epochs_by_rank, distinct_batches)
    return plans


def _loaders_by_line(record: RankRecord) -> dict[object, tuple[LoaderKey, list[Epoch]]]:
    """One line can make several loaders, so each loader is also numbered within its line."""
    found: dict[object, tuple[LoaderKey, list[Epoch]]] = {}
    counts: dict[object, int] = {}
    for key, (stack, epochs) in record.loaders.items():
        counts[stack] = counts.get(stack, 0) + 1
        found[stack, counts[stack]] = key, epochs
    return found


def _batch_plan(epochs_by_rank: list[list[Epoch]], distinct_batches: int) -> BatchPlan:
    """`distinct_batches` is how many different batches the ranks' models got in the first step."""
    shards = len(_distinct_epochs([of_a_rank[0] for of_a_rank in epochs_by_rank]))
    if shards == 1:
        # All ranks drew the same indices. They can still have got different samples, from an
        # IterableDataset or because each rank holds another dataset.
        shards = distinct_batches
    alike = ([epoch for epoch in same if epoch] for same in zip_longest(*epochs_by_rank))
    epochs = [_global_epoch(same, is_sharded=shards > 1) for same in alike]
    batch_size = max(len(batch) for epoch in epochs_by_rank[0] for batch in epoch.batches)
    return BatchPlan(batch_size * shards if shards > 1 else None, epochs)


def _distinct_epochs(epochs: list[Epoch]) -> list[Epoch]:
    """Keep one epoch from each set of ranks that drew the same indices.

    DataLoader workers fetch ahead, so one rank may have drawn more batches than another. Only as
    many batches are compared as every rank has.
    """
    common = min(len(epoch.batches) for epoch in epochs) or None
    return list({repr(epoch.batches[:common]): epoch for epoch in epochs}.values())


def _global_epoch(epochs: list[Epoch], is_sharded: bool) -> Epoch:
    """Join the ranks' batches of one epoch: [0, 2] and [1, 3] become [0, 2, 1, 3]."""
    shards, is_complete = _distinct_epochs(epochs), all(epoch.is_complete for epoch in epochs)
    steps = list(zip_longest(*(epoch.batches for epoch in shards), fillvalue=[]))
    if not is_complete:
        steps = steps[: min(len(epoch.batches) for epoch in shards)]
    batches = [list(chain(*step)) for step in steps]
    # Ranks that drew the same indices from a stream, or from their own datasets, had other samples.
    givers = epochs if is_sharded and len(shards) == 1 else shards
    places = zip_longest(*(epoch.on_tape for epoch in givers), fillvalue=[])
    lengths = {epoch.dataset_length for epoch in epochs}
    length = lengths.pop() if len(lengths) == 1 else None
    return Epoch(
        length, batches, is_complete, epochs[0].was_trained_on, [[*chain(*p)] for p in places]
    )


def micro_batches_needed(distributed: FinishedRun, reference: FinishedRun) -> int | None:
    """Into how many pieces each global batch must be cut, or None if the reference run was fine.

    Suppose that a job accumulates gradients over `4 // world_size` batches of 8 samples. A step on
    two ranks has 32 samples. The reference run is given batches of 16, and accumulates 4 of them,
    so its step has 64 samples. It must run again with each batch cut into 2 pieces.
    """
    record = reference.rank0
    if record.batch_scale <= 1 or not distributed.rank0.steps:
        return None
    if record.steps:
        expected = _sample_count(_distinct_inputs(distributed.inputs_at(0)))
        excess = len(record.steps[0].inputs.samples) / max(expected, 1)
    else:  # The enlarged batches were too few to make up even one step.
        excess = record.batch_scale
    return min(round(excess), round(record.batch_scale)) if round(excess) > 1 else None


def sample_counts(inputs: Iterable[ModelInputs]) -> Counter[int]:
    """How often each sample's checksum occurs in these inputs."""
    return Counter(chain.from_iterable(one.samples for one in inputs))


def have_same_inputs(distributed: list[ModelInputs], reference: ModelInputs) -> bool:
    """Whether the ranks' inputs to one step, taken together, are the reference run's inputs."""
    if not reference.element_count:
        return False
    return _add_up(distributed, reference) or _add_up(_distinct_inputs(distributed), reference)


def _add_up(distributed: list[ModelInputs], reference: ModelInputs) -> bool:
    extra_elements = sum(one.element_count for one in distributed) - reference.element_count
    has_as_many_samples = _sample_count(distributed) == len(reference.samples)
    if has_as_many_samples and not extra_elements:
        return sample_counts(distributed) == sample_counts([reference])
    gap = sum(one.hash_sum for one in distributed) - reference.hash_sum
    if not extra_elements:
        # The first dimension is not the batch, or each rank has a part of every sequence. The rows
        # cannot be matched then, so compare the sum of all elements' hashes.
        return gap % 2**64 == 0
    # If each batch is padded to its longest sequence, the runs have different amounts of padding.
    # The inputs are the same if copies of one padding value account for the whole gap.
    paddings = reference.padding_hashes.union(*(one.padding_hashes for one in distributed))
    return has_as_many_samples and any((gap - extra_elements * p) % 2**64 == 0 for p in paddings)


def _distinct_inputs(inputs: list[ModelInputs]) -> list[ModelInputs]:
    """Remove duplicates, since under tensor parallelism several ranks get the same batch."""
    return list({one.identity: one for one in inputs}.values())


def _sample_count(inputs: Iterable[ModelInputs]) -> int:
    return sum(len(one.samples) for one in inputs)
