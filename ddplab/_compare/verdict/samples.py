"""Decides whether a step with other samples than one process's shows a bug, or is inconclusive."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from ddplab._compare.records import (
    Clocks,
    Coverage,
    Rerun,
    Step,
)
from ddplab._compare.verdict.batches import (
    have_same_inputs,
    input_samples,
)
from ddplab._compare.verdict.runs import Inconclusive, Pair
from ddplab._trace import words
from ddplab._trace.events import Stack
from ddplab._trace.findings import KIND, Finding, Site

_FIX = (
    "check how the data is shared out: every rank needs the same shuffle, its own part of it, "
    "and after a resume its own place."
)


def are_same(pair: Pair, index: int) -> bool:
    ours = pair.alone.first.steps[index].inputs
    if not ours.size:  # No module was called with tensors, so judge by the loaders' indices.
        loaders = pair.ranks.first.loaders.values()
        is_dealt = any(e.has_trained and e.length for _, epochs in loaders for e in epochs)
        return is_dealt and pair.alone.first.coverage is None
    return have_same_inputs(pair.inputs_of(index), ours)


def is_padded_or_short(pair: Pair, index: int, usual: int) -> bool:
    """Whether this is a short last batch that did not divide evenly among the ranks.

    The ranks then pad it or weight its samples unequally, so its gradient cannot be compared.
    """
    every, ours = pair.inputs_of(index), pair.alone.first.steps[index].inputs
    if not 0 < len(ours.rows) < usual:
        return False
    if have_same_inputs(every, ours):
        return len({len(one.rows) for one in every}) > 1 or len(every) < len(pair.inputs_of(0))
    theirs, own = input_samples(every), input_samples([ours])
    return ((theirs - own) + (own - theirs)).total() < pair.size


def has_strangers(pair: Pair) -> bool:
    """Whether the ranks had samples that one process never met, or none that we could see."""
    known = _known(pair)
    for account in pair.ranks.accounts:
        rows = chain(account.evaluated[:1000], *(step.inputs.rows for step in account.steps[:20]))
        if not known.issuperset(rows):
            return True
    return not known


def finding(pair: Pair, index: int) -> Finding:
    """For a step whose samples differ. Raises Inconclusive unless that shows a fault."""
    steps, every = pair.alone.first.steps, pair.inputs_of(index)
    step = steps[index]
    if (coverage := pair.alone.first.coverage) and coverage.steps <= index:
        return of_an_epoch(pair, coverage, step.number)
    at = f"at step {step.number:,}{words.at_line(step.inputs.stack)}"
    if not step.inputs.size:
        raise Inconclusive(
            f"the gradients differ {at}, but ddplab cannot tell whether the samples were the same: "
            "it reads them from the tensors with which a module is called."
        )
    theirs, ours = input_samples(every), input_samples([step.inputs])
    has_agreed = index > 0 and have_same_inputs(pair.inputs_of(0), steps[0].inputs)
    if not has_agreed and min(theirs.total(), len(theirs) * 2) > ours.total() * 1.5:
        raise Inconclusive(
            f"{at}, the ranks together have {theirs.total():,} samples and one process has "
            f"{ours.total():,}. ddplab can enlarge only a DataLoader's batch: use one, or divide "
            "the batch size by the world size."
        )
    is_known = _known(pair).issuperset(theirs)
    if not is_known and theirs.total() == ours.total() and _are_prepared_differently(pair, index):
        return _finding(
            pair,
            f"{at}, even rank 0's samples have values that one process never had.",
            "One process gets the same values in each epoch and in each run, so this is no random "
            "augmentation. The data depends on the world size.",
            step.inputs.stack,
            step.number,
            "check what is worked out from a rank's shard alone, such as a mean to normalise by, "
            "or a vocabulary.",
        )
    if not is_known and not (has_agreed and len(theirs) < len(ours)):
        raise Inconclusive(
            f"{at}, the ranks trained on samples that one process never had. Random augmentation "
            "does that, and so does data that each rank draws by itself. To compare, switch the "
            "augmentation off, and draw the data from one seed."
        )
    if not _is_a_fault(pair, has_agreed):
        raise Inconclusive(
            f"{at}, one process has other samples of the same data. ddplab can match only a "
            "DataLoader's order: use one with a `DistributedSampler`, or draw each global batch "
            "from one seed, and give each rank its part."
        )
    return _of_a_step(pair, step, theirs, ours)


def of_an_epoch(pair: Pair, coverage: Coverage, number: int) -> Finding:
    parts = []
    if coverage.again:
        parts.append(f"saw {_some(coverage.again)} more than once")
    if coverage.never:
        parts.append(f"never saw {_some(coverage.never)}")
    why = "One process's own sampler is the measure. Padding and `drop_last` do not explain this."
    if coverage.theirs != coverage.ours:
        why = f"They drew {coverage.theirs:,} samples, and one process {coverage.ours:,}. {why}"
    message = f"from step {number:,}, the samples {pair.on_ranks} are not those of one process"
    message += words.at_line(coverage.stack)
    message += f": in that epoch the ranks {', and '.join(parts)}." if parts else "."
    return _finding(pair, message, why, coverage.stack, number)


def of_the_counts(pair: Pair) -> Finding:
    """The steps that both runs took agree, but one went on."""
    theirs, ours = pair.ranks.first, pair.alone.first
    said = f"the job took {words.plural(theirs.iterations, 'step')} {pair.on_ranks}"
    said += f", and {ours.iterations:,} on one"
    if not ours.count:
        raise Inconclusive(
            f"{said}. If it insists on several GPUs, let it run on one too. If it skips work "
            "whose files exist, have it start afresh."
        )
    if ours.scale != 1:
        raise Inconclusive(
            f"{said}, whose batch ddplab had enlarged. The steps that both took agree."
        )
    last = max(theirs.steps, ours.steps, key=len)[-1]
    return Finding(
        KIND,
        f"{said}{words.at_line(last.stack)}.",
        "check what ends the training: a count from the world size, or a test of a number that "
        "only one rank's shard has gone into.",
        [Site(list(range(pair.size)), None, list(last.stack), "stepped")],
        stage="data",
        step=min(theirs.iterations, ours.iterations) + 1,
    )


def _known(pair: Pair) -> set[int]:
    alone = pair.alone.first
    return {*alone.evaluated, *chain.from_iterable(step.inputs.rows for step in alone.steps)}


def _are_prepared_differently(pair: Pair, index: int) -> bool:
    """Whether the samples' values depend on the world size, and not on chance.

    Rank 0 has the seed of one process, so data that each rank merely draws for itself would be
    among one process's samples. Random augmentation is ruled out if one process gets the same
    values in another epoch and in a rerun.
    """
    steps = pair.alone.first.steps
    if not _known(pair).isdisjoint(pair.inputs_of(index)[0].rows):
        return False
    seen = input_samples(step.inputs for step in steps)
    if any(seen[row] < 2 for row in steps[index].inputs.rows):
        return False
    later = Clocks(leap=1.0, steps=frozenset([0]))  # The job may seed itself with the time.
    again = pair.rerun(Rerun(clocks=later, until=index)).first.steps[index : index + 1]
    return [step.inputs.rows for step in again] == [steps[index].inputs.rows]


def _is_a_fault(pair: Pair, has_agreed: bool) -> bool:
    """Whether other samples in one step show a bug.

    They do not if the runs as a whole hold the same samples, apart from padding. Nor do they if
    the first step differed already and one process sees some samples more often than others, as
    when it draws its batches at random.
    """
    common = range(len(pair.ranks.first.steps))
    theirs = input_samples(one for index in common for one in pair.inputs_of(index))
    ours = input_samples(step.inputs for step in pair.alone.first.steps)
    epochs = set(ours.values())
    padding = max(epochs) * (pair.size - 1)
    if max((theirs - ours).total(), (ours - theirs).total()) <= padding:
        return False
    return has_agreed or len(epochs) == 1


def _of_a_step(pair: Pair, step: Step, theirs: Counter[int], ours: Counter[int]) -> Finding:
    places = list(enumerate(step.inputs.rows))
    again = [place for place, row in places if theirs[row] > ours[row]]
    never = [place for place, row in places if row not in theirs]
    parts = [f"saw {_some(again)} more than once"] if again else []
    if never:
        parts.append(f"never saw {_some(never)}")
    if others := sum(count for row, count in theirs.items() if row not in ours):
        parts.append(f"saw {words.plural(others, 'other sample')}")
    message = (
        f"at step {step.number:,}, the samples {pair.on_ranks} are not those of one process"
        f"{words.at_line(step.inputs.stack)}: of its {ours.total():,}, the ranks "
        f"{words.listing(parts or ['saw some less often'])}."
    )
    why = "The samples are counted from 0 within that step. The rest of the run does not make up."
    return _finding(pair, message, why, step.inputs.stack, step.number)


def _finding(
    pair: Pair, message: str, why: str, stack: Stack, step: int, fix: str = _FIX
) -> Finding:
    site = Site(list(range(pair.size)), None, list(stack), "got other samples in")
    return Finding(KIND, message, fix, [site], why, stage="data", step=step)


def _some(samples: Sequence[int]) -> str:
    listed = words.first_few(list(map(str, samples)), 4)
    return f"{'samples' if len(samples) > 1 else 'sample'} {listed}"
