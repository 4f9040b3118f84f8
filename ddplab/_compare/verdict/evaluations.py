"""What the two runs evaluated: when, from which lines, and on which samples.

A sample is identified by a checksum of its row in the model's input. So these checks work with any
sampler, and with batches that the job slices by hand.

Repeated samples are no bug in themselves. Accelerate, for one, pads the last batch, and
`gather_for_metrics` drops that padding again. So repeats count only as evidence for a result that
is wrong. Samples that no rank evaluated cannot be made up for, so those are a finding.
"""

import bisect
import functools
import math
from collections import Counter
from itertools import chain
from typing import NamedTuple

from ddplab._compare.records import Evaluation, ForwardSite, RankRecord
from ddplab._compare.verdict.numbers import Number
from ddplab._compare.verdict.runs import FinishedRun, RunPair
from ddplab._trace import words
from ddplab._trace.findings import KIND, Finding, Site


class Coverage(NamedTuple):
    """The samples of one evaluation, over all ranks, against the reference run's samples."""

    evaluation: Evaluation
    by_rank: list[int]  # Each rank evaluated this many samples.
    expected: int
    # These two counts are None if the ranks had samples that the reference run did not have.
    missed: int | None
    repeated: int | None

    @property
    def is_wrong(self) -> bool:
        return sum(self.by_rank) != self.expected or bool(self.missed)

    def __str__(self) -> str:
        start, total = (
            f"In the evaluation{words.at_line(self.evaluation.site.stack)}",
            sum(self.by_rank),
        )
        if self.missed:
            twice = f", and {self.repeated:,} were repeats" if self.repeated else ""
            return (
                f"{start}, {self.missed:,} of {self.expected:,} samples were never evaluated by "
                f"any rank{twice}."
            )
        if self.repeated:
            return (
                f"{start}, {self.expected:,} samples became {total:,}: the ranks evaluated "
                f"{words.plural(self.repeated, 'sample')} again."
            )
        return (
            f"{start}, the ranks together evaluated {total:,} samples, and one process evaluated "
            f"{self.expected:,}."
        )


