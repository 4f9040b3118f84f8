"""Which printed and returned numbers should be equal, and whether they are.

Most numbers in a log differ for good reasons: times, counts for each rank, one rank's own training
loss. The plain cases are told by their form or value. For the rest, one process runs again with
something changed, and a number that then changes is known to depend on that.

The numbers in a run's output and result, each under a key that finds it in another run.
"""

import contextlib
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
from ddplab._compare.records import Account, Clocks, Printed, Rerun
from ddplab._compare.verdict import messages, training
from ddplab._compare.verdict.runs import Inconclusive, Pair, Side
from ddplab._trace import words
from ddplab._trace.findings import KIND, Finding, Site

_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?(?:e[-+]?\d+)?(?!\.?\d)"
    r"|(?:nan|inf)\b)",
    re.IGNORECASE,
)
# Colours, dates, times of day, and the grad_fn in a printed tensor.
_NO_RESULT = re.compile(
    r"\x1b\[[0-9;]*m|\d{4}-\d\d-\d\d|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|, grad_fn=<\w+>"
)
_UNIT = re.compile(r"\s?([mµun]?s|secs?|seconds?|minutes?|[\w.]*/(s|sec|second)|[KMG]i?B)\b")
_OF_THE_MACHINE = re.compile(r"(^|[\W_])(time|elapsed|took|eta|pid|runtime|per_second)$", re.I)
_A_DAY = 86_400
_LABEL = re.compile(r"[^\W\d][\w/@.-]*")


@dataclass
class Number:
    label: str
    value: Any  # a float, or a part of the result
    line: Printed
    rank: int
    text: str = ""  # as it was printed
    series: object = None  # the same for what one place prints again and again
    is_per_rank: bool = False  # Another rank printed another value in its place.

    @property
    def last_digit(self) -> float:
        exponent = Decimal(self.text.replace(",", "") or "nan").as_tuple().exponent
        return 10.0**exponent if isinstance(exponent, int) and not self.is_whole else 0.0

    @property
    def is_whole(self) -> bool:
        return self.text.lstrip("+-").replace(",", "").isdecimal()

    @property
    def looks_counted(self) -> bool:
        """Whether it was printed as a count is: 50001, or from a float 50001. or 50001.0."""
        return self.is_whole or (self.text.endswith((".", ".0")) and self.value <= 2**24)


def numbers_in(side: Side) -> dict[object, Number]:
    """Rank 0's, and other ranks' for lines that rank 0 does not print."""
    found: dict[object, Number] = {}
    for rank, account in enumerate(side.accounts):
        for key, number in _printed(account.printed, rank):
            first = found.setdefault(key, number)
            first.is_per_rank |= first.text != number.text
    if side.result is not None and (ending := side.first.ending):
        ending.stack = side.returned_at
        found |= {
            path: Number(path, leaf, ending, 0) for path, leaf in differences.leaves(side.result)
        }
    return found


def _printed(lines: list[Printed], rank: int) -> Iterator[tuple[object, Number]]:
    """The printed numbers, with their keys.

    A line's key is its text without the numbers, the steps before it, and its position among such
    lines. The key also holds how many such lines there are. So lines that are printed for each
    batch do not pair up if the runs have different numbers of batches.
    """
    texts = [_NO_RESULT.sub("", line.text) for line in lines]
    forms = [(_form(text, line), line.steps) for text, line in zip(texts, lines, strict=True)]
    counts, so_far = Counter(forms), Counter[object]()
    for line, text, form in zip(lines, texts, forms, strict=True):
        so_far[form] += 1
        label, end = "", 0
        for place, match in enumerate(_NUMBER.finditer(text)):
            label = [label, *_LABEL.findall(text[end : match.start()])][-1].rstrip(".")
            end = match.end()
            value = float(match[0].replace(",", ""))
            is_a_timestamp = abs(value - time.time()) < _A_DAY
            if not (is_a_timestamp or _UNIT.match(text, end) or _OF_THE_MACHINE.search(label)):
                key = form, so_far[form], counts[form], place
                yield key, Number(label, value, line, rank, match[0], (form[0], line.stack, place))


def _form(text: str, line: Printed) -> object:
    form = re.sub(r"[\s\d]", "", _NUMBER.sub("#", text))  # "[GPU1]" is like "[GPU0]".
    return form if _LABEL.search(form) else (form, line.stack[:1])


