"""One module for each kind of finding. A module that is put here is found, listed and run."""

import importlib
import pkgutil
from collections.abc import Iterable
from typing import Protocol, cast

from ddplab._diagnose.evidence import Dated, Evidence
from ddplab._trace.errors import InputError


class Kind(Protocol):
    """What each module defines."""

    NAME: str
    LESSON: str  # the number of the notebook that teaches it
    IS_SILENT: bool  # it neither hangs nor raises, and is told after what does

    def find(self, evidence: Evidence) -> Dated: ...


_MODULES = (importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__))
KINDS: dict[str, Kind] = {module.NAME: cast(Kind, module) for module in _MODULES}


def kinds_to_ignore(given: Iterable[str]) -> tuple[str, ...]:
    kinds = (given,) if isinstance(given, str) else tuple(given)
    for kind in kinds:
        if kind not in KINDS:
            raise InputError(f"Cannot ignore {kind!r}. The kinds are {', '.join(KINDS)}.")
    return kinds
