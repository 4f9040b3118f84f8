"""What all widgets are made of. It uses nothing that ipywidgets 7.7 lacks.

A widget must never show the result of earlier settings, so each part is emptied before a change.

A sweep's map made of buttons, each of which opens its run.
"""

import html as escaping
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import ipywidgets as w

from ddplab._display.figures.canvas import Picture
from ddplab._display.figures.sweep_map import Key, Map
from ddplab._display.report import contents, html
from ddplab._trace import words
from ddplab._trace.report import Report


class Panel(w.VBox):  # type: ignore[misc]
    def __repr__(self) -> str:
        return "<widget: run this cell in JupyterLab to use it>"


def row(*controls: Any) -> Any:
    return w.HBox(controls, layout={"flex_flow": "row wrap"})


def slider(name: str, value: int, low: int, high: int) -> Any:
    return w.IntSlider(value, low, high, description=name, continuous_update=False)


def picture(draw: Callable[..., Picture], *controls: Any, steps: Any = None) -> Any:
    """An image that is drawn again, from the controls' values, whenever one changes.

    `steps` is the control that only moves through one run. Playing it must not flicker.
    """
    image = w.Image(format="png", layout={"max_width": "100%", "width": "1000px"})
    trouble, again = w.HTML(), w.Button(description="Draw again", layout={"display": "none"})

    def redraw(change: Any = None) -> None:
        trouble.value, again.layout.display = "", "none"
        if not isinstance(change, dict) or change["owner"] is not steps:
            image.layout.visibility = "hidden"
        try:
            image.value = draw(*(control.value for control in controls)).png()
            image.layout.visibility = "visible"
        except (Exception, KeyboardInterrupt) as error:
            if change is None:  # The cell is still running, and shows the error itself.
                raise
            image.layout.visibility, again.layout.display = "hidden", None
            trouble.value = _told(error)

    for control in controls:
        control.observe(redraw, "value")
    again.on_click(redraw)
    redraw()
    return w.VBox([trouble, again, image])


def runner(label: str, work: Callable[[], str], controls: Sequence[Any]) -> list[Any]:
    """A button, and room for the HTML that `work` returns. Changing a control empties it."""
    button, result = w.Button(description=label, button_style="primary"), w.HTML()

    def run(_: object) -> None:
        try:
            button.disabled, result.value = True, "Running…"
            result.value = work()
        except (Exception, KeyboardInterrupt) as error:
            result.value = _told(error)
        finally:
            button.disabled = False

    def empty(_: object) -> None:
        result.value = ""

    button.on_click(run)
    for control in controls:
        control.observe(empty, "value")
    return [button, result]


def report_widget(run: Report) -> str:
    """As HTML, with a picture if the run has a problem."""
    page = html.fragment(contents.condensed(run))
    if not run.is_clean and (png := html.picture(run)):
        source = f"data:image/png;base64,{png}"
        page += f'<img alt="a picture of the run" style="max-width:100%" src="{source}">'
    return page


def _told(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    return escaping.escape(f"{type(error).__name__}: {error}")


_MOST_SQUARES = 1000  # Each takes three widgets, and a browser is slow to show thousands.


def sweep_buttons(given: Map, opened: Callable[[Key], tuple[str, Report]]) -> Any:
    """`opened` gives a square's sentence and its report."""
    if len(given.squares) > _MOST_SQUARES:
        raise ValueError(
            f"A widget holds at most {_MOST_SQUARES:,} runs. Use figure(), and runs[...] for one."
        )
    result = w.HTML("Choose a square to see its run.")
    squares: dict[Key, Any] = {}

    def choose(chosen: Key) -> None:
        result.value = ""
        for key, button in squares.items():
            button.layout.border = "3px solid #0072B2" if key == chosen else None
        sentence, report = opened(chosen)
        result.value = f"<p><b>{escape(sentence)}</b></p>{report_widget(report)}"

    def square(key: Key) -> Any:
        look, layout = given.look(key), {"width": "auto", "padding": "0"}
        button = squares[key] = w.Button(description=look.symbol, layout=layout)
        button.tooltip, button.style.button_color = look.meaning, look.ground
        button.add_class(f"ddplab-on-{'dark' if look.ink == 'white' else 'light'}")
        button.on_click(lambda _: choose(key))
        return button

    parts = [w.HTML(_STYLE + f"<b>{escape(given.summary)}</b>")]
    for heading, columns in given.blocks():
        cells = [_label(given.last_keyword), *map(_label, columns.values())]
        for size in given.sizes:
            cells += [_label(words.plural(size, "rank")), *(square((size, *v)) for v in columns)]
        tracks = f"max-content repeat({len(columns)}, minmax(40px, max-content))"
        layout = {"grid_template_columns": tracks, "overflow": "auto"}
        if heading:
            parts.append(w.Label(heading))
        parts.append(w.GridBox(cells, layout=layout))
    parts.append(w.Label(" · ".join(f"{look.symbol} {look.meaning}" for look in given.used_looks)))
    return Panel([*parts, result])


# In ipywidgets 7, a button's style has no colour for its text.
_STYLE = (
    "<style>.jupyter-button.ddplab-on-dark{color:white;font-weight:bold}"
    ".jupyter-button.ddplab-on-light{color:#222;font-weight:bold}</style>"
)


def _label(text: str) -> Any:
    return w.Label(text, layout={"display": "flex", "justify_content": "center"})
