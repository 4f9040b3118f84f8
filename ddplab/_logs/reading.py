"""A log of any size as a series of windows, and who wrote what in them.

Pasted logs lose their line breaks or gain new ones, so readers search the text, and do not go
through it by lines. Every repeat in their patterns is bounded, which keeps the time linear.

The frames of a stack from another machine that are worth showing.
"""

import re
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from ddplab._trace.events import Frame, Stack
from ddplab._trace.user_files import library_of

MOST_RANKS = 200_000
RANK_PREFIX = r"\[rank(?P<rank>\d{1,6})\[?\]:"

_CHUNK, _MARGIN, _LONGEST_PREFIX = 1 << 18, 1 << 14, 400
_NOISE = re.compile(r"(?:\x1b|\^\[|\ufffd|\u241b)\[[0-?]{0,40}[@-~]|\x00")
_RANK = re.compile(r"\[rank=?(\d{1,6})\[?\]")
# torchrun's --tee, mpirun's --tag-output, Ray and vLLM, and srun's --label
_LABEL = re.compile(
    r"\[default\d{1,6}\]|\[\d{1,6},\d{1,6}\](?=<std)|(?<= )pid=\d{1,9}|^ *\d{1,6}:(?= )"
)

_SPACE = re.compile(r"(?P<kept>\\.|\[(?:\\.|[^\]])*\]| \?)| ")  # outside a character class
# The level of a record, or the start of one that has none.
_LEVEL = re.compile(
    r"(?P<low>(?<!NCCL )(?<!=)\b(?:WARN|INFO|DEBUG\b)|Warning\b|warning:|\b[WI]\d{3,4} \d|\[[WI] )"
    r"|NCCL WARN|ERROR|\b[EF]\d{3,4} \d|\[[EF] |\[rank\d+\]: |Traceback|File \"|what\(\)"
)


class Speaker(NamedTuple):
    rank: int | None = None  # torch's own prefix gives the global rank
    label: str = ""  # A launcher's prefix tells processes apart, but may stand for a whole node.


class Position(NamedTuple):
    file: int
    offset: int

    def follows(self, other: "Position") -> bool:
        """The order of two files says nothing about the order of events."""
        return self.file == other.file and self.offset > other.offset


class Window(NamedTuple):
    """The window is `text[start:end]`. The rest of the text is its context."""

    text: str
    start: int
    end: int
    origin: Position  # of text[0]

    def find(self, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        """The matches that begin in this window."""
        for found in pattern.finditer(self.text, self.start):
            if found.start() >= self.end:
                return
            yield found

    def position(self, index: int) -> Position:
        return Position(self.origin.file, self.origin.offset + index)

    def before(self, index: int) -> str:
        """What stands in front of `index` on its line."""
        return self.text[max(index - _LONGEST_PREFIX, 0) : index].rpartition("\n")[2]

    def speaker(self, index: int) -> Speaker:
        return speaker_of(self.before(index))

    def is_warning(self, index: int) -> bool:
        """The text at `index` was logged as less than an error."""
        levels = list(_LEVEL.finditer(self.before(index)))
        return bool(levels and levels[-1]["low"])


def speaker_of(prefix: str) -> Speaker:
    if (ranks := _RANK.findall(prefix)) and int(ranks[-1]) < MOST_RANKS:
        return Speaker(int(ranks[-1]))
    labels = _LABEL.findall(prefix)
    return Speaker(label=labels[-1].strip() if labels else "")


def windows(file: IO[str], number: int) -> Iterator[Window]:
    text, start, offset = "", 0, 0
    while chunk := file.read(_CHUNK) + file.readline(_MARGIN):
        text += _NOISE.sub("", chunk).replace("\N{NO-BREAK SPACE}", " ")
        end = len(text) - _MARGIN
        if end - start >= _CHUNK:
            yield Window(text, start, end, Position(number, offset))
            dropped = max(end - _MARGIN, 0)
            text, start, offset = text[dropped:], end - dropped, offset + dropped
    yield Window(text, start, len(text), Position(number, offset))


def wrappable(pattern: str) -> re.Pattern[str]:
    """The pattern, with a line break or padding allowed for each of its spaces."""
    return re.compile(_SPACE.sub(lambda found: found["kept"] or r"\s{1,200}", pattern))


# Paths that were shortened or come from a checkout, and the scripts that pip installs.
_TORCH = re.compile(r"(?:^|/)torch/(?:distributed|nn|autograd|utils|cuda|multiprocessing|_)")
_SCRIPT = re.compile(r"/bin/[\w-]+$")


def owner(frame: Frame) -> str:
    """The library that a frame belongs to, or "" for the user's own."""
    if _TORCH.search(frame.file) or _SCRIPT.search(frame.file):
        return "torch"
    return library_of(frame.file)


def telling(frames: Sequence[Frame]) -> Stack:
    """The user's innermost frames. Without any, the innermost frame of a library such as vLLM."""
    if own := [frame for frame in frames if not owner(frame)]:
        return tuple(own[:4])
    return tuple(frame for frame in frames if owner(frame) not in ("torch", "Python", "ddplab"))[:1]
