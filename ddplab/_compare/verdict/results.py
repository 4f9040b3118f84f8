"""Decides which of a job's numbers are results, and whether the results agree.

Even in a correct job, most numbers in a log differ between N ranks and one process:

    [pid 4711] batch 4/4 loss 0.412 val_acc 0.87 after 12.5

Only `val_acc` should be equal here. A number that differs is called a *suspect*. We do not judge a
suspect by its name or its unit, because "err 23.90 tok/s 1200" would fool any such rule. Instead,
the driver repeats the distributed run with one thing disturbed, and we see which numbers change:

    The number changes with              So it is                          And a difference is
    the clock and the process id         a duration or the like            harmless
    noise in the evaluation              a result                          a finding
    noise in its own rank's training     that rank's training loss         harmless
    noise in other ranks' training       a reduced training metric         a finding
    the random generators                a random result                   inconclusive

A suspect is set aside only for a reason that we measured. If it is neither set aside nor shown to
be a result, the comparison is inconclusive, and the user settles it by naming the number.
"""

import math
import re
import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import median

import numpy as np

from ddplab._compare import differences
from ddplab._compare.records import Evaluation, Influence, Probe, RankRecord, Rerun, Writer
from ddplab._compare.verdict import evidence, expected
from ddplab._compare.verdict.evaluations import Evaluations
from ddplab._compare.verdict.numbers import Number, Statement, counterparts, numbers_in
from ddplab._compare.verdict.runs import FinishedRun, Inconclusive, RunPair
from ddplab._trace import words
from ddplab._trace.findings import Finding

# Once the tape has ended, the two runs drift apart by rounding. A number may then differ by this
# share of its value, or by `_DRIFT_FACTOR` times the measured drift of the weights if that is more.
_MIN_DRIFT = 1e-3
_DRIFT_FACTOR = 30
# A probe runs until it has seen this many values of each series. One value could stay the same by
# chance, as an accuracy does when the noise turns as many answers right as wrong.
_VALUES_TO_PROBE = 3
_PASSED_ON = "each rank writes them to a file of its own, which the job then reads"


@dataclass(frozen=True)
class Selection:
    """The user's choice of numbers: `--metric` and `--ignore-metric`."""

    metrics: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    def includes(self, number: Number) -> bool:
        is_named = not self.metrics or any(map(number.is_called, self.metrics))
        return is_named and not any(map(number.is_called, self.ignored))


