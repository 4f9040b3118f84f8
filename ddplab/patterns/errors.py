"""One rank's error, in a form that the other ranks can raise."""

import functools
from typing import Any, NamedTuple


def describe(error: BaseException) -> str:
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"


class Problem(NamedTuple):
    text: str
    os_kind: type[OSError] | None  # FileNotFoundError, say

    @classmethod
    def of(cls, error: BaseException) -> "Problem":
        built_in = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        os_kind = next((kind for kind in built_in if issubclass(kind, OSError)), None)
        return cls(describe(error), os_kind)

    def as_error(self, kind: type[Exception], lead: str) -> Exception:
        """An error of this kind. For a missing file it is a FileNotFoundError too, and so on."""
        message = f"{lead}: {self.text}"
        return _of_both_kinds(self.os_kind, kind, message) if self.os_kind else kind(message)


def _of_both_kinds(os_kind: type, kind: type, message: str) -> Exception:
    return _subclass(os_kind, kind)(message)


@functools.cache
def _subclass(os_kind: type, kind: type) -> type[Exception]:
    def reduce(error: Exception) -> Any:  # Pickle could not find this class by its name.
        return _of_both_kinds, (os_kind, kind, str(error))

    return type(os_kind.__name__, (os_kind, kind), {"__reduce__": reduce})
