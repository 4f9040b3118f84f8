"""Finds the numbers in what a job reported, and matches each with the same number in another run.

Take this line, which `train.py` prints on its line 40 after 12 optimizer steps:

    epoch 2 | val loss 0.412 | 28/56 (50%)

It holds five numbers. A number's *label* is the last word before it, so the last four all have the
label "loss". The same number in another run is the one from the same line of code, after as many
steps, with the same label and the same position among the numbers of that label.

A result may also be a word, such as a predicted class or a document's id. So the words of a line,
taken together, count as one more "number" of that line.

This module does not guess what a number means. `results.py` measures that.
"""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from ddplab._compare import differences
from ddplab._compare.records import Output
from ddplab._compare.verdict.runs import FinishedRun
from ddplab._trace import words
from ddplab._trace.events import Stack

RETURNED = "the return value"  # This is the destination of a number that the job returned.
_WORDS = -1  # This is the position of a line's words among its numbers.
# The first alternatives match words and clock times, so that the digits in "top1", "Acc@5" or
# "12:30:05" are not taken for numbers.
_TOKEN = re.compile(
    r"(?P<clock>\d+(?::\d\d){2}(?:[.,]\d+)?|\d\d:\d\d(?![.\d]))"
    r"|(?P<number>(?:(?<![\w.])[-+])?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.(?![a-df-z])\d*)?"
    r"|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf)\b)"
    r"|(?P<word>[^\W\d](?:[\w@]|[/.-](?=[^\W\d])|-\d+\b(?![.]\d))*)",
    re.IGNORECASE,
)
_ID = re.compile(r"(?<![\w.])[^\W\d]*\d+\b(?!\.\d)")
# These parts of a printed tensor or array describe it, and are neither its name nor its values.
_REPR = re.compile(r"\b(tensor|array|np\.\w+)(?=\()|, (device|dtype|grad_fn)=[^,)]+")


class Statement(NamedTuple):
    """One position in one line of code. A loop reports a number from there again and again."""

    stack: Stack
    kind: str  # This is the destination, with a file's name reduced to its extension.
    label: str
    position: int


class Key(NamedTuple):
    """Identifies a number. The same number has the same key in every run of the job."""

    statement: Statement
    steps: int
    # If the statement ran several times after that step, this counts back from its last time. The
    # last one then matches even if one run printed more lines of progress than the other.
    from_end: int


@dataclass(eq=False)
class Number:
    key: Key
    rank: int
    name: str  # These are the words before the number, such as "val loss".
    value: Any  # A number in text is a float. A returned one can be a tensor, or anything else.
    text: str  # This is the number as it was written. It is empty for words or a returned value.
    output: Output
    follows_its_name: bool = True  # This is False for the 56 of "accuracy 28/56".

    @property
    def series(self) -> tuple[int, Statement, int]:
        """The numbers of a series differ only in their step, like `val_acc` in each epoch."""
        return self.rank, self.key.statement, self.key.from_end

    @property
    def is_words(self) -> bool:
        return self.key.statement.position == _WORDS

    @property
    def is_returned(self) -> bool:
        return self.output.destination == RETURNED

    @property
    def is_whole(self) -> bool:
        if not self.text:
            return type(self.value) is int
        return self.text.lstrip("+-").replace(",", "").isdecimal()

    @property
    def last_digit(self) -> float:
        """The unit of the last written digit, such as 0.01 for "3.14"."""
        exponent = Decimal(self.text.replace(",", "") or "nan").as_tuple().exponent
        return 10.0**exponent if isinstance(exponent, int) else 0.0

    @property
    def scalar(self) -> float:
        """The value as a float, or NaN if it is not a single number."""
        try:
            return float(self.value) if not isinstance(self.value, str) else math.nan
        except (TypeError, ValueError, RuntimeError):
            return math.nan

    @property
    def digits(self) -> float:
        """How many significant digits were written."""
        if not (self.last_digit and self.scalar):
            return 7 if self.scalar else 0
        return math.log10(abs(self.scalar) / self.last_digit) + 1

    def shows(self, value: Any) -> Any:
        """Whether this value, or each value of an array, would be written like this number."""
        return abs(value - self.scalar) <= 0.501 * self.last_digit + 2e-6 * abs(self.scalar)

    def is_called(self, name: str) -> bool:
        """Whether the user means this number. "val_loss" fits "val loss" and "Val/Loss"."""
        return _plain(name) in _plain(self.name)

    def __str__(self) -> str:
        if self.name:
            return f"`{self.name}`" if self.follows_its_name else f"a number after `{self.name}`"
        return ("the text" if self.is_words else "a number") + words.at_line(self.output.stack)


Numbers = dict[tuple[int, Key], Number]  # The int is the rank that reported the number.


