"""Variables between the notebook and its ranks: those kept, those changed, and those lost.

The value of a cell's last expression: once for all the ranks that have the same.
"""

import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from ddplab._compare.differences import EXACT, differences
from ddplab._notebook.cell import Ending, LeftBehind
from ddplab._notebook.plugin import bundle
from ddplab._trace import words
from ddplab._trace.findings import Finding
from ddplab._trace.report import Shown

_UNDEFINED = re.compile(r"name '(\w+)' is not defined")


def keep(names: Sequence[str], endings: list[Ending], namespace: dict[str, Any]) -> list[str]:
    """Put rank 0's values into the notebook. Returns what the user should know of that."""
    notes, kept = [], endings[0].kept
    for name in dict.fromkeys(names):
        if name not in kept:
            notes.append(f"`{name}` was not kept: rank 0 ended without a variable of that name.")
        elif isinstance(kept[name], LeftBehind):
            notes.append(f"`{name}` was not kept: {kept[name].reason}")
        else:
            notes += [
                f"`{optimizer}` still holds the parameters of the old `{name}`, and would not "
                f"train the new one. Add `--keep {optimizer}`, or make a new optimizer."
                for optimizer in _optimizers_of(namespace.get(name), namespace)
                if optimizer not in names
            ]
            namespace[name] = kept[name]
            if len({ending.fingerprints.get(name) for ending in endings} - {None}) > 1:
                notes.append(
                    f"`{name}` differs between the ranks. The notebook now has rank 0's value."
                )
    return notes


def _optimizers_of(model: object, namespace: dict[str, Any]) -> list[str]:
    torch = sys.modules.get("torch")
    if not (torch and isinstance(model, torch.nn.Module)):
        return []
    parameters = set(model.parameters())
    return [
        name
        for name, value in namespace.items()
        if issubclass(type(value), torch.optim.Optimizer) and not name.startswith("_")
        if any(parameters.intersection(group["params"]) for group in value.param_groups)
    ]


def changes(endings: list[Ending]) -> list[str]:
    names = sorted({name for ending in endings for name in ending.changed})
    if not names:
        return []
    options = " ".join(f"--keep {name}" for name in names)
    return [
        f"the cell changed {words.listing([f'`{name}`' for name in names])} on the ranks, but not "
        f"in the notebook. To copy rank 0's version into the notebook, add `{options}`."
    ]


class LostNames:
    """The names that `%%ranks` cells have assigned, for when a later cell misses one."""

    def __init__(self) -> None:
        self._was_to_be_kept: dict[str, bool] = {}

    def add(self, assigned: Iterable[str], keep: Collection[str]) -> None:
        self._was_to_be_kept |= {name: name in keep for name in assigned}

    def advice(self, error: str) -> str:
        missing = _UNDEFINED.search(error)
        name = missing[1] if missing else ""
        if name in ("rank", "world_size"):
            return f"`{name}` is defined only inside a cell that starts with `%%ranks N`."
        if self._was_to_be_kept.get(name, True):
            return ""
        return (
            f"`{name}` was created in an earlier `%%ranks` cell, and was lost when that cell's "
            f"ranks exited. Add `--keep {name}` to that cell and run it again, or define `{name}` "
            "in an ordinary cell."
        )

    def with_advice(self, finding: Finding, assigned: Collection[str]) -> Finding:
        """A name that the failed cell assigns itself is missing for another reason."""
        missing = _UNDEFINED.search(finding.message)
        if finding.kind != "rank-failed" or not missing or missing[1] in assigned:
            return finding
        return replace(finding, fix=self.advice(missing[0]) or finding.fix)


def shown_values(results: list[Any], shell: Any) -> list[Shown]:
    found: list[Shown] = []
    for rank, value in enumerate(results):
        if value is None:
            continue
        data = bundle(shell.display_formatter.format(value)[0])
        # Two long tensors can look alike, and 1 equals 1.0, so both tests are needed.
        alike = (one for one in found if one.data == data and _equal(results[one.ranks[0]], value))
        if earlier := next(alike, None):
            earlier.ranks.append(rank)
        elif data:
            found.append(Shown([rank], None, data))
    return found


def _equal(first: object, second: object) -> bool:
    try:
        return not any(differences(first, second, EXACT))
    except Exception:  # A value's own `==` may raise. Both values are then shown.
        return False
