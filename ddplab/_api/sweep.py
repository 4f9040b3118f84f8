"""Running one function over world sizes and settings, each compared with one process."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from ddplab._api import one_process
from ddplab._api.launch import run_function
from ddplab._api.run import Run, report_of
from ddplab._display import notebook
from ddplab._display.report import text
from ddplab._launcher.job import Options
from ddplab._trace import words
from ddplab._trace.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ddplab._display.figures.sweep_map import Map

Key = tuple[Any, ...]
Verdict = Literal["ok", "differs", "finding", "hung", "failed", "timeout"]

_MOST_RUNS = 10_000  # Even at a fifth of a second for each run, these take over half an hour.


class _BySetting(dict[Key, Any]):
    """Without keywords, `runs[2]` stands for `runs[2,]`."""

    def __missing__(self, key: object) -> Any:
        if (key,) in self:
            return self[(key,)]
        example = f", such as {next(iter(self))!r}" if self else ""
        raise KeyError(
            f"No run has {key!r}. Give the world size and each keyword's value{example}."
        )


class Sweep:
    """The runs of a sweep. Print it, or leave it last in a cell, to see its map.

    Attributes:
        runs: `runs[world_size, *values]` is a Run. The values are in the order of the keywords.
        verdicts: Likewise "ok", "differs", "finding", "hung", "failed" or "timeout".
        notes: What limits the verdicts, such as results that could not be compared.
    """

    def __init__(self, sizes: list[int], grid: dict[str, list[Any]]) -> None:
        self.runs: dict[Key, Run] = _BySetting()
        self.verdicts: dict[Key, Verdict] = _BySetting()
        self.notes: list[str] = []
        self._sizes, self._grid = sizes, grid
        self._differences: dict[Key, str] = {}
        self._not_compared: dict[Key, str] = {}

    def figure(self) -> "Figure":
        """The map, as a matplotlib figure."""
        from ddplab._display.figures import sweep_map

        return sweep_map.draw(self._map())

    def widget(self) -> Any:
        """The map as buttons: choosing a square opens that run's report. Needs ipywidgets."""
        from ddplab._display import widgets

        return widgets.sweep_buttons(self._map(), self._opened)

    def __str__(self) -> str:
        from ddplab._display.figures import sweep_map

        return "\n".join([sweep_map.as_text(self._map()), *self._remarks()])

    def __repr__(self) -> str:
        return f"<Sweep of {self._map().summary}>"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        from ddplab._display.figures import sweep_map

        if notebook.shell() is None:
            print(self)
            return
        drawn = self._map()
        forms = {"image/png": sweep_map.draw(drawn).png(), "text/plain": sweep_map.as_text(drawn)}
        display(forms, raw=True)
        for remark in self._remarks():
            print(remark)

    def _map(self) -> "Map":
        from ddplab._display.figures.sweep_map import Map

        squares: dict[Key, str] = dict(self.verdicts)
        squares |= {key: "not compared" for key in self._not_compared if squares[key] == "ok"}
        return Map(self._sizes, self._grid, squares)

    def _named(self, key: Key) -> str:
        from ddplab._display.figures.sweep_map import setting

        values = setting(list(self._grid), key[1:])
        return words.plural(key[0], "rank") + (f", {values}" if values else "")

    def _opened(self, key: Key) -> tuple[str, Report]:
        sentence = self._named(key)
        if key in self._differences:
            sentence += f": rank 0's {self._differences[key]} as on one process"
        elif key in self._not_compared:
            sentence += f": not compared, because {self._not_compared[key]}"
        return sentence, report_of(self.runs[key])

    def _remarks(self) -> list[str]:
        """The first run of each kind that is not ok, and the notes."""
        first: dict[str, str] = {}
        for key, verdict in self.verdicts.items():
            if verdict == "differs":
                first.setdefault(verdict, f"{self._opened(key)[0]}.")
            elif verdict != "ok" and verdict not in first:
                headline = text.report(report_of(self.runs[key])).splitlines()[0]
                first[verdict] = f"{self._named(key)}: {headline}"
        examples = [f"For example, with {line}" for line in first.values()]
        return [text.paragraph(remark) for remark in examples + self.notes]

    def _fill(self, launch: Callable[[Key], Run]) -> None:
        __tracebackhide__ = True
        settings = list(itertools.product(*self._grid.values()))
        alone: dict[Key, Run] = {}
        try:
            with notebook.progress_bar(len(settings) * len(self._sizes)) as show:
                for setting, size in itertools.product(settings, self._sizes):
                    key = (size, *setting)
                    show(len(self.runs), self._named(key))
                    if setting not in alone:
                        alone[setting] = launch((1, *setting))
                    self._add(key, alone[setting] if size == 1 else launch(key), alone[setting])
                if differing := next(iter(self._differences), None):
                    self.notes += _doubts(launch((1, *differing[1:])), alone[differing[1:]])
        except KeyboardInterrupt:
            self.notes.append("The sweep was interrupted.")
            if notebook.shell():
                self._ipython_display_()
            else:
                print(self)
            raise

    def _add(self, key: Key, run: Run, alone: Run) -> None:
        self.runs[key] = run
        if run.status != "ok":
            self.verdicts[key] = "failed" if run.status == "unknown" else run.status
            return
        self.verdicts[key] = "finding" if run.findings else "ok"
        try:
            if difference := one_process.difference(run, alone):
                self.verdicts[key], self._differences[key] = "differs", difference
        except one_process.NotComparable as reason:
            self._not_compared[key] = str(reason)
            note = f"Where {reason}, no result was compared: such a run is ok if it finished."
            if note not in self.notes:
                self.notes.append(note)


