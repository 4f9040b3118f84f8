"""What `check` gives back."""

from dataclasses import dataclass

from ddplab._api.run import Run
from ddplab.show import html
from ddplab.show.contents import plain


@dataclass
class Verdict:
    """True if the answer passed. `run` is the run in which it failed.

    Each of the `hints` gives more away than the one before. The message ends with the first.
    """

    passed: bool
    message: str
    run: Run | None = None
    hints: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        more = "\nFor more help, read this verdict's `hints`." if self.hints[1:] else ""
        return plain(self.message) + more

    def _repr_html_(self) -> str:
        return html.verdict(self.message, self.passed, self.run is not None, self.hints[1:])
