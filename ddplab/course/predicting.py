"""The widget for a prediction: a multiple-choice question to answer before running a cell.

The first answer is saved with the learner's progress, and cannot be changed. Whether it was right
is folded away, so that the learner can run the cell first and see for themselves.
"""

import html
from typing import Any

import ipywidgets as w

from ddplab._display.palette import ALARM, FINE
from ddplab.course import learner_progress
from ddplab.course.learner_progress import Option

_FOLD = '<details><summary style="display: list-item; cursor: pointer">{}</summary>{}</details>'


def predict(name: str) -> Any:
    """Show the options of a lesson's prediction. Your first choice is kept."""
    for lesson in learner_progress.all_lessons():
        if name in lesson.predictions:
            return _Prediction(name, lesson.predictions[name])
    raise KeyError(f"There is no prediction named {name!r}.")


class _Prediction(w.VBox):  # type: ignore[misc]
    def __init__(self, name: str, options: list[Option]) -> None:
        self._name, self._options = name, {option.text: option for option in options}
        self._choice = w.RadioButtons(
            options=list(self._options), value=None, layout={"width": "max-content"}
        )
        self._button = w.Button(description="Commit", button_style="primary", disabled=True)
        self._reply = w.HTML()
        super().__init__([self._choice, self._button, self._reply])
        self._choice.observe(self._on_choice, "value")
        self._button.on_click(self._on_commit)
        if earlier := self._earlier_choice():
            self._lock(earlier)

    def __repr__(self) -> str:
        return "\n".join(f"( ) {text}" for text in self._options)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """A reader without a kernel sees only the plain text, which ipywidgets would truncate."""
        return super()._repr_mimebundle_(**options) | {"text/plain": repr(self)}

    def _earlier_choice(self) -> str:
        made = (
            e.choice
            for e in learner_progress.entries()
            if (e.kind, e.name) == ("predicted", self._name)
        )
        return next((choice for choice in made if choice in self._options), "")

    def _on_choice(self, _: object) -> None:
        self._button.disabled = False

    def _on_commit(self, _: object) -> None:
        choice = self._earlier_choice() or self._choice.value
        learner_progress.add_entry(learner_progress.Entry("predicted", self._name, choice))
        self._lock(choice)

    def _lock(self, choice: str) -> None:
        self._choice.value, self._choice.disabled = choice, True
        self._button.layout.display = "none"
        why_not = html.escape(self._options[choice].why_not)
        verdict, colour = ("No.", ALARM) if why_not else ("Yes.", FINE)
        explanation = f'<div><b style="color: {colour}">{verdict}</b> {why_not}</div>'
        self._reply.value = _FOLD.format(
            "Committed. Run the next cells, and then see if you were right.", explanation
        )
