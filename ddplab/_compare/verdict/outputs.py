"""Compares the numbers that the job printed or returned in the two runs.

Even in a correct job, most numbers in a log differ between N ranks and one process:

    [pid 4711] epoch 3 loss 0.412 val_acc 0.87 after 12.5

Only `val_acc` should be equal here. The process id and the duration change in every run, and `loss`
comes from one rank's share of the batch. So the numbers are sorted out in two stages.

First, heuristics excuse a number by its label, its unit or its value. The numbers that still differ
are called *suspects*. Second, the driver reruns the job on one process with something changed, such
as the clock. A suspect that changes too must depend on that change, and is excused. Any suspect
that is left becomes a finding.
"""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np

from ddplab._compare import differences
from ddplab._compare.records import DistortedClocks, PrintedLine, RankRecord, Rerun
from ddplab._compare.verdict import messages
from ddplab._compare.verdict.runs import FinishedRun, Inconclusive, RunPair
from ddplab._compare.verdict.training import DifferingBuffers
from ddplab._trace import words
from ddplab._trace.findings import KIND, Finding, Site

_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?(?:e[-+]?\d+)?(?!\.?\d)"
    r"|(?:nan|inf)\b)",
    re.IGNORECASE,
)
_LABEL = re.compile(r"[^\W\d][\w/@.-]*")  # The last such word before a number is taken as its name.
# These contain digits but are not results: terminal colour codes, dates, times of day, and the
# grad_fn in a printed tensor.
_NOT_A_RESULT = re.compile(
    r"\x1b\[[0-9;]*m|\d{4}-\d\d-\d\d|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|, grad_fn=<\w+>"
)
# A number describes the machine and not the model if one of these units follows it, as in "3.2 s",
# or if it has one of these labels, as in "elapsed 3.2".
_MACHINE_UNIT = re.compile(
    r"\s?([mµun]?s|secs?|seconds?|minutes?|[\w.]*/(s|sec|second)|[KMG]i?B)\b"
)
_MACHINE_LABEL = re.compile(r"(^|[\W_])(time|elapsed|took|eta|pid|runtime|per_second)$", re.I)
_LEARNING_RATE_LABEL = re.compile(r"(^|[\W_])(lr|rate)\b", re.IGNORECASE)
_SECONDS_IN_A_DAY = 86_400

# Once the tape has ended, the two runs drift apart by rounding. A number may then differ by this
# share of its value, or by `_DRIFT_FACTOR` times the measured drift of the weights if that is more.
_MIN_DRIFT = 1e-3
_DRIFT_FACTOR = 30
_MAX_LOSSES = 100_000  # We recognise a printed mean of at most this many training losses.
_COUNTS = "because they are whole numbers that scale with the world size"


@dataclass
class Number:
    """A number that the job printed, or one part of the value that the job returned."""

    label: str
    value: Any  # A printed number is a float. A returned one can be a tensor, or anything else.
    line: PrintedLine
    rank: int
    text: str = ""  # This is the number as it was printed. It is empty for a returned value.
    series: object = None  # Numbers share a series if one print statement put them in one position.
    is_per_rank: bool = False  # Another rank printed the same line with a different value here.

    @property
    def last_digit(self) -> float:
        """The unit of the last printed digit: 0.01 for "3.14", but 0 for a whole number."""
        exponent = Decimal(self.text.replace(",", "") or "nan").as_tuple().exponent
        return 10.0**exponent if isinstance(exponent, int) and not self.is_whole else 0.0

    @property
    def is_whole(self) -> bool:
        return self.text.lstrip("+-").replace(",", "").isdecimal()

    @property
    def looks_like_a_count(self) -> bool:
        """Whether it was printed like "50001", or like the floats "50001." and "50001.0"."""
        return self.is_whole or (self.text.endswith((".", ".0")) and self.value <= 2**24)


Numbers = dict[object, Number]  # The same number has the same key in every run of the job.


def numbers_in(run: FinishedRun) -> Numbers:
    """All the numbers that a run printed or returned.

    If several ranks print the same line, its numbers are taken from the lowest of those ranks.
    """
    found: Numbers = {}
    for rank, record in enumerate(run.records):
        for key, number in _printed_numbers(record.printed, rank):
            first = found.setdefault(key, number)
            first.is_per_rank |= first.text != number.text
    if run.result is not None and (ending := run.rank0.ending):
        ending.stack = run.return_stack
        found |= {
            path: Number(path, leaf, ending, 0) for path, leaf in differences.leaves(run.result)
        }
    return found


