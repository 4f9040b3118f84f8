"""`display()` and `plt.show()` on a rank.

Each display is a file in the launch's folder. A marker in the rank's output keeps its place among
the printed lines, also among those from C++ and from commands, of which the rank knows nothing.
"""

import base64
import builtins
import functools
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable
from typing import Any

from ddplab._launcher.job import Folder
from ddplab._record.startup.ddplab_imports import after_import
from ddplab._trace.report import Shown

_MARKER = re.compile(r"\x1b\]ddplab;(\w+)\x07")  # Terminals and `contents.plain` hide this form.
_WIDGET = "application/vnd.jupyter.widget-view+json"  # Its model would be in the rank.
_MOST = 100  # displays of one rank. Of more, the first and the last are kept.


def install(folder: Folder, rank: int) -> None:
    def display(*objects: Any, raw: bool = False, display_id: Any = None, **_: Any) -> Any:
        for value in objects:
            _publish(folder, rank, bundle(value if raw else _formatter()(value)[0]))
        return sys.modules["IPython.display"].DisplayHandle() if display_id else None

    def replace_display(module: Any) -> None:
        if "display" in vars(module):  # Which modules have it depends on IPython's version.
            module.display = display

    vars(builtins)["display"] = display
    for name in ("IPython.core.display", "IPython.core.display_functions", "IPython.display"):
        after_import(name, replace_display)
    after_import("tqdm.notebook", _draw_bars_as_text)


def show_open_figures() -> None:
    """As a notebook does at the end of each cell."""
    if (pyplot := sys.modules.get("matplotlib.pyplot")) and "display" in vars(builtins):
        for number in pyplot.get_fignums():
            vars(builtins)["display"](pyplot.figure(number))
        pyplot.close("all")


def bundle(data: dict[str, Any]) -> dict[str, Any]:
    """A value's forms by MIME type, as a notebook stores them."""
    return {
        kind: base64.b64encode(form).decode() if isinstance(form, bytes) else form
        for kind, form in data.items()
        if kind != _WIDGET
    }


def collect(folder: Folder, rank: int, output: str) -> tuple[str, list[Shown]]:
    """In the launching process: the output without its markers, and what they stood for."""
    text, *rest = _MARKER.split(output)
    places: dict[str, int] = {}
    for name, following in zip(rest[::2], rest[1::2], strict=True):
        if len(places) == _MOST // 2 and len(rest) // 2 > _MOST:
            text += f"[ddplab left out {len(rest) // 2 - _MOST:,} displays from here on]\n"
        places[name] = len(text)
        text += following
    names = list(places)
    names[_MOST // 2 : -_MOST // 2] = []
    files = {name: folder.shown(rank, name) for name in names}
    return text, [
        Shown([rank], places[name], pickle.loads(file.read_bytes()))
        for name, file in files.items()
        if file.exists()
    ]


@functools.cache
def _formatter() -> Callable[[object], tuple[dict[str, Any], Any]]:
    import IPython.display  # noqa: F401 (for a DisplayHandle)
    from IPython.core.formatters import DisplayFormatter
    from IPython.core.pylabtools import print_figure

    formatter: Any = DisplayFormatter()
    formatter.formatters["image/png"].for_type("matplotlib.figure.Figure", print_figure)
    formatter.ipython_display_formatter.enabled = True
    return functools.partial(formatter.format)


def _publish(folder: Folder, rank: int, data: dict[str, Any]) -> None:
    if data.keys() == {"text/plain"}:
        print(data["text/plain"])
    elif data:
        name = uuid.uuid4().hex
        folder.shown(rank, name).write_bytes(pickle.dumps(data))
        sys.stdout.flush()
        os.write(1, f"\x1b]ddplab;{name}\x07".encode())


def _draw_bars_as_text(notebook: Any) -> None:
    text = sys.modules["tqdm.std"]
    notebook.tqdm = notebook.tqdm_notebook = text.tqdm
    notebook.trange = notebook.tnrange = text.trange
