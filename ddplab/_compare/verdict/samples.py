"""Decides what it means when the two runs trained on different samples in a step.

Different samples can show a bug. Without a DistributedSampler, for example, every rank trains on
the whole dataset. But a correct job gets different samples too, if it augments its data at random
or shuffles in a way that ddplab cannot repeat. So this module reports a finding only when those
harmless causes are ruled out. Otherwise it raises `Inconclusive`, with advice for the user.

A sample is identified by a checksum of its row in the model's input.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from ddplab._compare.records import EpochMismatch, StepRecord
from ddplab._compare.verdict.batches import have_same_inputs, sample_counts
from ddplab._compare.verdict.runs import FinishedRun, Inconclusive, RunPair
from ddplab._trace import words
from ddplab._trace.events import Stack
from ddplab._trace.findings import KIND, Finding, Site


@dataclass(frozen=True)
class NeedsRepeat:
    """The ranks had samples that the reference run never had. A rerun must show if that is chance.

    Pass that rerun to `explain_after_repeat`.
    """

    index: int


def are_same(pair: RunPair, index: int) -> bool:
    """Whether both runs trained on the same samples in this step."""
    inputs = pair.reference.rank0.steps[index].inputs
    if not inputs.element_count:
        # No module was called with tensors, so there are no checksums. Use the loaders' indices.
        epochs = chain.from_iterable(e for _, e in pair.distributed.rank0.loaders.values())
        has_indices = any(epoch.was_trained_on and epoch.dataset_length for epoch in epochs)
        return has_indices and pair.reference.rank0.epoch_mismatch is None
    by_rank = pair.distributed.inputs_at(index)
    # With `tokens[:, :-1]`, more padding also lets a short text keep its last token. The model's
    # inputs then differ by more than padding, so we go by the batches that the loaders made.
    is_padded_further = (
        pair.reference.rank0.batch_matches == {True}
        and sum(len(one.samples) for one in by_rank) == len(inputs.samples)
        and sum(one.element_count for one in by_rank) < inputs.element_count
    )
    return is_padded_further or have_same_inputs(by_rank, inputs)


def is_uneven_last_batch(pair: RunPair, index: int, full_batch: int) -> bool:
    """Whether this step has a short last batch that did not divide evenly among the ranks.

    If 5 samples are left for 2 ranks, either one sample is repeated as padding, or one rank
    averages over 3 samples and the other over 2. Both change the gradient, even in a correct job.
    """
    by_rank, inputs = pair.distributed.inputs_at(index), pair.reference.rank0.steps[index].inputs
    if not 0 < len(inputs.samples) < full_batch:
        return False
    if are_same(pair, index):
        has_idle_ranks = len(by_rank) < len(pair.distributed.inputs_at(0))
        return has_idle_ranks or len({len(one.samples) for one in by_rank}) > 1
    distributed, reference = sample_counts(by_rank), sample_counts([inputs])
    return ((distributed - reference) + (reference - distributed)).total() < pair.world_size


def may_have_other_data(pair: RunPair) -> bool:
    """Whether the ranks began with samples that the reference run never had.

    This is also True if no samples of the reference run were recorded, since we then cannot tell.
    """
    known = pair.reference_samples
    for record in pair.distributed.records:
        trained = (step.inputs.samples for step in record.steps[:20])
        evaluated = (evaluation.samples for evaluation in record.evaluations[:1])
        if not known.issuperset(chain(*evaluated, *trained)):
            return True
    return not known


def are_known(pair: RunPair, index: int) -> bool:
    """Whether the reference run also had the ranks' samples of this step, at whatever time."""
    return pair.reference_samples.issuperset(sample_counts(pair.distributed.inputs_at(index)))


def differ_only_in_order(pair: RunPair, index: int) -> bool:
    """Whether the samples of this step differ, but the samples of the whole run do not."""
    if not are_known(pair, index) or _began_alike(pair, index):
        return False
    return not _whole_run_shows_a_bug(pair, began_alike=False)


