"""Decides whether random numbers, and not a bug, can explain a step whose gradients differ.

`capture/loaders.py` and `capture/draws.py` give the reference run the ranks' random samples and
draws. That does not always work, so a step with randomness is in one of three states:

- It was lined up. We know this because the model got the same inputs, and gave the same outputs, in
  both runs. A different gradient is then a finding.
- It has no equivalent on one process, as with mixup. Its gradient is skipped, and a note says so.
  The reference run still takes the ranks' weights, so the evaluation can be judged.
- All its draws were replayed, but the model's inputs or outputs still differ. That may be a bug, or
  we may have given the draws to the wrong samples. The comparison is then inconclusive.
"""

import math
from collections import Counter

from ddplab._compare.records import RankRecord, StepRecord
from ddplab._compare.verdict import samples
from ddplab._compare.verdict.runs import RunPair
from ddplab._diagnose.randomness import SAME_NUMBERS
from ddplab._trace import words
from ddplab._trace.events import Stack


def sites_to_replay(records: list[RankRecord]) -> frozenset[Stack]:
    """The lines that drew random numbers in at least half of a rank's steps."""
    return frozenset(
        site
        for record in records
        for site, steps in record.draw_sites.items()
        if 2 * steps >= record.last_step_number
    )


def was_replayed(step: StepRecord) -> bool:
    return step.randomness.was_replayed and not step.randomness.is_unmatched


def has_no_equivalent(pair: RunPair, index: int) -> bool:
    """Whether this step differs because of randomness that one process cannot repeat."""
    step, reference = pair.reference.rank0.steps[index], pair.reference.rank0
    if (mismatch := reference.epoch_mismatch) and mismatch.steps_before <= index:
        return False
    before, after = _sources_not_replayed(pair, index)
    if not samples.are_same(pair, index):
        # If the reference run knows the ranks' samples, then no randomness has changed them.
        is_random = before or after or step.randomness.has_random_batch
        return bool(is_random) and not samples.are_known(pair, index)
    # Noise does not merely scale a gradient, and BatchNorm is a difference in any case.
    is_scaled = step.difference is not None and step.difference.ratio is not None
    if is_scaled or step.inputs.batchnorm_stack is not None:
        return False
    return bool(after) or (bool(before) and not _have_same_outputs(pair, index))


def may_explain_the_gradient(pair: RunPair, index: int) -> bool:
    """Whether draws were perhaps replayed for the wrong samples, or could not be seen at all."""
    found = pair.reference.rank0.steps[index].randomness
    return found.has_own_generator or (found.was_replayed and not _have_same_outputs(pair, index))


def is_lined_up(pair: RunPair, index: int) -> bool:
    is_random = has_no_equivalent(pair, index) or may_explain_the_gradient(pair, index)
    return samples.are_same(pair, index) and not is_random


def note(pair: RunPair, indices: list[int]) -> str:
    """Tell the user about the steps that `has_no_equivalent` skipped."""
    steps = pair.reference.rank0.steps
    sites = sorted(filter(None, set.union(*_sources_not_replayed(pair, indices[0]))), key=str)
    where = words.at_line(sites[0]) if sites else ""
    count = words.plural(len({steps[index].number for index in indices}), "step")
    return (
        f"the gradients of {count} were not compared, starting with step "
        f"{steps[indices[0]].number:,}. Those steps use random numbers{where} that ddplab cannot "
        "repeat on one process. That happens with mixup, and with NumPy's or Python's generator "
        "outside a DataLoader. To compare those gradients too, switch that randomness off."
    )


def repeated_draws(pair: RunPair) -> str:
    """Say where the ranks drew equal numbers for different samples, or return "".

    One process would not do that by itself. So by copying the ranks' numbers, or by skipping their
    steps, we hide a real difference, and we must not say that the runs agree.
    """
    steps = pair.reference.rank0.steps
    if lines := _lines_with_equal_draws(steps):
        where = words.at_line(lines[0])
    elif loaders := _users_of_equal_generators(pair):
        where = f" in the DataLoader{words.at_line(loaders[0])}" if loaders[0] else " in training"
    else:
        return ""
    return (
        f"the ranks drew {SAME_NUMBERS} for different samples{where}, which one process would not "
        "do. Repeated noise or augmentation is often harmless, but it makes a batch less varied. "
        "Give that generator a different seed on each rank, once the model and the data are set "
        "up, and compare again."
    )