def sweep(
    fn: Callable[..., Any],
    world_sizes: Iterable[int] = (1, 2, 3, 4),
    *,
    launch_options: Mapping[str, Any] | None = None,
    **grid: Iterable[Any],
) -> Sweep:
    """Launch `fn(rank, **setting)` at each world size, for each combination of the keywords.

    A run "differs" if rank 0's result is not that of one process with the same setting, rounding
    aside. So one process runs whether or not 1 is among the sizes.

    Args:
        fn: As for `launch`. It should return the number that you care about.
        world_sizes: The numbers of ranks to try.
        launch_options: Keywords of `launch`, such as `{"timeout": 5}`, for every run.
        **grid: For each keyword of `fn`, the values to try, such as `length=range(1, 13)`.
    """
    __tracebackhide__ = True
    sizes = _values("world_sizes", world_sizes)
    values = {name: _values(name, given) for name, given in grid.items()}
    if (runs := math.prod(map(len, [sizes, *values.values()]))) > _MOST_RUNS:
        raise _too_many(f"The world sizes and keywords make {runs:,} combinations")
    _check_signature(fn, values)
    options = {size: _options(size, launch_options or {}) for size in [*sizes, 1]}
    result = Sweep(sizes, values)

    def launch(key: Key) -> Run:
        bound = functools.partial(fn, **dict(zip(values, key[1:], strict=True)))
        in_notebook = notebook.shell() is not None
        return run_function(bound, (), options[key[0]], quiet=True, like_the_notebook=in_notebook)

    result._fill(launch)  # noqa: SLF001
    return result


def _doubts(again: Run, first: Run) -> list[str]:
    """A note if two runs on one process disagree, since every world size would then differ."""
    try:
        difference = (
            one_process.difference(again, first) if again.status == "ok" else "run did not finish"
        )
    except one_process.NotComparable:
        difference = "result could not be compared"
    if not difference:
        return []
    return [
        f"One process does not agree with itself: on a second run, its {difference}. So "
        '"differs" says nothing of the ranks. Set a seed, and return no times.'
    ]


def _too_many(what: str) -> ValueError:
    return ValueError(
        f"{what}, but a sweep takes at most {_MOST_RUNS:,} combinations, because each one is a "
        "launch of its own. Try fewer values first, and then look closer where the verdict changes."
    )


def _values(name: str, given: object) -> list[Any]:
    is_one_value = isinstance(given, str | bytes) or getattr(given, "ndim", None) == 0
    if is_one_value or not isinstance(given, Iterable):
        raise TypeError(
            f"{name} must list the values to try, as in {name}=[{given!r}]. "
            "Keywords of launch go into launch_options={...}."
        )
    # Take only one value more than the limit, because `given` may be huge or endless.
    source: Any = given
    if hasattr(source, "tolist"):  # The elements of a tensor are no use as keys, but numbers are.
        source = source[: _MOST_RUNS + 1].tolist()
    values = list(itertools.islice(source, _MOST_RUNS + 1))
    if len(values) > _MOST_RUNS:
        raise _too_many(f"{name} has more than {_MOST_RUNS:,} values")
    if not values:
        raise ValueError(f"{name} is empty, so nothing would run.")
    seen: set[Hashable] = set()
    for value in values:
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"The values of {name} are the keys of the results, and a {type(value).__name__} "
                "cannot be a key. Use tuples, or names that the function looks up."
            ) from None
        if value in seen:
            raise ValueError(f"{name} has {value!r} twice.")
        seen.add(value)
    return values


def _check_signature(fn: Callable[..., Any], grid: Mapping[str, object]) -> None:
    if not callable(fn):
        raise TypeError(f"sweep takes a function, not {fn!r}.")
    try:
        inspect.signature(fn, follow_wrapped=False).bind(0, **grid)
    except TypeError as error:
        call = ", ".join(["rank", *(f"{name}=..." for name in grid)])
        raise TypeError(f"sweep would call fn({call}): {error}.") from None


def _options(size: int, given: Mapping[str, Any]) -> Options:
    # A fault names a rank, which not every world size has.
    allowed = [
        p for p in inspect.signature(Options).parameters if p not in ("world_size", "faults")
    ]
    if unknown := [name for name in given if name not in allowed]:
        raise TypeError(f"launch_options takes {words.listing(allowed)}, not {unknown[0]!r}.")
    return Options(size, **given)
