"""The numbers in a run's output and result, each under a key that finds it in another run."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ddplab._compare import differences
from ddplab._compare.facts import Printed
from ddplab._compare.judge.runs import Side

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


def of(side: Side) -> dict[object, Number]:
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