def _printed_numbers(lines: list[PrintedLine], rank: int) -> Iterator[tuple[object, Number]]:
    """The numbers in one rank's output, each with a key that finds the same number in another run.

    Lines are grouped by their template, and by the number of optimizer steps before them. A key
    holds the group, the line's position in the group, and the number's position in the line. It
    also holds the size of the group. So lines that are printed for each batch are not matched if
    the two runs have different numbers of batches.
    """
    texts = [_NOT_A_RESULT.sub("", line.text) for line in lines]
    groups = [(_template(text, line), line.steps) for text, line in zip(texts, lines, strict=True)]
    sizes, so_far = Counter(groups), Counter[object]()
    for line, text, group in zip(lines, texts, groups, strict=True):
        so_far[group] += 1
        label, end = "", 0
        for position, match in enumerate(_NUMBER.finditer(text)):
            label = [label, *_LABEL.findall(text[end : match.start()])][-1].rstrip(".")
            end = match.end()
            value = float(match[0].replace(",", ""))
            is_a_timestamp = abs(value - time.time()) < _SECONDS_IN_A_DAY
            if is_a_timestamp or _MACHINE_UNIT.match(text, end) or _MACHINE_LABEL.search(label):
                continue
            key = group, so_far[group], sizes[group], position
            yield key, Number(label, value, line, rank, match[0], (group[0], line.stack, position))


def _template(text: str, line: PrintedLine) -> object:
    """A line without its numbers and spaces: "[GPU1] loss 0.25" becomes "[GPU]loss#".

    Lines without any words all look alike, so their template includes where they were printed.
    """
    template = re.sub(r"[\s\d]", "", _NUMBER.sub("#", text))
    return template if _LABEL.search(template) else (template, line.stack[:1])


