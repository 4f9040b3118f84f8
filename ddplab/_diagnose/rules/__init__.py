"""The table of all kinds of finding, with the rule that finds each kind.

A rule is a function that takes the `Evidence` about a run, and yields each finding together with
the time at which its problem began. To add a kind, write its rule in the module whose theme fits,
add a row to the table below, and describe the kind in docs/findings.md.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ddplab._diagnose.evidence import Evidence, TimedFindings
from ddplab._diagnose.rules import (
    data,
    failed_ranks,
    mismatched_calls,
    replicas,
    single_call,
    stuck_ranks,
)
from ddplab._trace.errors import InputError


class Kind(NamedTuple):
    name: str
    lesson: str  # the number of the notebook that teaches this kind of bug
    is_silent: bool  # The bug neither hangs nor raises. Such bugs are reported last.
    rule: Callable[[Evidence], TimedFindings] | None = None


# Findings are sorted by time. If two have the same time, the order of this table decides.
_TABLE = (
    Kind("different-arguments", "06", is_silent=False, rule=mismatched_calls.different_arguments),
    Kind("different-order", "11", is_silent=True, rule=mismatched_calls.different_order),
    Kind("differs-from-one-process", "13", is_silent=True),  # `_compare` finds this kind.
    Kind("known-error", "10", is_silent=False),  # `_logs` finds this kind.
    Kind("not-contiguous", "11", is_silent=True, rule=single_call.not_contiguous),
    Kind("only-some-ranks", "04", is_silent=False, rule=mismatched_calls.only_some_ranks),
    Kind("rank-failed", "09", is_silent=False, rule=failed_ranks.rank_failed),
    Kind("repeated-samples", "05", is_silent=True, rule=data.repeated_samples),
    Kind("replicas-diverged", "11", is_silent=True, rule=replicas.replicas_diverged),
    Kind("same-data", "11", is_silent=True, rule=data.same_data),
    Kind("same-shuffle", "11", is_silent=True, rule=data.same_shuffle),
    Kind("shards-overlap", "11", is_silent=True, rule=data.shards_overlap),
    Kind("stalled", "10", is_silent=False, rule=stuck_ranks.stalled),
    Kind("uneven-steps", "05", is_silent=False, rule=mismatched_calls.uneven_steps),
    Kind("unwaited", "11", is_silent=True, rule=single_call.unwaited),
    Kind("wait-cycle", "01b", is_silent=False, rule=stuck_ranks.wait_cycle),
    Kind("wrong-device", "08", is_silent=False, rule=single_call.wrong_device),
)
KINDS = {kind.name: kind for kind in _TABLE}


def kinds_to_ignore(given: Iterable[str]) -> tuple[str, ...]:
    """Check the value of the user's `ignore` option, which may be one kind or several."""
    kinds = (given,) if isinstance(given, str) else tuple(given)
    for kind in kinds:
        if kind not in KINDS:
            raise InputError(f"Cannot ignore {kind!r}. The kinds are {', '.join(KINDS)}.")
    return kinds