_DRIFT = 1e-3  # the least relative difference allowed once one process no longer follows the tape
_TIMES_THE_DRIFT = 30  # A result may drift this many times as far as the weights do.
_MOST_LOSSES = 100_000  # in a printed mean
_COUNTS = "as whole numbers that go with the world size"
_RATE = re.compile(r"(^|[\W_])(lr|rate)\b", re.IGNORECASE)


def first_difference(pair: Pair) -> Finding | None:
    outputs = _Outputs(pair)
    finding = outputs.first_difference()
    pair.notes += outputs.notes()
    return finding


class _Outputs:
    def __init__(self, pair: Pair) -> None:
        self._pair, self._followed = pair, pair.followed
        self._tolerance = pair.tolerance.number
        self._theirs, self._ours = numbers_in(pair.ranks), numbers_in(pair.alone)
        self._listed: dict[str, list[Number]] = {}  # by the reason
        self._drift = _DRIFT

    def first_difference(self) -> Finding | None:
        pair, suspects = self._pair, self._suspects()
        if suspects:
            suspects = self._after_reruns(suspects)
        if not suspects:
            return None
        key, number = next(iter(suspects.items()))
        if number.line.steps > self._followed and (found := training.require_like_steps(pair)):
            return found
        if buffers := training.buffers_that_differ(pair, number.line.steps):
            again = numbers_in(pair.rerun(Rerun(takes_buffers=True, until=number.line.steps)))
            if key in again and not self._difference(number, again[key]):
                return messages.buffers(pair, *buffers, _name(number))
        return self._finding(number, self._ours[key], suspects)

    def notes(self) -> list[str]:
        notes = []
        for reason, listed in self._listed.items():
            names = list(dict.fromkeys(_name(number) for number in listed))
            if reason == _COUNTS:  # The word before such a number is seldom its name.
                names = list(dict.fromkeys(n.text or n.label for n in listed))
            notes.append(f"not judged, {reason}: {words.first_few(names, 4)}.")
        if count := self._pair.ranks.first.lines_left_out:
            notes.append(f"not read: {words.plural(count, 'line')} from the middle of the log.")
        return notes

    def _suspects(self) -> dict[object, Number]:
        """The numbers that differ, and that nothing plain excuses."""
        suspects: dict[object, Number] = {}
        agreed_at = set()
        for key, number in self._theirs.items():
            ours, is_due = self._ours.get(key), self._is_due(number)
            if ours is None:
                if is_due and not number.is_whole and number.text:
                    self._list("since one process printed no line like it", number)
                elif not number.text:
                    self._list("since one process returned no such part", number)
            elif not self._difference(number, ours):
                if is_due and not number.is_whole:
                    self._pair.numbers_compared += 1
                    agreed_at.add(number.line.steps)
            elif reason := self._excuse(number, ours, is_due):
                self._list(reason, number)
            else:
                suspects[key] = number
        for key, number in list(suspects.items()):
            if number.is_per_rank and number.line.steps in agreed_at:
                self._list("as each rank's own, beside a number that agrees", suspects.pop(key))
        if any(number.line.steps > self._followed for number in suspects.values()):
            # Drift may explain a series' first value but not its last, so keep all.
            return suspects
        return _first_of_each_series(suspects)

    def _is_due(self, number: Number) -> bool:
        """Whether it may be a result of all ranks, and not just one rank's training loss."""
        line = number.line
        if not number.text or line.has_evaluated or line.reductions is not None:
            return True
        return not self._pair.ranks.accounts[number.rank].losses or self._was_reduced(number)

    def _was_reduced(self, number: Number) -> bool:
        if not 0 < 100 * number.last_digit <= abs(number.value):  # Few digits match by chance.
            return False
        values = (value / share for value in number.line.reduced for share in (1, self._pair.size))
        return any(abs(number.value - value) <= 0.51 * number.last_digit for value in values)

    def _excuse(self, number: Number, ours: Number, is_due: bool) -> str:
        pair = self._pair
        if _is_a_count(number, ours, pair.size):
            return _COUNTS
        if pair.alone.first.has_scaled_rate and _RATE.search(number.label):
            return "as the learning rate"
        if not is_due:
            return "since no evaluation or reduction came before them in their step"
        theirs = _as_a_loss(number, pair.ranks.accounts[number.rank])
        is_own_loss = (
            theirs.size and np.intersect1d(theirs, _as_a_loss(ours, pair.alone.first)).size
        )
        return "as one rank's own training loss" if is_own_loss else ""

    def _after_reruns(self, suspects: dict[object, Number]) -> dict[object, Number]:
        pair, alone = self._pair, self._pair.alone.first
        # On the tape's weights, noise in the training passes cannot reach an evaluation.
        is_safe = 0 < alone.count == self._followed and not alone.has_moving_buffers
        redraws = any(a.random_state != alone.random_state for a in pair.ranks.accounts)
        last = max(number.line.steps for number in suspects.values())
        until = last if last <= self._followed else None  # Drift is measured at the end.
        plain = Rerun(redraws=redraws, nudges=True, until=until)
        scrambled = Rerun(frozenset(alone.trained), redraws=redraws, until=until)
        if is_safe:
            try:
                _, again = self._with_other_clocks(scrambled, suspects)
            except Inconclusive:  # The job did not survive the noise.
                pass
            else:
                changed = [key for key in suspects if self._has_changed(key, again)]
                for key in changed:
                    if not self._is_reduced_from_training(key, again):
                        reason = "since they come from one rank's training, a clock or chance"
                        self._list(reason, suspects.pop(key))
                if not any(key in suspects for key in changed):
                    return suspects
        side, again = self._with_other_clocks(plain, suspects)
        self._drift = max(_DRIFT, _TIMES_THE_DRIFT * _distance(alone.weights, side.first.weights))
        for key, number in list(suspects.items()):
            if self._has_changed(key, again):
                self._list("since one process does not repeat them", suspects.pop(key))
            elif not self._difference(number, self._ours[key]):
                self._list("since rounding in training could explain them", suspects.pop(key))
        return suspects

    def _with_other_clocks(
        self, rerun: Rerun, suspects: dict[object, Number]
    ) -> tuple[Side, dict[object, Number]]:
        """Rerun so that a duration among the suspects changes, however busy the machine is.

        The clocks leap by more than any run took: before the first step, and around the suspects.
        A job that watches the time may then skip some of its work, and runs again without leaps.
        """
        pair = self._pair
        leap = 2 * max(pair.ranks.first.seconds, pair.alone.first.seconds)
        steps = {number.line.steps - back for number in suspects.values() for back in (0, 1)}
        found: dict[object, Number] = {}
        with contextlib.suppress(Inconclusive):
            side = pair.rerun(replace(rerun, clocks=Clocks(leap, frozenset({0, *steps}))))
            if not side.first.has_leapt:
                return side, numbers_in(side)
            found = {k: n for k, n in numbers_in(side).items() if self._follows_the_same_work(k, n)}
            if found.keys() >= suspects.keys():
                return side, found
        side = pair.rerun(replace(rerun, clocks=Clocks()))
        return side, numbers_in(side) | found

    def _follows_the_same_work(self, key: object, number: Number) -> bool:
        return key in self._ours and self._ours[key].line.forwards == number.line.forwards

    def _has_changed(self, key: object, again: dict[object, Number]) -> bool:
        ours = self._ours[key]
        if key in again and not ours.is_whole:
            return bool(self._difference(ours, again[key], digits=0))
        # Whole numbers get no tolerance, within which two process ids could pass for equal.
        return key not in again or ours.text != again[key].text

    def _is_reduced_from_training(self, key: object, again: dict[object, Number]) -> bool:
        number, ours = self._theirs[key], self._ours[key].line.reductions
        if self._was_reduced(number):
            return True
        if number.line.reductions is None:
            return False
        return ours is None or key not in again or again[key].line.reductions != ours

    def _difference(self, number: Number, other: Number, digits: float = 1.01) -> str:
        """The difference in words, or "" if rounding explains it.

        Printed numbers may differ by `digits` units of their last digit.
        """
        line, tolerance = number.line, self._tolerance
        has_drifted = line.steps > self._followed or (not line.steps and line.backwards > 8)
        if has_drifted:
            tolerance = max(tolerance, self._drift)
        if not number.text:
            allowed = differences.Tolerance(
                tolerance, 1e-6, allows_for_rounding=True, counts_are_exact=not has_drifted
            )
            try:
                found = differences.differences(number.value, other.value, allowed, number.label)
                return next(found, "")
            except Exception as error:  # A result's own == may raise anything.
                raise Inconclusive(f"== on {number.label} raises {type(error).__name__}.") from None
        margin = digits * max(number.last_digit, other.last_digit) + 1e-7
        if number.looks_counted and other.looks_counted and not has_drifted:
            tolerance = margin = 0
        is_close = math.isclose(number.value, other.value, rel_tol=tolerance, abs_tol=margin)
        return "" if is_close or number.text == other.text else f"{number.text}, not {other.text}"

    def _list(self, reason: str, number: Number) -> None:
        self._listed.setdefault(reason, []).append(number)

    def _finding(self, number: Number, ours: Number, suspects: dict[object, Number]) -> Finding:
        pair, line = self._pair, number.line
        if number.text:
            said = f"{_name(number)} is {number.text} {pair.on_ranks} and {ours.text} on one"
        else:
            said = f"{pair.on_ranks}, the {self._difference(number, ours)} as on one"
        is_followed = line.steps <= self._followed
        lead = "training agrees, but " if pair.steps_compared and is_followed else ""
        fix = (
            "check that each sample counts once in it. Reduce sums and counts over all ranks, and "
            "divide afterwards, or gather the scores. Leave out a sampler's padding."
        )
        if not is_followed:
            why = "The gradients before it were not compared, so training may differ too."
            fix = "check what each rank does to its own shard of the weights, such as clipping. "
            fix += "Then check how this number is reduced."
        elif number.is_per_rank:
            why = "Each rank has another value there, so none of them is that of all the samples."
        elif self._was_reduced(number):
            why = "It matches the result of a reduction or gather, so look at what went into that."
        elif line.reductions is None:
            why = "No reduction or gather led up to it, so it may be of one rank's shard alone."
        else:  # Frameworks also reduce for their own bookkeeping.
            why = "A reduction or gather came before it, so look at what went into that. If that "
            why += "was for something else, this number may be of one rank's shard alone."
        if others := [
            n for n in dict.fromkeys(map(_name, suspects.values())) if n != _name(number)
        ]:
            why += f" Also different: {words.first_few(others, 4)}."
        steps = pair.alone.first.steps[: line.steps]
        site = Site([number.rank], None, list(line.stack), "printed" if number.text else "returned")
        message = f"{lead}{said}{words.at_line(line.stack)}."
        step = steps[-1].number if len(steps) == line.steps > 0 else line.steps or None
        return Finding(KIND, message, fix, [site], why, stage="output", step=step)