class OutputCheck:
    """Narrows down the numbers that differ between the two runs, as reruns come in.

    `suspects` holds the numbers that differ and have no harmless explanation so far. `driver.py`
    makes reruns while there are suspects, and reports the first suspect that is left at the end.
    """

    def __init__(self, pair: RunPair) -> None:
        self._pair, self._replayed_steps = pair, pair.replayed_steps
        self._tolerance = pair.thresholds.number_gap
        self._distributed = numbers_in(pair.distributed)
        self._reference = numbers_in(pair.reference)
        self._excused: dict[str, list[Number]] = {}  # The key is the reason that the report gives.
        self._drift = _MIN_DRIFT
        self.suspects = self._find_suspects()

    # The reruns that test the suspects

    def rerun_with_noise(self) -> Rerun | None:
        """A rerun that adds noise in every training pass, or None if that would prove nothing.

        The noise must not reach an evaluation. That is certain only if every step's weights are
        overwritten from the tape, and if training does not change any buffers.
        """
        record = self._pair.reference.rank0
        if not 0 < record.step_calls == self._replayed_steps or record.has_changing_buffers:
            return None
        return replace(self._basic_rerun(), noisy_forwards=frozenset(record.trained_forwards))

    def rerun_with_rounding(self) -> Rerun:
        """A rerun that measures how far rounding errors move the weights after the tape's end."""
        return replace(self._basic_rerun(), adds_rounding_error=True)

    def _basic_rerun(self) -> Rerun:
        # If the runs ended in different random states, a suspect may simply be a random number.
        states = {record.random_state for record in self._pair.all_records}
        last = max(number.line.steps for number in self.suspects.values())
        # Stop after the last suspect, unless we need the final weights to measure the drift.
        stop_after = last if last <= self._replayed_steps else None
        return Rerun(shifts_random_state=len(states) > 1, stop_after=stop_after)

    def jumping_clocks(self) -> DistortedClocks:
        """Clocks under which a printed duration must change, however busy the machine is.

        They jump by more than a whole run took, before the first step and around each suspect.
        """
        jump = 2 * max(self._pair.distributed.rank0.seconds, self._pair.reference.rank0.seconds)
        steps = {number.line.steps - back for number in self.suspects.values() for back in (0, 1)}
        return DistortedClocks(jump, frozenset({0, *steps}))

    def numbers_despite_jumps(self, rerun: FinishedRun) -> Numbers:
        """The rerun's numbers, without those for which a clock jump made the job skip some work."""
        numbers = numbers_in(rerun)
        if not rerun.rank0.saw_clock_jump:
            return numbers
        return {
            key: number
            for key, number in numbers.items()
            if key in self._reference and self._reference[key].line.forwards == number.line.forwards
        }

    # What the reruns show

    def drop_changed_by_noise(self, rerun: Numbers) -> bool:
        """Excuse suspects that the noise changed. Returns True if a changed one was kept.

        A training metric that was reduced over all ranks changes with the noise too, but it should
        still equal the reference run's value. Such a suspect is kept, and needs another rerun.
        """
        changed = [key for key in self.suspects if self._has_changed(key, rerun)]
        for key in changed:
            if not self._is_reduced_from_training(key, rerun):
                reason = (
                    "because they depend on one rank's training batches, on a clock or on chance"
                )
                self._excuse(reason, self.suspects.pop(key))
        return any(key in self.suspects for key in changed)

    def drop_not_repeated(self, rerun: FinishedRun, numbers: Numbers) -> None:
        """Excuse the suspects that one process does not repeat, or that drift can explain."""
        drift = _distance(self._pair.reference.rank0.final_weights, rerun.rank0.final_weights)
        self._drift = max(_MIN_DRIFT, _DRIFT_FACTOR * drift)
        for key, number in list(self.suspects.items()):
            if self._has_changed(key, numbers):
                reason = "because they change when the one-process run is repeated"
            elif not self._difference(number, self._reference[key]):
                reason = "because rounding during training could explain the difference"
            else:
                continue
            self._excuse(reason, self.suspects.pop(key))

    # The result

    @property
    def steps_before_first_suspect(self) -> int:
        return next(iter(self.suspects.values())).line.steps

    def blame_buffers_or_number(self, buffers: DifferingBuffers, rerun: FinishedRun) -> Finding:
        """`rerun` was given rank 0's buffers. If that put the number right, blame the buffers."""
        (key, number), numbers = next(iter(self.suspects.items())), numbers_in(rerun)
        if key in numbers and not self._difference(number, numbers[key]):
            return messages.buffers(self._pair, *buffers, _name(number))
        return self.finding()

    def finding(self) -> Finding:
        """Report the first suspect that is left, with the most likely reason for the difference."""
        key, number = next(iter(self.suspects.items()))
        pair, line, reference = self._pair, number.line, self._reference[key]
        if number.text:
            values = (
                f"{_name(number)} is {number.text} {pair.on_ranks} and {reference.text} on one "
                "process"
            )
        else:
            values = f"{pair.on_ranks}, the {self._difference(number, reference)} as on one process"
        is_replayed = line.steps <= self._replayed_steps
        lead = "training agrees, but " if pair.steps_compared and is_replayed else ""
        fix = (
            "check that each sample counts once in this number, and leave out the sampler's "
            "padding. Reduce the sums and the counts over all ranks, and divide afterwards. Or "
            "gather the scores."
        )
        if not is_replayed:
            why = (
                "The gradients before this point were not compared, so the training may differ too."
            )
            fix = "check what each rank does to its own shard of the weights, such as clipping. "
            fix += "Then check how this number is reduced."
        elif number.is_per_rank:
            why = (
                "Each rank has a different value here, so none of those values covers all the "
                "samples."
            )
        elif self._was_reduced(number):
            why = (
                "This number is the result of a reduction or gather, so check what the ranks put "
                "into that call."
            )
        elif line.reductions_checksum is None:
            why = (
                "No reduction or gather came before this number, so it may cover only one rank's "
                "shard."
            )
        else:  # The reduction may have been a framework's, and unrelated to this number.
            why = (
                "A reduction or gather came before this number, so check what the ranks put into "
                "that call. If that call "
            )
            why += "was for something else, this number may cover only one rank's shard."
        names = dict.fromkeys(map(_name, self.suspects.values()))
        if others := [name for name in names if name != _name(number)]:
            why += f" Also different: {words.first_few(others, 4)}."
        steps = pair.reference.rank0.steps[: line.steps]
        site = Site([number.rank], None, list(line.stack), "printed" if number.text else "returned")
        message = f"{lead}{values}{words.at_line(line.stack)}."
        step = steps[-1].number if len(steps) == line.steps > 0 else line.steps or None
        return Finding(KIND, message, fix, [site], why, stage="output", step=step)

    def notes(self) -> list[str]:
        """Notes for the report that say which numbers were excused, and why."""
        notes = []
        for reason, listed in self._excused.items():
            names = list(dict.fromkeys(_name(number) for number in listed))
            if reason == _COUNTS:  # The word before a count is seldom its name, so show the value.
                names = list(dict.fromkeys(n.text or n.label for n in listed))
            notes.append(f"these numbers were not compared, {reason}: {words.first_few(names, 4)}.")
        if count := self._pair.distributed.rank0.lines_left_out:
            notes.append(
                f"ddplab did not read {words.plural(count, 'line')} from the middle of the log."
            )
        return notes

    # The heuristics

    def _find_suspects(self) -> Numbers:
        """The numbers that differ between the runs, and that no heuristic can excuse."""
        suspects: Numbers = {}
        agreed_at = set()
        for key, number in self._distributed.items():
            reference, may_be_global = self._reference.get(key), self._may_be_global(number)
            if reference is None:
                if may_be_global and not number.is_whole and number.text:
                    self._excuse("because the one-process run printed no matching line", number)
                elif not number.text:
                    self._excuse("because the one-process run returned no matching value", number)
            elif not self._difference(number, reference):
                if may_be_global and not number.is_whole:
                    self._pair.numbers_compared += 1
                    agreed_at.add(number.line.steps)
            elif reason := self._harmless_cause(number, reference, may_be_global):
                self._excuse(reason, number)
            else:
                suspects[key] = number
        for key, number in list(suspects.items()):
            if number.is_per_rank and number.line.steps in agreed_at:
                self._excuse(
                    "because each rank has its own value, next to a number that does agree",
                    suspects.pop(key),
                )
        if any(number.line.steps > self._replayed_steps for number in suspects.values()):
            # After the tape's end, drift may explain the first value of a series and fail to
            # explain a later value. So every value has to be tested.
            return suspects
        return _first_of_each_series(suspects)

    def _may_be_global(self, number: Number) -> bool:
        """Whether the number could describe the whole dataset or batch, and so should be equal.

        A number that is printed straight after a training step, with no evaluation or reduction in
        between, can only describe one rank's batch.
        """
        line = number.line
        if not number.text or line.has_evaluated or line.reductions_checksum is not None:
            return True
        return not self._pair.distributed.records[number.rank].losses or self._was_reduced(number)

    def _was_reduced(self, number: Number) -> bool:
        """Whether the number equals a recent reduction's result, as a sum or as a mean."""
        # A number with fewer than three significant digits could match by chance.
        if not 0 < 100 * number.last_digit <= abs(number.value):
            return False
        divisors = 1, self._pair.world_size
        values = (value / divisor for value in number.line.reduced_values for divisor in divisors)
        return any(abs(number.value - value) <= 0.51 * number.last_digit for value in values)

    def _harmless_cause(self, number: Number, reference: Number, may_be_global: bool) -> str:
        """Why this number may differ even in a correct job, or "" if we know no reason."""
        pair = self._pair
        if _goes_with_world_size(number, reference, pair.world_size):
            return _COUNTS
        if pair.reference.rank0.has_scaled_rate and _LEARNING_RATE_LABEL.search(number.label):
            return "because they are the learning rate"
        if not may_be_global:
            return "because no evaluation or reduction came before them in their step"
        on_the_rank = _matching_loss_formulas(number, pair.distributed.records[number.rank])
        if not on_the_rank.size:
            return ""
        on_one_process = _matching_loss_formulas(reference, pair.reference.rank0)
        is_own_loss = np.intersect1d(on_the_rank, on_one_process).size
        return "because they are one rank's own training loss" if is_own_loss else ""

    def _has_changed(self, key: object, rerun: Numbers) -> bool:
        """Whether a rerun gave another value for this number than the reference run gave."""
        reference = self._reference[key]
        if key in rerun and not reference.is_whole:
            return bool(self._difference(reference, rerun[key], digits=0))
        # Whole numbers are compared exactly. With a tolerance, two process ids could seem equal.
        return key not in rerun or reference.text != rerun[key].text

    def _is_reduced_from_training(self, key: object, rerun: Numbers) -> bool:
        """Whether a number that changed with the training noise seems to come from a reduction."""
        number, checksum = self._distributed[key], self._reference[key].line.reductions_checksum
        if self._was_reduced(number):
            return True
        if number.line.reductions_checksum is None:
            return False
        return (
            checksum is None or key not in rerun or rerun[key].line.reductions_checksum != checksum
        )

    def _difference(self, number: Number, other: Number, digits: float = 1.01) -> str:
        """Describe how two numbers differ, or return "" if rounding explains the difference.

        Printed numbers may also differ by `digits` units of their last digit, as 0.87 and 0.88 do.
        """
        line, tolerance = number.line, self._tolerance
        # The runs drift apart after the tape's end. They also drift if the job trains without a
        # torch optimizer, which shows as many backward passes without any step.
        has_drifted = line.steps > self._replayed_steps or (not line.steps and line.backwards > 8)
        if has_drifted:
            tolerance = max(tolerance, self._drift)
        if not number.text:
            allowed = differences.Tolerance(
                tolerance, 1e-6, allows_for_rounding=True, counts_are_exact=not has_drifted
            )
            try:
                found = differences.differences(number.value, other.value, allowed, number.label)
                return next(found, "")
            except Exception as error:  # The result's class can define an == that raises anything.
                raise Inconclusive(f"== on {number.label} raises {type(error).__name__}.") from None
        margin = digits * max(number.last_digit, other.last_digit) + 1e-7
        if number.looks_like_a_count and other.looks_like_a_count and not has_drifted:
            tolerance = margin = 0
        is_close = math.isclose(number.value, other.value, rel_tol=tolerance, abs_tol=margin)
        return "" if is_close or number.text == other.text else f"{number.text}, not {other.text}"

    def _excuse(self, reason: str, number: Number) -> None:
        self._excused.setdefault(reason, []).append(number)


