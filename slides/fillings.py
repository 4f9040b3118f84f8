"""What a part can put on a slide, as `{{ code("trap") }}`. Each function returns Markdown."""

import functools
import re
import textwrap

from ddplab import course
from ddplab._api.run import report_of
from ddplab._display.timeline import layout
from slides import commands, drawings, images, measurements
from slides.examples import EXAMPLES

_COLUMNS = 74  # of code that fit on a slide
_RING_STEPS, _FRAMES = 6, 4


def code(name: str) -> str:
    lines = enumerate(EXAMPLES[name].code.splitlines(), 1)
    return _fenced("python", "\n".join(f"{number}  {line}" for number, line in lines))


def printed(name: str) -> str:
    """What each rank printed, and how it ended."""
    run, rows = EXAMPLES[name].run, ["| Rank | Prints | And has |", "|---|---|---|"]
    for rank, ending in enumerate(layout.rank_endings(report_of(run).trace)):
        output = ", ".join(f"`{line}`" for line in run.outputs[rank].splitlines())
        rows.append(f"| {rank} | {output or 'nothing'} | {ending} |")
    return "\n".join(rows)


def error(name: str, pattern: str) -> str:
    """The part of the ranks' output that matches."""
    return _fenced("text", _wrapped(_found(pattern, "".join(EXAMPLES[name].run.outputs))))


def command(name: str) -> str:
    return commands.COMMANDS[name].line


def terminal(name: str, *patterns: str) -> str:
    """A command, and the parts of its output that match."""
    done = commands.outcomes()[name]
    parts = [_wrapped(_found(pattern, done.stdout + done.stderr)) for pattern in patterns]
    return _fenced("text", "\n\n".join([f"$ {command(name)}", *parts]))


def timeline(name: str) -> str:
    return images.still(EXAMPLES[name].run.timeline)


def waits(name: str) -> str:
    return images.still(lambda: course.waits_figure(EXAMPLES[name].run))


def comparison(name: str) -> str:
    return images.still(EXAMPLES[name].run.comparison_figure, has_title=True)


def figure(name: str, *args: object, has_title: bool = False, **options: object) -> str:
    """One of the course's figures: "ring" is `course.ring_figure`."""
    draw = functools.partial(getattr(course, f"{name}_figure"), *args, **options)
    return images.still(draw, has_title=has_title)


def drawing(name: str) -> str:
    return images.still(getattr(drawings, name))


def measured(name: str, has_title: bool = False) -> str:
    return images.still(getattr(measurements, name), has_title=has_title)


def moving_ring() -> str:
    times = [frame / _FRAMES for frame in range(_RING_STEPS * _FRAMES + 1)]
    frames = [
        (functools.partial(course.ring_figure, time), 1500 if time.is_integer() else 200)
        for time in times
    ]
    return images.animation(frames, "Four ranks pass chunks round a ring, in six steps")


def _found(pattern: str, text: str) -> str:
    if not (match := re.search(pattern, text)):
        raise ValueError(f"{pattern!r} is not in:\n{text}")
    return match[0].strip("\n")


def _wrapped(text: str) -> str:
    """An indented paragraph is a table, and stays as it is."""
    paragraphs = text.split("\n\n")
    return "\n\n".join(p if p.startswith(" ") else textwrap.fill(p, _COLUMNS) for p in paragraphs)


def _fenced(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


_FUNCTIONS = code, printed, error, command, terminal, timeline, waits, comparison, figure, drawing
_FUNCTIONS += measured, moving_ring, measurements.tensors_sent, measurements.shards_map
BY_NAME = {function.__name__: functools.cache(function) for function in _FUNCTIONS}