def dropout_notes(pair: RunPair) -> list[str]:
    """Tell the user if the ranks would draw equal dropout masks, which switching it off hides.

    That is only a note, since most jobs give every rank one seed, and train well in spite of it.
    """
    data: dict[int, set[object]] = {}
    for rank, record in enumerate(pair.distributed.records):
        state = record.first_random_state
        if record.has_dropout and state is not None and not record.was_given_one_seed:
            data.setdefault(state, set()).add(_own_data(rank, record))
    if all(len(found) == 1 for found in data.values()):
        return []
    return [
        "the ranks have the same random state at the first step. With dropout on, they may "
        "therefore use the same masks for different samples. That is often harmless. To avoid it, "
        "give each rank its own seed once the model and the data are set up."
    ]


def unseen_generator(pair: RunPair) -> str:
    """If a loader's samples are random and we saw no generator, the ranks may share its seed."""
    reference = pair.reference.rank0
    seen = {use.loader for record in pair.all_records for use in record.generator_uses}
    stacks = (reference.loaders[key][0] for key in sorted(reference.random_loaders))
    if (stack := next((stack for stack in stacks if stack not in seen), None)) is None:
        return ""
    return (
        f"the DataLoader{words.at_line(stack)} gives different values each time that it loads a "
        "sample, but ddplab found no random generator behind them. So it cannot check that each "
        "rank gets other random numbers. Switch that randomness off, and compare again."
    )


def _lines_with_equal_draws(steps: list[StepRecord]) -> list[Stack]:
    """A small mask can be equal by chance, so it counts only if it is equal in nearly all steps."""
    replayed = [step.randomness.repeated_on_ranks for step in steps if step.randomness.was_replayed]
    counts = Counter(site for repeated in replayed for site in repeated)
    often = {site for site, count in counts.items() if count >= max(0.9 * len(replayed), 2)}
    surely = {site for repeated in replayed for site, is_sure in repeated.items() if is_sure}
    return sorted(often | surely, key=str)


def _users_of_equal_generators(pair: RunPair) -> list[Stack]:
    """The loaders that began in one random state on ranks with different data. () is the steps."""
    reference = pair.reference.rank0
    hidden = {reference.loaders[key][0] for key in reference.random_loaders}
    hidden |= {()} if pair.has_trained_differently else set()
    # If one process made the very same draw for a global batch, the ranks are meant to share it.
    for_all = reference.generator_uses if pair.alignment.micro_batches == 1 else set()
    data: dict[tuple[Stack, int], set[object]] = {}
    for rank, record in enumerate(pair.distributed.records):
        for use in record.generator_uses - for_all:
            if use.loader in hidden and not (use.is_default and record.was_given_one_seed):
                data.setdefault((use.loader, use.before), set()).add(_own_data(rank, record))
    return sorted({loader for (loader, _), found in data.items() if len(found) > 1}, key=str)


def _own_data(rank: int, record: RankRecord) -> object:
    """Equal for ranks with the same samples, which need equal numbers under tensor parallelism."""
    inputs = record.steps[0].inputs if record.steps else None
    return inputs.identity if inputs and inputs.element_count else rank


def _sources_not_replayed(pair: RunPair, index: int) -> tuple[set[Stack], set[Stack]]:
    """Where either run drew its own numbers: before the forward pass, and after that pass began."""
    step = pair.reference.rank0.steps[index]
    replayed = frozenset() if step.randomness.is_unmatched else pair.alignment.draw_sites
    every = [r.steps[index].randomness for r in pair.all_records if index < len(r.steps)]
    before = {site for one in every for site in one.before_forward}
    after = {site for one in every for site in one.after_forward}
    return before - replayed, after - replayed


def _have_same_outputs(pair: RunPair, index: int) -> bool:
    distributed = sum(one.output_squares for one in pair.distributed.inputs_at(index))
    reference = pair.reference.rank0.steps[index].inputs.output_squares
    return math.isclose(distributed, reference, rel_tol=pair.thresholds.lasting_gap / 10)