class Evaluations:
    def __init__(self, pair: RunPair) -> None:
        self._pair = pair
        self.sites = frozenset(chain.from_iterable(map(_sites, pair.all_records)))
        self._by_rank = list(map(self._of, pair.distributed.records))
        self._of_reference = self._of(pair.reference.rank0)
        self._starts = min((made[0].steps for made in self._by_rank if made), default=None)

    def _of(self, record: RankRecord) -> list[Evaluation]:
        made = (one for one in record.evaluations if one.site in self.sites)
        return sorted(made, key=lambda one: one.first_forward)

    # When a number was reported

    def precede(self, number: Number) -> bool:
        """Whether some rank may have evaluated a model before this number was reported."""
        output = number.output
        if self._begun(number):
            return True
        return self._starts is not None and self._starts <= output.steps and output.reductions > 0

    def came_just_before(self, number: Number) -> bool:
        return any(one.steps == number.output.steps for one in self._begun(number))

    def were_under_way_at(self, number: Number, *, is_reference: bool) -> bool:
        """Whether an evaluation went on after this number, or the number is in its progress bar."""
        output = number.output
        made = self._of_reference if is_reference else self._by_rank[number.rank]
        return any(
            output.forwards < one.last_forward or output.is_progress_bar
            for one in self._begun(number, made)
            if one.steps == output.steps
        )

    def was_reduced_by(self, result: Number, evaluated_before: Number) -> bool:
        """Whether a collective came between one number's evaluation and the report of `result`."""
        begun, end = self._begun(evaluated_before), result.output.reductions
        latest = self._pair.distributed.records[result.rank].reductions[max(end - 1, 0) : end]
        return bool(begun and latest) and latest[0].forwards >= begun[-1].last_forward

    def is_trial_before(self, number: Number) -> bool:
        """Whether this number follows a check on a few batches, such as Lightning's sanity check.

        The ranks take a few batches each, so such a check covers more samples than on one process.
        """
        begun = [] if number.output.backwards else self._begun(number)
        return bool(begun) and self._is_a_trial(begun[-1])

    def _is_a_trial(self, evaluation: Evaluation) -> bool:
        """Two batches may be a rank's whole shard, so it is enough if one process shows it."""
        if evaluation.steps:
            return False
        stack = evaluation.site.stack
        for made in (*self._by_rank, self._of_reference):
            # One process may have no DDP wrapper, and then calls its layers from deeper lines.
            here = [one for one in made if one.site.stack[-len(stack) :] == stack]
            before = max((one.sample_count for one in here if not one.steps), default=math.inf)
            if any(one.sample_count > before for one in here):
                return True
        return False

    def _begun(self, number: Number, made: list[Evaluation] | None = None) -> list[Evaluation]:
        """The last few evaluations that began before this number."""
        made = self._by_rank[number.rank] if made is None else made
        end = bisect.bisect(made, number.output.forwards, key=lambda one: one.first_forward)
        return made[max(end - 8, 0) : end]

    # Which samples were evaluated

    @functools.cached_property
    def coverages(self) -> list[Coverage]:
        """One entry for each evaluation that both runs made, in the order of the reference run."""
        by_rank, found = list(map(_by_place, self._by_rank)), []
        for place, expected in _by_place(self._of_reference).items():
            parts = [of_a_rank.get(place, []) for of_a_rank in by_rank]
            counts = [sum(one.sample_count for one in part) for part in parts]
            first = next(chain(*parts), None)
            if first is None or self._is_a_trial(first):
                continue
            wanted, got = _samples(expected), _samples([*chain(*parts)])
            total = sum(one.sample_count for one in expected)
            are_comparable = got.keys() <= wanted.keys() and got.total() == sum(counts)
            missed, repeated = (wanted - got).total(), (got - wanted).total()
            gaps = (missed, repeated) if are_comparable else (None, None)
            found.append(Coverage(first, counts, total, *gaps))
        return found

    def coverages_before(self, number: Number) -> list[Coverage]:
        """The evaluations after the latest step that had any, up to this number."""
        earlier = [one for one in self.coverages if one.evaluation.steps <= number.output.steps]
        if number.rank == 0:
            forwards = number.output.forwards
            earlier = [one for one in earlier if one.evaluation.first_forward <= forwards]
        return [one for one in earlier if one.evaluation.steps == earlier[-1].evaluation.steps]

    @functools.cached_property
    def shared(self) -> list[Evaluation]:
        """Rank 0's first evaluation from each line at which it had only a share of the samples."""
        whole = {one.evaluation.site for one in self.coverages if one.by_rank[0] == one.expected}
        made = self._by_rank[0]
        firsts = {one.site: one for one in reversed(made) if not self._is_a_trial(one)}
        return [one for site, one in firsts.items() if site not in whole]

    def missed_samples(self) -> Finding | None:
        """A finding if the ranks shared an evaluation, and left some of its samples out."""
        pair = self._pair
        for coverage in (one for one in self.coverages if one.missed and all(one.by_rank)):
            stack = list(coverage.evaluation.site.stack)
            return Finding(
                KIND,
                f"{pair.on_ranks}, {coverage.missed:,} of {coverage.expected:,} samples were never "
                f"evaluated{words.at_line(stack)}.",
                "",
                [Site(list(range(pair.world_size)), None, stack, "evaluated")],
                "One process evaluates all of those samples.",
                stage="output",
                step=pair.step_number(coverage.evaluation.steps),
                evidence=[str(coverage)],
            )
        return None

    def are_repeated_in(self, rerun: FinishedRun) -> bool:
        """Whether the model gave the same outputs when the ranks evaluated it in another run."""
        for made, record in zip(self._by_rank, rerun.records, strict=True):
            first = {(one.first_forward, one.last_forward): one.outputs_checksum for one in made}
            for one in self._of(record):
                span = one.first_forward, one.last_forward
                if first.get(span, one.outputs_checksum) != one.outputs_checksum:
                    return False
        return True


def _sites(record: RankRecord) -> set[ForwardSite]:
    """The places from which a rank evaluated a model.

    A place whose passes all served training, in at least a third of the steps, is left out.
    """
    counts = Counter(evaluation.site for evaluation in record.evaluations)
    return {
        one.site
        for one in record.evaluations
        if not (one.serves_training and 3 * counts[one.site] >= record.last_step_number)
    }


def _by_place(evaluations: list[Evaluation]) -> dict[object, list[Evaluation]]:
    found: dict[object, list[Evaluation]] = {}
    for evaluation in evaluations:
        found.setdefault((evaluation.site, evaluation.steps), []).append(evaluation)
    return found


def _samples(evaluations: list[Evaluation]) -> Counter[int]:
    return Counter(chain.from_iterable(evaluation.samples for evaluation in evaluations))