def explain_step(pair: RunPair, index: int) -> Finding | NeedsRepeat:
    """Explain a step whose samples differ. Raises Inconclusive if the job may be correct."""
    step = pair.reference.rank0.steps[index]
    if (mismatch := pair.reference.rank0.epoch_mismatch) and mismatch.steps_before <= index:
        return explain_epoch(pair, mismatch, step.number)
    if not step.inputs.element_count:
        raise Inconclusive(
            f"the gradients differ {_at(step)}, but ddplab cannot tell whether both runs had the "
            "same samples. It identifies samples by the tensors that are passed to a module, and "
            "it saw none."
        )
    distributed, reference = _samples_at(pair, index)
    is_larger = min(distributed.total(), len(distributed) * 2) > reference.total() * 1.5
    if is_larger and not _began_alike(pair, index):
        raise Inconclusive(
            f"{_at(step)}, the ranks together have {distributed.total():,} samples and one "
            f"process has {reference.total():,}. ddplab can enlarge the one-process batch only if "
            "it comes from a DataLoader. Use a DataLoader, or divide the batch size by the world "
            "size."
        )
    if distributed.total() == reference.total() and _may_depend_on_world_size(pair, index):
        return NeedsRepeat(index)
    return _explain_choice_of_samples(pair, index)


def explain_after_repeat(pair: RunPair, index: int, rerun: FinishedRun) -> Finding:
    """Finish `explain_step`. If `rerun` repeated the step's samples, they are not random."""
    step = pair.reference.rank0.steps[index]
    repeated = rerun.rank0.steps[index : index + 1]
    if not repeated or repeated[0].inputs.samples != step.inputs.samples:
        return _explain_choice_of_samples(pair, index)
    return _finding(
        pair,
        f"{_at(step)}, even rank 0's samples have values that one process never had.",
        "One process gets the same values in every epoch and every run, so the cause is not "
        "random augmentation. The data depends on the world size.",
        step.inputs.stack,
        step.number,
    )


def explain_epoch(pair: RunPair, mismatch: EpochMismatch, step_number: int) -> Finding:
    """The finding for an epoch in which the ranks' samplers repeated or missed some indices."""
    parts = []
    if mismatch.repeated:
        parts.append(f"repeated {_list_samples(mismatch.repeated)}")
    if mismatch.missed:
        parts.append(f"never saw {_list_samples(mismatch.missed)}")
    why = (
        "ddplab compared the ranks' samples with the samples that one process drew. Padding and "
        "`drop_last` do not explain the difference."
    )
    if mismatch.draws_with_replacement:
        why = f"One process draws some samples several times in an epoch. {why}"
    distributed, reference = mismatch.distributed_samples, mismatch.reference_samples
    if distributed != reference:
        why = f"The ranks drew {distributed:,} samples, and one process drew {reference:,}. {why}"
    message = (
        f"from step {step_number:,}, the samples {pair.on_ranks} differ from the samples on one "
        "process"
    )
    message += words.at_line(mismatch.stack)
    message += f": in that epoch the ranks {', and '.join(parts)}." if parts else "."
    return _finding(pair, message, why, mismatch.stack, step_number)


def explain_step_counts(pair: RunPair) -> Finding:
    """The steps that both runs took agree, but one run took more steps than the other."""
    distributed, reference = pair.distributed.rank0, pair.reference.rank0
    counts = f"the job took {words.plural(distributed.last_step_number, 'step')} {pair.on_ranks}"
    counts += f", and {reference.last_step_number:,} on one process"
    if not reference.step_calls:
        raise Inconclusive(
            f"{counts}. If the job requires several GPUs, allow it to run on one too. If it skips "
            "work whose output files already exist, make it start from scratch."
        )
    if reference.batch_scale != 1:
        raise Inconclusive(
            f"{counts}, where ddplab had enlarged the batch. The steps that both runs took agree."
        )
    last = max(distributed.steps, reference.steps, key=len)[-1]
    return Finding(
        KIND,
        f"{counts}{words.at_line(last.stack)}.",
        "",
        [Site(list(range(pair.world_size)), None, list(last.stack), "stepped")],
        stage="data",
        step=min(distributed.last_step_number, reference.last_step_number) + 1,
    )


def _samples_at(pair: RunPair, index: int) -> tuple[Counter[int], Counter[int]]:
    """One step's samples: first those of all ranks together, then those of the reference run."""
    reference = pair.reference.rank0.steps[index].inputs
    return sample_counts(pair.distributed.inputs_at(index)), sample_counts([reference])