def _first_of_each_series(suspects: Numbers) -> Numbers:
    """Keep only the first suspect of each series, such as the first epoch's `val_acc`.

    What a rerun shows about the first value holds for the later ones too, so it can stop early.
    """
    firsts: dict[object, tuple[object, Number]] = {}
    for key, number in suspects.items():
        firsts.setdefault(number.series or key, (key, number))
    return dict(firsts.values())


def _name(number: Number) -> str:
    if number.label and number.label != "tensor":
        return f"`{number.label}`"
    return f"a number{words.at_line(number.line.stack)}"


def _goes_with_world_size(number: Number, reference: Number, size: int) -> bool:
    """Whether two whole numbers look like a rank, the world size, or the length of a shard."""
    if not number.text:
        are_whole = type(number.value) is type(reference.value) is int
        return are_whole and (number.value, reference.value) == (size, 1)
    small, large = sorted([number.value, reference.value])
    are_whole = number.is_whole and reference.is_whole
    return are_whole and (large <= size or abs(large - small * size) < size)


def _matching_loss_formulas(number: Number, record: RankRecord) -> np.ndarray:
    """Find the formulas that give this number when they are applied to a rank's training losses.

    The formulas are the next loss, and the sum and the mean of the last k losses for every k. Each
    is also tried multiplied by the number of accumulated batches. Returns the positions of the
    matching formulas in that list. If both runs' numbers match the same formula, the number is a
    training loss.
    """
    if not (record.losses and isinstance(number.value, float)):
        return np.zeros(0)
    end = number.line.backwards
    sums = np.cumsum(np.asarray(record.losses[max(end - _MAX_LOSSES, 0) : end])[::-1])
    ways = np.concatenate([record.losses[end : end + 1] or [np.nan], sums])
    ways = np.stack([ways, ways / np.arange(len(ways)).clip(1)], axis=1).ravel()
    accumulated = max(round(len(record.losses) / max(record.last_step_number, 1)), 1)
    ways = np.stack([ways, ways * accumulated], axis=1).ravel()
    margin = 0.51 * number.last_digit + 1e-5 * abs(number.value)
    return np.flatnonzero(np.abs(ways - number.value) <= margin)


def _distance(first: list[float], second: list[float]) -> float:
    """The distance between two samples of weights, relative to the norm of the first."""
    if len(first) != len(second) or not any(first):
        return 0.0
    return math.dist(first, second) / math.hypot(*first)
