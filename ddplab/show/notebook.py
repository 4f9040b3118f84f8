"""Showing a run in Jupyter."""

import sys
from typing import Any

from ddplab._trace.report import Report
from ddplab.show import contents, html, text


def shell() -> Any:
    """The IPython shell behind the notebook that we run in, or None."""
    current = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return current if hasattr(current, "kernel") else None


def show(report: Report) -> None:
    from IPython.display import display

    if shell() is None:
        print(text.everything(report))
        return
    # The text holds no times, so that nbval can compare it. The picture has them.
    report = contents.condensed(report)
    plain = text.everything(report, with_timeline=False)
    display({"text/html": html.fragment(report), "text/plain": plain}, raw=True)
    if png := html.picture(report):
        display({"image/png": png, "text/plain": "<timeline, with a lane a rank>"}, raw=True)
