"""Assertions for your own test suite.

    def test_my_metric():
        assert_same_on_any_world_size(evaluate)  # runs evaluate(rank) on 1, 2, 3 and 4 ranks

`assert_picklable` checks that an object can be sent to a spawned process.
"""

import pickle
from collections.abc import Callable, Iterable
from typing import Any

from ddplab._api.launch import launch
from ddplab._api.run import report_of
from ddplab._compare.differences import Tolerance, differences
from ddplab._display.report import text
from ddplab._launcher.pickling import why_unpicklable
from ddplab._trace import words

__all__ = ["assert_picklable", "assert_same_on_any_world_size"]

_MAX_LINES = 30  # A failure's message lists at most this many differences.


class _Default(float):
    """A tolerance that the caller did not give."""


_RTOL, _ATOL = _Default(1e-6), _Default(1e-9)


def assert_same_on_any_world_size(
    fn: Callable[..., Any],
    world_sizes: Iterable[int] = (1, 2, 3, 4),
    *,
    rtol: float = _RTOL,
    atol: float = _ATOL,
    **options: Any,
) -> None:
    """Assert that `fn(rank)` returns the same on every rank of each world size as on one process.

    Results may be numbers, tensors and arrays, in dicts, lists and tuples. Integers must be
    equal, and NaN equals NaN. A hang, an error or a finding fails too. `options` go to `launch`.

    Each element is compared separately. The default `rtol` and `atol` apply to float64. A float32
    may differ by 1e-4 of its value, which allows for a few steps of training. A float32 near zero
    may also differ by the rounding error of a sum. A count must be equal even if a float holds it.
    If you give `rtol` or `atol`, all floats are compared exactly as `torch.isclose` compares them.
    """
    __tracebackhide__ = True
    sizes = sorted(set(world_sizes))
    if sizes in ([], [1]):
        raise ValueError("world_sizes needs a size above 1, or there is nothing to compare.")
    is_default = rtol is _RTOL and atol is _ATOL
    tolerance = Tolerance(rtol, atol, follows_dtype=is_default, counts_are_exact=is_default)
    lines, agreeing, expected = [], [], None
    for size in [1, *(size for size in sizes if size != 1)]:
        run = launch(fn, size, check=False, **options)
        if run.status != "ok" or run.findings:
            if size == 1:
                raise AssertionError(f"It does not even run as one process. {run}")
            lines.append(f"world size {size}: {text.report(report_of(run))}")
        elif size == 1:
            (expected,) = run.results
            if expected is None:
                raise ValueError("The function returns nothing, so there is nothing to compare.")
        else:
            ranks_by_difference: dict[str, list[int]] = {}
            for rank, result in enumerate(run.results):
                for difference in differences(result, expected, tolerance):
                    ranks_by_difference.setdefault(difference, []).append(rank)
            for difference, ranks in ranks_by_difference.items():
                lines.append(f"world size {size}, {words.ranks(ranks)}: {difference}")
            if not ranks_by_difference:
                agreeing.append(str(size))
    if lines:
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = ["..."]
        if agreeing:
            lines.append(f"These world sizes agree: {', '.join(agreeing)}.")
        raise AssertionError("\n".join(["The result depends on the world size.", *lines]))


def _round_trip(value: object) -> None:
    pickle.loads(pickle.dumps(value))


def assert_picklable(value: object, name: str | None = None) -> None:
    """Fail unless `value` can be pickled and unpickled, and name the part that cannot.

    The spawn start method pickles everything that it sends to a new process. Pickle stores classes
    and functions by name. So a class or function that is defined in a notebook passes here,
    although a spawned process cannot import it. Put such definitions in a file. `name` is what the
    failure message calls `value`.
    """
    __tracebackhide__ = True
    name = name or getattr(value, "__name__", type(value).__name__)
    if reason := why_unpicklable(value, name, _round_trip, by_name=True):
        raise AssertionError(reason)