class ResultCheck:
    """Narrows down the suspects as the probes come in. `driver.py` makes those probes."""

    def __init__(self, pair: RunPair, selection: Selection) -> None:
        self._pair, self._selection = pair, selection
        self._numbers, self._references = numbers_in(pair.distributed), numbers_in(pair.reference)
        self._counterparts = counterparts(self._numbers, self._references)
        self._evaluations = Evaluations(pair)
        self._drift = _MIN_DRIFT
        # For each kind of probe, these hold the series that it saw, and those that it changed.
        self._seen: dict[Influence, set[object]] = {}
        self._changed: dict[Influence, set[object]] = defaultdict(set)
        self._is_evaluation_repeatable = self._is_training_repeatable = True
        # A collective in the model or the loss makes even a rank's own loss depend on other ranks.
        self._are_losses_mixed = False
        self._set_aside: dict[str, list[Number]] = {}  # The key is the reason for the report.
        self._agreeing: list[Number] = []
        self.suspects: list[Number] = []
        for number in filter(selection.includes, self._numbers.values()):
            if number.output.writer in pair.parts_in_files:
                if not number.is_words:
                    self._set_aside.setdefault(_PASSED_ON, []).append(number)
                continue
            other = self._counterparts.get(number)
            is_equal = other is not None and not self._difference(number, other)
            (self._agreeing if is_equal else self.suspects).append(number)
        self.suspects.sort(
            key=lambda number: (number.rank > 0, number.is_words, number.output.steps)
        )
        self._progress = self._statements_about_progress()
        self._shares_of_a_total = self._find_shares_of_a_total()
        self._writers_of_shards = self._find_writers_of_shards()
        steps = pair.distributed.rank0.step_calls
        self._during_training = {key.statement for _, key in self._numbers if key.steps < steps}
        self._narrow_down()

    # Which probes are needed

    @property
    def needs_machine_probe(self) -> bool:
        """A short number such as "0.1" may be a duration, even if both runs happen to print it."""
        is_short = all(n.digits < 3 for n in self._agreeing if self._evaluations.precede(n))
        return bool(self.suspects) or (self.needs_evaluation_probe and is_short)

    @property
    def needs_evaluation_probe(self) -> bool:
        is_open = self._unreported() or any(map(self._evaluations.precede, self._unexplained()))
        return bool(is_open)

    @property
    def needs_training_probe(self) -> bool:
        is_open = any(number.output.backwards for number in self._unexplained())
        return is_open and self._pair.pins_weights

    @property
    def needs_others_training_probe(self) -> bool:
        """Without a collective, a number cannot depend on another rank's training passes."""
        is_open = any(n.output.backwards and n.output.reductions for n in self._unexplained())
        return is_open and self._pair.pins_weights

    @property
    def needs_chance_probe(self) -> bool:
        return bool(self._pair.unshared_generators) and self.first_wrong is not None

    @property
    def may_have_drifted(self) -> bool:
        return any(map(self._has_drifted, self.suspects))

    def lacks_values_from(self, influence: Influence) -> bool:
        seen = self._seen[influence]
        return any(n.series not in seen for n in self.suspects if n in self._counterparts)

    def probe(self, influence: Influence, attempt: int = 0) -> Rerun:
        """What a probe is to do. A second attempt has other noise, and runs to the end."""
        steps: dict[object, list[int]] = defaultdict(list)
        for number in self.suspects:
            steps[number.series].append(number.output.steps)
        needed = [some[:_VALUES_TO_PROBE][-1] for some in steps.values()]
        needed += [evaluation.steps for evaluation in self._unreported()]
        pair, sites = self._pair, self._evaluations.sites
        probe = Probe(influence, sites, pair.pins_weights, attempt, pair.unshared_generators)
        return Rerun(probe, stop_after=None if attempt else max(needed, default=None))

    # What the probes have shown

    def learn(self, rerun: Rerun, run: FinishedRun) -> None:
        assert rerun.probe
        influence, last_step = rerun.probe.influence, rerun.stop_after
        seen = self._seen.setdefault(influence, set())
        for place, probed in numbers_in(run).items():
            number = self._numbers.get(place)
            if not number or (last_step is not None and probed.output.steps > last_step):
                continue
            # A job with a time limit skips work when its clock jumps, and that proves nothing.
            if influence != "machine" or probed.output.forwards == number.output.forwards:
                seen.add(number.series)
                if self._has_changed(number, probed):
                    self._changed[influence] |= {number.series, number.series[:2]}
        if influence == "machine":
            self._is_evaluation_repeatable &= self._evaluations.are_repeated_in(run)
            self._is_training_repeatable &= _has_same_losses(self._pair.distributed, run, rank=0)
        elif influence in ("rank 0's training", "others' training"):
            undisturbed = int(influence == "rank 0's training")
            self._are_losses_mixed |= not _has_same_losses(self._pair.distributed, run, undisturbed)
        self._narrow_down()

    def allow_for_drift(self, rerun: FinishedRun) -> None:
        """`rerun` is the reference run again, with a rounding error added to each untaped step."""
        weights = self._pair.reference.rank0.final_weights, rerun.rank0.final_weights
        if len(weights[0]) == len(weights[1]) and any(weights[0]):
            drift = math.dist(*weights) / math.hypot(*weights[0])
            self._drift = max(_MIN_DRIFT, _DRIFT_FACTOR * drift)
        for number in [n for n in self.suspects if n in self._counterparts]:
            if not self._difference(number, self._counterparts[number]):
                self.suspects.remove(number)
                self._agreeing.append(number)
        self._narrow_down()

    def _depends_on(self, number: Number, influence: Influence) -> bool:
        changed = self._changed
        if number.series in changed[influence]:
            return True
        # If nothing changed this value, go by the other values from the same statement.
        is_unmoved = not any(number.series in series for series in changed.values())
        return influence != "machine" and is_unmoved and number.series[:2] in changed[influence]

    def _is_evaluated(self, number: Number) -> bool:
        return self._depends_on(number, "evaluation") and not self._depends_on(number, "machine")

    def _training_probes(self, number: Number) -> tuple[Influence, Influence]:
        """The probe that disturbs this number's own rank, and the probe that disturbs another."""
        probes: tuple[Influence, Influence] = "rank 0's training", "others' training"
        return (probes[1], probes[0]) if number.rank else probes

    def _unexplained(self) -> list[Number]:
        return [number for number in self.suspects if not self._is_evaluated(number)]

    def _unreported(self) -> list[Evaluation]:
        """The evaluations that the ranks shared, and after which no result has been compared."""
        if self._selection.metrics:
            return []
        results = filter(self._is_evaluated, (*self._agreeing, *self.suspects))
        last = max((number.output.forwards for number in results), default=0)
        return [one for one in self._evaluations.shared if one.first_forward > last]

    # Setting suspects aside

    def _narrow_down(self) -> None:
        self._results = [number for number in self._agreeing if self._is_evaluated(number)]
        self._last_results = {n.key.statement[:2]: n.output.forwards for n in self._results}
        self._per_rank_lines = {
            number.key.statement[:2]
            for number in self.suspects
            if self._names_its_rank(number) and self._global_version(number)
        }
        suspects, self.suspects = self.suspects, []
        for number in suspects:
            if reason := self._why_harmless(number):
                if not number.is_words:  # Most words that differ are paths and names of ranks.
                    self._set_aside.setdefault(reason, []).append(number)
            else:
                self.suspects.append(number)

    def _why_harmless(self, number: Number) -> str:
        """Why this number may differ even in a correct job, or "" if we know no reason yet."""
        pair, other = self._pair, self._counterparts.get(number)
        follows_evaluation = self._evaluations.precede(number)
        if self._evaluations.is_trial_before(number):
            return "they come from a short trial evaluation before the training"
        if self._depends_on(number, "machine"):
            # If the model gave other outputs in that probe, then a result has changed too.
            is_sure = self._is_evaluation_repeatable or not follows_evaluation
            is_sure &= self._is_training_repeatable or not evidence.source_of(pair, number)
            return "they change from run to run, as times do" if is_sure else ""
        if number.key.statement in self._progress and self._has_final_result(number):
            return "they show the progress of an evaluation whose final result agrees"
        if number.key.statement[:2] in self._per_rank_lines:
            return "they are one rank's share of a result that agrees"
        if number.is_words:
            is_open = follows_evaluation and "evaluation" not in self._seen
            return "" if is_open or self._is_evaluated(number) else "they are no results"
        if self._selection.metrics:
            return ""
        if reason := expected.why_it_differs(pair, number, other):
            return reason
        if follows_evaluation and "evaluation" not in self._seen:
            return ""
        if self._is_evaluated(number):
            return ""
        if other and expected.describes_the_layout(pair, number, other):
            return "they are a batch size, a learning rate or a count of ranks or batches"
        if number.is_whole and other and self._is_own_count(number, other):
            return "they count one rank's batches or samples"
        return self._why_training_may_differ(number, other)

    def _why_training_may_differ(self, number: Number, other: Number | None) -> str:
        pair, (own, others) = self._pair, self._training_probes(number)
        reason = "they come from one rank's own training batches"
        if number.series in self._shares_of_a_total and not pair.has_trained_differently:
            return ""
        if not pair.pins_weights:  # We cannot probe the training, so we go by the number's place.
            is_local = number.output.backwards and not self._may_be_global(number)
            return reason if is_local and number.text else ""
        is_own, is_reduced = self._depends_on(number, own), self._depends_on(number, others)
        if pair.has_trained_differently and (is_own or is_reduced):
            return "they come from training steps that could not be compared"
        is_settled = others in self._seen or not number.output.reductions
        if is_own and is_settled and not is_reduced and not evidence.source_of(pair, number):
            return reason
        if other is None and own in self._seen and is_settled and not is_reduced:
            return "only the ranks reported them, and they do not depend on the model"
        return ""

    def _may_be_global(self, number: Number) -> bool:
        """Whether an evaluation or a collective came between the last training pass and this."""
        output, record = number.output, self._pair.distributed.records[number.rank]
        latest = record.reductions[: output.reductions][-1:]
        has_reduced = any(reduction.forwards == output.forwards for reduction in latest)
        return has_reduced or self._evaluations.came_just_before(number)

    def _is_own_count(self, number: Number, other: Number) -> bool:
        """Whether a whole number counts a rank's own work, and is not meant as a total."""
        if evidence.source_of(self._pair, number):
            return False
        if number.output.backwards and not self._may_be_global(number):
            return number.key.statement in self._during_training
        total = sum(one.scalar for one in self._on_all_ranks(number))
        return self._names_its_rank(number) and 0 <= total - other.scalar < self._pair.world_size

    def _statements_about_progress(self) -> set[Statement]:
        """The statements that reported a number while an evaluation was still going on."""
        return {
            number.key.statement
            for numbers, is_reference in ((self._numbers, False), (self._references, True))
            for number in numbers.values()
            if self._evaluations.were_under_way_at(number, is_reference=is_reference)
        }

    def _find_shares_of_a_total(self) -> set[object]:
        """The series whose values on N ranks are all about 1/N of those on one process.

        A rank's own mean loss is sometimes above the mean of all ranks, and sometimes below. If it
        is always about half on two ranks, one rank's sum may have been divided by a global count.
        """
        ratios: dict[object, list[float]] = defaultdict(list)
        for number, other in self._counterparts.items():
            if not (number.rank or number.is_whole or number.is_words) and other.scalar:
                ratios[number.series].append(self._pair.world_size * number.scalar / other.scalar)
        return {
            series
            for series, some in ratios.items()
            if 0.7 < median(some) < 1.3 and all(0.4 < ratio < 1.6 for ratio in some)
        }

    def _find_writers_of_shards(self) -> set[Writer | None]:
        """The lines at which several ranks each write fewer numbers than one process does."""
        counts = Counter((n.output.writer, n.rank) for n in self._numbers.values())
        whole = Counter(n.output.writer for n in self._references.values() if n.output.writer)
        return {w for w, total in whole.items() if all(0 < counts[w, r] < total for r in (0, 1))}

    def _has_final_result(self, number: Number) -> bool:
        """Whether another line reports a result that agrees, once the evaluation has gone on."""
        return any(
            line != number.key.statement[:2] and forwards >= number.output.forwards
            for line, forwards in self._last_results.items()
        )

    def _on_all_ranks(self, number: Number) -> list[Number]:
        ranks = range(self._pair.world_size)
        return [one for rank in ranks if (one := self._numbers.get((rank, number.key)))]

    def _names_its_rank(self, number: Number) -> bool:
        """Whether each rank reports this number with its own rank, in the line or the file name."""
        every = self._on_all_ranks(number)
        wholes = [
            re.findall(r"(?<![\d.])\d+(?!\.?\d)", f"{one.output.destination} {one.output.text}")
            for one in every
        ]
        ranks = [one.rank for one in every]
        columns = zip(*wholes, strict=False)
        return len(every) > 1 and any(list(map(int, column)) == ranks for column in columns)

    def _global_version(self, number: Number) -> Number | None:
        """A result that agrees, and that has the same value as this number on one process.

        On one process, a rank's own accuracy is also the accuracy over all the samples.
        """
        if not (other := self._counterparts.get(number)) or other.digits < 2:
            return None
        for result in self._results:
            twin = self._counterparts[result]
            is_other = result.key.statement != number.key.statement and twin.digits >= 2
            if is_other and self._evaluations.was_reduced_by(result, evaluated_before=number):
                pairs = (
                    (a, s * b.scalar) for a, b in ((twin, other), (other, twin)) for s in (1, 100)
                )
                if any(one.shows(value) for one, value in pairs):
                    return result
        return None

    # The verdict

    @property
    def first_wrong(self) -> Number | None:
        """The first suspect that is certainly a wrong result. Final results come before others."""
        wrong = (number for number in self.suspects if not self._why_in_doubt(number))
        return min(wrong, key=lambda n: n.key.statement in self._progress, default=None)

    def is_right_in(self, number: Number, rerun: FinishedRun) -> bool:
        other = counterparts(self._numbers, numbers_in(rerun)).get(number)
        return other is not None and not self._difference(number, other)

    def finding(self) -> Finding | None:
        """The finding about the first wrong result. Raises Inconclusive if any doubt is left."""
        pair = self._pair
        if number := self.first_wrong:
            other = self._counterparts[number]
            difference, every = self._difference(number, other), self._on_all_ranks(number)
            latest = self._evaluations.coverages_before(number)
            finding = evidence.wrong_result(pair, every, number, other, difference, latest)
            wrong = {str(one): None for one in self.suspects if not self._why_in_doubt(one)}
            if names := [name for name in wrong if name != str(number)]:
                finding.evidence.append(f"Also different: {words.first_few(names, 4)}.")
            return finding
        pair.results_compared = self._names_of_agreeing_results()
        pair.notes += self._notes()
        if missed := self._evaluations.missed_samples():
            if not self._selection.metrics:
                return missed
            pair.notes.append(f"{missed.message} With --metric, that alone is not a finding.")
        if reason := self._why_inconclusive():
            raise Inconclusive(reason)
        return None

    def _why_in_doubt(self, number: Number) -> str:
        """Why we cannot be sure that this suspect is a wrong result, or "" if we are sure."""
        pair, other = self._pair, self._counterparts.get(number)
        if other is None:
            return "The one-process run reported no such number."
        if self._depends_on(number, "machine"):
            return "When the ranks ran again, they did not give the same number."
        if number.series not in self._seen["machine"]:
            return "When the ranks ran again with other clocks, they did not get to that number."
        is_reduced = self._depends_on(number, self._training_probes(number)[1])
        if self._depends_on(number, "chance") and not is_reduced:
            return "It depends on random numbers that the two runs do not share."
        if self._is_off_by_one_digit(number, other):
            return "That may be rounding, so report the number with more digits."
        if self._selection.metrics:
            return ""
        if number.output.writer in pair.exchanges_by_file:
            return "Every rank writes to that file, so the number may be meant as one rank's part."
        if number.output.writer in self._writers_of_shards:
            return "Each rank writes fewer numbers there than one process, so it may write a part."
        if number.is_words and not self._evaluations.was_reduced_by(number, number):
            return "That text may be meant as an example from one rank's samples."
        if self._is_evaluated(number):
            twin = self._global_version(number)
            is_beside = twin is not None and twin.output.destination == number.output.destination
            has_other = self._results and all(r.output is not number.output for r in self._results)
            if is_beside or (self._names_its_rank(number) and has_other):
                return "Another result agrees, so this one may be meant as one rank's own value."
            return ""
        if is_reduced and pair.alignment.micro_batches > 1:
            return "It comes from the training, where the runs accumulate other numbers of batches."
        if evidence.comes_from_a_collective(pair, number) or not number.text:
            return ""
        has_no_model = not any(record.forwards for record in pair.all_records)
        if (is_reduced and not self._are_losses_mixed) or (has_no_model and not number.is_whole):
            return ""
        if number.series in self._shares_of_a_total:
            return (
                f"Each time, that is about 1/{pair.world_size} of the value on one process, as it "
                "would be if one rank's sum were divided by a count over all ranks."
            )
        return "ddplab cannot tell whether that number is a result."

    def _is_off_by_one_digit(self, number: Number, other: Number) -> bool:
        """Whether only this value of its series differs, and only by 1 in its last decimal."""
        if number.is_whole or not number.text or number.digits >= 4:
            return False
        if any(coverage.is_wrong for coverage in self._evaluations.coverages_before(number)):
            return False
        is_alone = sum(one.series == number.series for one in self.suspects) == 1
        unit = min(number.last_digit, other.last_digit)
        return is_alone and abs(number.value - other.value) <= 1.01 * unit

    def _why_inconclusive(self) -> str:
        if self.suspects:
            number = self.suspects[0]
            other = self._counterparts.get(number)
            return (
                f"{evidence.contrast(number, other)} {self._why_in_doubt(number)} {_advice(number)}"
            )
        if missing := self._missing_result():
            return (
                f"the one-process run reported {missing}{words.at_line(missing.output.stack)} more "
                f"often than the ranks did. {_advice(missing)}"
            )
        for name in self._selection.metrics:
            if not any(number.is_called(name) for number in self._agreeing):
                known = dict.fromkeys(str(n) for n in self._numbers.values() if n.name)
                return (
                    f"ddplab could compare no number called `{name}`. The job reported "
                    f"{words.first_few(list(known), 12) or 'no number with a name'}."
                )
        if unreported := self._unreported():
            return (
                f"the ranks evaluated the model{words.at_line(unreported[0].site.stack)}, but "
                "ddplab found no result of that evaluation to compare. Print or log the result. If "
                "the job has only other results that matter, name them with `--metric`."
            )
        return ""

    def _missing_result(self) -> Number | None:
        """A value that only the reference run has, from a line that reports results."""
        paired = set(self._counterparts.values())
        lines = {
            n.key.statement[:3] for n in self._results if n.key.statement not in self._progress
        }
        unpaired = (number for number in self._references.values() if number not in paired)
        chosen = filter(self._selection.includes, unpaired)
        return next((number for number in chosen if number.key.statement[:3] in lines), None)

    def _names_of_agreeing_results(self) -> list[str]:
        has_no_model = not any(record.forwards for record in self._pair.all_records)

        def is_a_result(number: Number) -> bool:
            if self._depends_on(number, "machine"):
                return False
            if number.is_words:
                return self._is_evaluated(number)
            if self._selection.metrics or self._is_evaluated(number):
                return True
            # The noise in the evaluation left this number as it was, so it may be a mere setting.
            if number.text and number.series in self._seen.get("evaluation", ()):
                return not number.is_whole and bool(evidence.source_of(self._pair, number))
            if number.is_whole and number.text:
                return has_no_model and bool(evidence.source_of(self._pair, number))
            if expected.describes_the_layout(self._pair, number, self._counterparts[number]):
                return False
            is_measured = number.output.forwards > 0 and self._may_be_global(number)
            return not number.text or has_no_model or is_measured

        last = {number.key.statement: number for number in self._agreeing}.values()
        names = (f"`{n.name}`" if n.name else str(n) for n in filter(is_a_result, last))
        differing = {f"`{number.name}`" for number in self.suspects}
        return [name for name in dict.fromkeys(names) if name not in differing]

    def _notes(self) -> list[str]:
        """Notes for the report that say which numbers were set aside, and why."""
        notes = []
        for reason, numbers in self._set_aside.items():
            # A job may call both its training loss and its validation loss just `loss`.
            listed = (
                f"other values of {one}" if str(one) in self._pair.results_compared else str(one)
                for one in numbers
            )
            names = words.first_few(list(dict.fromkeys(listed)), 4)
            notes.append(f"these numbers were not compared, because {reason}: {names}.")
        if ignored := self._selection.ignored:
            names = words.listing([f"`{name}`" for name in ignored])
            notes.append(f"as you asked, ddplab did not compare {names}.")
        return notes + _notes_on_unread_output(self._pair.distributed.rank0)

    # Comparing two values

    def _has_drifted(self, number: Number) -> bool:
        """Whether the runs' weights were free to drift apart before this number.

        That is so after the tape's end. It is also so if the job trains without a torch optimizer,
        which shows as many backward passes without any step.
        """
        output = number.output
        has_no_optimizer = not output.steps and output.backwards > 8
        return output.steps > self._pair.replayed_steps or has_no_optimizer

    def _has_changed(self, number: Number, probed: Number) -> bool:
        # Whole numbers are compared exactly. With a tolerance, two process ids could seem equal.
        if number.is_whole:
            return bool(number.value != probed.value)
        return bool(self._difference(number, probed, tolerance=1e-6))

    def _difference(self, number: Number, other: Number, tolerance: float | None = None) -> str:
        """Describe how two numbers differ, or return "" if rounding explains the difference."""
        has_drifted = tolerance is None and self._has_drifted(number)
        tolerance = tolerance or max(self._pair.thresholds.number_gap, has_drifted * self._drift)
        if number.is_words or other.is_words:
            return "" if number.value == other.value else "other words"
        if number.is_returned:
            allowed = differences.Tolerance(
                tolerance, 1e-6, allows_for_rounding=True, counts_are_exact=not has_drifted
            )
            try:
                found = differences.differences(number.value, other.value, allowed, number.name)
                return next(found, "")
            except Exception as error:  # The result's class can define an == that raises anything.
                raise Inconclusive(f"== on {number.name} raises {type(error).__name__}.") from None
        values = number.value, other.value
        # A tiny difference can flip the last digit. With fewer than 4 digits, that is very rare.
        unit = min(number.last_digit, other.last_digit)
        margin = 1.01 * unit if tolerance > 1e-6 and (number.digits >= 4 or has_drifted) else 0
        if all(map(float.is_integer, values)) and abs(number.value) <= 2**24 and not has_drifted:
            tolerance = margin = 0  # These are counts.
        is_close = math.isclose(*values, rel_tol=tolerance, abs_tol=margin + 1e-7)
        return "" if is_close or np.isnan(values).all() else f"{number.text}, not {other.text}"


def _has_same_losses(run: FinishedRun, rerun: FinishedRun, rank: int) -> bool:
    """Whether a rank's training losses were the same, for as long as the rerun lasted."""
    pairs = zip(run.records[rank].losses, rerun.records[rank].losses, strict=False)
    return not any(abs(first - second) > 1e-5 * abs(first) for first, second in pairs)


def _advice(number: Number) -> str:
    if not number.name:
        return "Put a name before that number, so that you can pass it to `--ignore-metric`."
    name = shlex.quote(number.name)
    return (
        f"If it is a result that must agree, pass `--metric {name}`. If it differs by design, pass "
        f"`--ignore-metric {name}`."
    )


def _notes_on_unread_output(record: RankRecord) -> list[str]:
    notes = []
    if record.lines_left_out:
        lines = words.plural(record.lines_left_out, "line")
        notes.append(f"the job's output was too long, so ddplab did not read all of {lines}.")
    if files := list(dict.fromkeys(record.large_files)):
        notes.append(f"ddplab did not read {words.first_few(files, 3)}, which is over 1 MB.")
    return notes