def _first_of_each_series(suspects: dict[object, Number]) -> dict[object, Number]:
    """What a rerun shows of a number holds for its later values, so the rerun can stop early."""
    firsts: dict[object, tuple[object, Number]] = {}
    for key, number in suspects.items():
        firsts.setdefault(number.series or key, (key, number))
    return dict(firsts.values())


def _name(number: Number) -> str:
    if number.label and number.label != "tensor":
        return f"`{number.label}`"
    return f"a number{words.at_line(number.line.stack)}"


def _is_a_count(number: Number, ours: Number, size: int) -> bool:
    """Such as a rank, the world size, or a shard's length."""
    if not number.text:
        are_whole = type(number.value) is type(ours.value) is int
        return are_whole and (number.value, ours.value) == (size, 1)
    small, large = sorted([number.value, ours.value])
    return number.is_whole and ours.is_whole and (large <= size or abs(large - small * size) < size)


def _as_a_loss(number: Number, account: Account) -> np.ndarray:
    """Which ways of computing a number from this rank's training losses give this number.

    The candidates are the next loss, and the sum and the mean of the last k losses for each k. Each
    is also tried times the number of accumulated batches. The result holds the indices of those
    that match, so two runs that computed their numbers in the same way share an index.
    """
    if not (account.losses and isinstance(number.value, float)):
        return np.zeros(0)
    end = number.line.backwards
    sums = np.cumsum(np.asarray(account.losses[max(end - _MOST_LOSSES, 0) : end])[::-1])
    ways = np.concatenate([account.losses[end : end + 1] or [np.nan], sums])
    ways = np.stack([ways, ways / np.arange(len(ways)).clip(1)], axis=1).ravel()
    accumulated = max(round(len(account.losses) / max(account.iterations, 1)), 1)
    ways = np.stack([ways, ways * accumulated], axis=1).ravel()
    margin = 0.51 * number.last_digit + 1e-5 * abs(number.value)
    return np.flatnonzero(np.abs(ways - number.value) <= margin)


def _distance(first: list[float], second: list[float]) -> float:
    if len(first) != len(second) or not any(first):
        return 0.0
    return math.dist(first, second) / math.hypot(*first)
