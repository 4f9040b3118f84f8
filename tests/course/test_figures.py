"""The data behind each picture, and widgets driven from Python. A browser drives them too."""

import ipywidgets as w
import pytest
import torch

from ddplab import course
from ddplab.course import runs


def test_each_collective_leaves_what_its_title_says():
    after = {op: [seen[op][1] for seen in runs.collectives(2)] for op in runs.collectives(2)[0]}
    assert after == {
        "broadcast": [[1, 2], [1, 2]],
        "reduce": [[11, 22], []],
        "all_reduce": [[11, 22], [11, 22]],
        "gather": [[1, 10], []],
        "all_gather": [[1, 10], [1, 10]],
        "scatter": [[1], [2]],
        "reduce_scatter": [[11], [22]],
        "all_to_all": [[1, 10], [2, 20]],
        "barrier": [[1, 2], [10, 20]],
    }


def test_the_ring_finishes_one_chunk_a_rank_and_then_all():
    history = runs.ring(4)
    assert [[row.count(15) for row in step] for step in history[2:]] == [[n] * 4 for n in range(5)]
    assert "0+1+2+3" in [text.get_text() for text in course.ring_figure(3).axes[0].texts]


@pytest.mark.parametrize(
    ("stage", "hatched"), [("sizes", 0), ("pad", 3), ("gather", 9), ("trim", 0)]
)
def test_padding_is_hatched(stage, hatched):
    (axes,) = course.padding_figure(stage, (4, 2, 3)).axes
    assert sum(bool(patch.get_hatch()) for patch in axes.patches) == hatched


@pytest.mark.parametrize(
    ("setting", "title", "said"),
    [
        ((5, 3, 1, "padded"), "Rank 2 counts sample 0 again", "counted 6 samples of 5"),
        ((5, 3, 1, "drop_last"), "No rank sees samples 3 and 4", "counted 3 samples of 5"),
        ((5, 3, 1, "unpadded"), "A collective in step 2 would hang: rank 2 has no batch", "Hung"),
        ((5, 3, 2, "unpadded"), "Every sample counts once", "counted 5 samples of 5"),
    ],
)
def test_the_sampler_grid_predicts_the_real_run(setting, title, said):
    assert course.sampler_figure(*setting).get_suptitle().startswith(title)
    assert said in str(runs.counting_loop(*setting))


def test_the_timeline_steps_show_source_lines():
    run = course.play("reduce_inside_eval_loop")
    texts = [text.get_text() for text in course.timeline_figure(run, 1).texts]
    assert any(
        text.startswith("ranks 0, 1 ") and text.endswith("all_reduce(loss)") for text in texts
    )
    with pytest.raises(ValueError, match="step must be in"):
        course.timeline_figure(run, 2)


def parts(widget, kind):
    found = [widget] * (type(widget) is kind)
    return found + [
        part for child in getattr(widget, "children", ()) for part in parts(child, kind)
    ]


@pytest.mark.parametrize(
    "make",
    [
        course.collective_widget,
        course.ring_widget,
        course.padding_widget,
        course.sampler_widget,
        lambda: course.timeline_widget(course.play("reduce_inside_eval_loop")),
        lambda: course.bins_widget(torch.linspace(0, 1, 50), torch.arange(50) % 3 == 0),
    ],
)
def test_every_slider_changes_the_picture_at_both_ends(make):
    widget = make()
    image = parts(widget, w.Image)[0]
    for slider in parts(widget, w.IntSlider) + parts(widget, w.SelectionSlider):
        ends = slider.options[::7] if hasattr(slider, "options") else (slider.min, slider.max)
        pictures = set()
        for slider.value in ends:
            pictures.add(bytes(image.value))
        assert len(pictures) == 2


def test_the_playground_runs_what_was_picked():
    widget = course.playground()
    (button,), report = parts(widget, w.Button), parts(widget, w.HTML)[-1]
    button.click()
    assert "Hung: rank 0 took the branch" in report.value
    parts(widget, w.ToggleButtons)[0].value = "fixed"
    parts(widget, w.Dropdown)[1].value = "kill"
    button.click()
    assert "rank 1 was killed" in report.value and not button.disabled
