"""Makes a rank behave like the notebook that launched it.

`display()` and `plt.show()` work on a rank: each displayed value is saved to a file, and the
notebook shows it with that rank's output. The rank also takes over what the notebook has set for
its whole process, which is torch's default dtype and the logging configuration.

A rank runs no IPython shell. Libraries look for one, and would then behave as they do in a
notebook: Lightning would refuse DDP, and tqdm would draw a widget that nobody can see.
"""

import base64
import builtins
import functools
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ddplab._launcher.job import Plugin
from ddplab._launcher.protocol import DISPLAY_EVENT, Folder, display_marker
from ddplab._record.startup.ddplab_imports import after_import

_WIDGET = "application/vnd.jupyter.widget-view+json"  # A widget cannot outlive its rank.


def _install_display(folder: Folder, rank: int) -> None:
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
    """Display and close all matplotlib figures, as a notebook does at the end of each cell."""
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
        sys.audit(DISPLAY_EVENT, data)
        name = uuid.uuid4().hex
        folder.display(rank, name).write_bytes(pickle.dumps(data))
        sys.stdout.flush()
        os.write(1, display_marker(name))


def _draw_bars_as_text(notebook: Any) -> None:
    text = sys.modules["tqdm.std"]
    notebook.tqdm = notebook.tqdm_notebook = text.tqdm
    notebook.trange = notebook.tnrange = text.trange


class _Logger(NamedTuple):
    level: int
    propagates: bool
    consoles: list[tuple[int, logging.Formatter | None]]  # each handler's level and format


@dataclass
class NotebookPlugin(Plugin):
    dtype: str | None  # torch's default, if the notebook has imported torch
    loggers: dict[str, _Logger]
    disabled_up_to: int

    @classmethod
    def of_this_process(cls) -> "NotebookPlugin":
        torch, manager = sys.modules.get("torch"), logging.root.manager
        loggers = {
            name: _Logger(logger.level, logger.propagate, _consoles(logger))
            for name, logger in {"root": logging.root, **manager.loggerDict}.items()
            if isinstance(logger, logging.Logger) and (logger.level or logger.handlers)
        }
        dtype = str(torch.get_default_dtype()).removeprefix("torch.") if torch else None
        return cls(dtype, loggers, manager.disable)

    def on_start(self, rank: int, recorder: object, folder: Folder) -> None:
        _install_display(folder, rank)

    def before_program(self) -> None:
        """Unpickling the function imported libraries, which set their own loggers' levels."""
        import torch

        if self.dtype:
            torch.set_default_dtype(getattr(torch, self.dtype))
        logging.disable(self.disabled_up_to)
        for name, theirs in self.loggers.items():
            logger = logging.getLogger(name)
            logger.setLevel(theirs.level)
            if theirs.consoles and not logger.handlers:
                logger.propagate = theirs.propagates
                for level, formatter in theirs.consoles:
                    logger.addHandler(handler := logging.StreamHandler())
                    handler.setLevel(level)
                    handler.setFormatter(formatter)


def _consoles(logger: logging.Logger) -> list[tuple[int, logging.Formatter | None]]:
    """The level and format of each of the logger's console handlers.

    A library's handlers are left out. The library adds them again in the rank, so each line would
    be printed twice.
    """
    package = logger.name.partition(".")[0]
    if package != "__main__" and package in sys.modules:
        return []
    return [
        (handler.level, handler.formatter if type(handler.formatter) is logging.Formatter else None)
        for handler in logger.handlers
        if type(handler) is logging.StreamHandler
    ]