def _began_alike(pair: RunPair, index: int) -> bool:
    """Whether this is a later step, and the first step had the same samples in both runs."""
    first = pair.reference.rank0.steps[0].inputs
    return index > 0 and have_same_inputs(pair.distributed.inputs_at(0), first)


def _may_depend_on_world_size(pair: RunPair, index: int) -> bool:
    """Whether the values in the samples seem to depend on the world size, and not on chance.

    Rank 0 has the same seed as the reference run. So if each rank merely generated random data,
    the reference run would have had rank 0's samples too. And if the samples were augmented at
    random, the reference run would not have had exactly the same samples in two epochs.
    """
    known, steps = pair.reference_samples, pair.reference.rank0.steps
    by_rank = pair.distributed.inputs_at(index)
    if known.issuperset(sample_counts(by_rank)) or not known.isdisjoint(by_rank[0].samples):
        return False
    seen = sample_counts(step.inputs for step in steps)
    return all(seen[sample] >= 2 for sample in steps[index].inputs.samples)


def _explain_choice_of_samples(pair: RunPair, index: int) -> Finding:
    """Report samples that were repeated or missed, unless chance could explain the difference."""
    step, began_alike = pair.reference.rank0.steps[index], _began_alike(pair, index)
    distributed, reference = _samples_at(pair, index)
    if not are_known(pair, index) and not (began_alike and len(distributed) < len(reference)):
        raise Inconclusive(
            f"{_at(step)}, the ranks' models got values that the model on one process never got, "
            "and ddplab cannot tell why. A correct job does that too, if each rank generates or "
            "augments its data with a seed of its own. In that case, generate the data from one "
            "seed, switch that augmentation off, and compare again."
        )
    if not _whole_run_shows_a_bug(pair, began_alike):
        raise Inconclusive(
            f"{_at(step)}, one process drew different samples from the same data. ddplab can "
            "reproduce the order of samples only in a DataLoader. Use a DataLoader with a "
            "`DistributedSampler`. Or draw each global batch from one seed, and give each rank "
            "its part of the batch."
        )
    rows = list(enumerate(step.inputs.samples))
    repeated = [row for row, sample in rows if distributed[sample] > reference[sample]]
    missed = [row for row, sample in rows if sample not in distributed]
    parts = [f"repeated {_list_samples(repeated)}"] if repeated else []
    if missed:
        parts.append(f"never saw {_list_samples(missed)}")
    if others := sum(count for sample, count in distributed.items() if sample not in reference):
        parts.append(f"saw {words.plural(others, 'other sample')}")
    message = (
        f"at step {step.number:,}, the samples {pair.on_ranks} differ from the samples on one "
        f"process{words.at_line(step.inputs.stack)}. One process had {reference.total():,} "
        f"samples, and the ranks {words.listing(parts or ['saw some less often'])}."
    )
    why = (
        "These sample numbers are positions in that step's batch, counted from 0. The other "
        "steps do not make up for the difference."
    )
    return _finding(pair, message, why, step.inputs.stack, step.number)


def _whole_run_shows_a_bug(pair: RunPair, began_alike: bool) -> bool:
    """Count the samples of all steps, to tell a bug from a harmless difference in one step.

    If both runs had the same samples overall, apart from padding, then only the order differs.
    And if the first step already differed, and the reference run saw some samples more often than
    others, then the job probably draws its batches at random. Neither case is a bug.
    """
    indices = range(len(pair.distributed.rank0.steps))
    distributed = sample_counts(one for i in indices for one in pair.distributed.inputs_at(i))
    reference = sample_counts(step.inputs for step in pair.reference.rank0.steps)
    times_seen = set(reference.values())
    padding = max(times_seen) * (pair.world_size - 1)
    if max((distributed - reference).total(), (reference - distributed).total()) <= padding:
        return False
    return began_alike or len(times_seen) == 1


def _finding(pair: RunPair, message: str, why: str, stack: Stack, step_number: int) -> Finding:
    site = Site(list(range(pair.world_size)), None, list(stack), "got different samples in")
    return Finding(KIND, message, "", [site], why, stage="data", step=step_number)


def _at(step: StepRecord) -> str:
    return f"at step {step.number:,}{words.at_line(step.inputs.stack)}"


def _list_samples(samples: Sequence[int]) -> str:
    listed = words.first_few(list(map(str, samples)), 4)
    return f"{'samples' if len(samples) > 1 else 'sample'} {listed}"