def numbers_in(run: FinishedRun) -> Numbers:
    """All the numbers that a run's ranks reported or returned, in order for each rank."""
    found: Numbers = {}
    for rank, record in enumerate(run.records):
        listed = [(output, *one) for output in record.outputs for one in _written_numbers(output)]
        left = Counter((statement, output.steps) for output, statement, *_ in listed)
        for output, statement, name, text, is_first in listed:
            left[statement, output.steps] -= 1
            key = Key(statement, output.steps, left[statement, output.steps])
            if statement.position == _WORDS:
                found[rank, key] = Number(key, rank, name, text, "", output)
            else:
                value = float(text.replace(",", ""))
                found[rank, key] = Number(key, rank, name, value, text, output, is_first)
        if run.results and (ending := record.ending):
            ending.stack, ending.destination = run.return_stack, RETURNED
            for path, leaf in differences.leaves(run.results[rank]):
                key = Key(Statement((), RETURNED, path, 0), 0, 0)
                found[rank, key] = Number(key, rank, path, leaf, "", ending)
    return found


def counterparts(distributed: Numbers, reference: Numbers) -> dict[Number, Number]:
    """For each number of the distributed run, the same number in the reference run, if it has one.

    A job may print its result from another line when it runs on one process. So a statement that
    only the distributed run has is matched by its label, with one that only the reference run has.
    """
    statements = {key.statement for _, key in distributed}
    spare = {
        _without_line(key): number
        for (_, key), number in reference.items()
        if key.statement not in statements and key.statement.label
    }
    known = {key.statement for _, key in reference}
    found = {}
    for (_, key), number in distributed.items():
        is_known = key.statement in known
        if other := reference.get((0, key)) if is_known else spare.get(_without_line(key)):
            found[number] = other
    return found | _matched_by_id(distributed, reference)


def _matched_by_id(distributed: Numbers, reference: Numbers) -> dict[Number, Number]:
    """Match the rows of a table that begin with an id, such as "sample 17: prediction 0.3".

    The ranks may write those rows in another order than one process does, or each write its share.
    """
    found: dict[Number, Number] = {}
    expected = _tables(reference)
    for place, rows in _tables(distributed).items():
        by_id = dict(expected.get(place, []))
        has_ids = len(by_id) == len(expected.get(place, [])) > 1
        if has_ids and sorted(row_id for row_id, _ in rows) == sorted(by_id):
            for row_id, row in rows:
                if len(row) == len(by_id[row_id]):
                    found |= dict(zip(row, by_id[row_id], strict=True))
    return found


def _tables(numbers: Numbers) -> dict[object, list[tuple[str, list[Number]]]]:
    """For each line of code and each step, its rows, each with its first word that has a digit."""
    found: dict[object, list[tuple[str, list[Number]]]] = {}
    for _, group in itertools.groupby(numbers.values(), lambda number: id(number.output)):
        row = list(group)
        if len(row) > 1 and (row_id := _ID.search(row[0].output.text)):
            place = row[0].key.statement[:2], row[0].key.steps
            found.setdefault(place, []).append((row_id[0], row))
    return found


def _without_line(key: Key) -> Key:
    return key._replace(statement=key.statement._replace(stack=()))


def _written_numbers(output: Output) -> Iterator[tuple[Statement, str, str, bool]]:
    """For each number in an output: its statement, name, text and `follows_its_name`."""
    kind, positions = output.destination.rpartition(".")[2], Counter[str]()
    if output.cells:
        # In a table with rows such as "val_loss,0.4", the name is in another cell of the row.
        named = [(name, list(_parse(text))) for name, text in output.cells]
        rest = [
            text for (_, text), (_, found) in zip(output.cells, named, strict=True) if not found
        ]
        parsed = [
            (" ".join([*rest, name]).strip(), name + "".join(rest), text, True)
            for name, found in named
            for _, _, text, _ in found
        ]
    else:
        parsed = list(_parse(_REPR.sub("", output.text)))
    for name, label, text, is_first in parsed:
        label = re.sub(r"\d", "", label)  # Otherwise "GPU0" and "GPU1" would be two labels.
        yield Statement(output.stack, kind, label, positions[label]), name, text, is_first
        positions[label] += 1
    if output.forwards:
        # A unit is left out, since "it/s" turns into "s/it" on a busy machine.
        found = (t["word"] for t in _TOKEN.finditer(output.text) if not _is_a_unit(t))
        name = os.path.basename(output.destination)
        yield Statement(output.stack, kind, "", _WORDS), name, " ".join(filter(None, found)), True


def _is_a_unit(token: re.Match[str]) -> bool:
    """Whether a word follows a number directly, like the "s" of "3.2s"."""
    return token.string[token.start() - 1 : token.start()].isdecimal()


def _parse(text: str) -> Iterator[tuple[str, str, str, bool]]:
    """Each number's name, of three words at most, its label, text and `follows_its_name`."""
    phrase: list[str] = []
    end, is_used = 0, False
    for token in _TOKEN.finditer(text):
        gap, end = text[end : token.start()], token.end()
        if token["number"]:
            yield " ".join(phrase[-3:]), "".join(phrase[-1:]), token["number"], not is_used
            is_used = True
        elif token["clock"]:
            is_used = True
        elif token["word"] and not _is_a_unit(token):
            # Punctuation, such as the "]" in "[INFO] loss", ends a phrase.
            phrase = [*phrase, token["word"]] if gap.isspace() and not is_used else [token["word"]]
            is_used = False


def _plain(name: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", name.lower())) + " "
