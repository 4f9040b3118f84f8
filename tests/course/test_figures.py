"""The course's figures show the right data."""

import pytest
from matplotlib.patches import FancyArrowPatch
from PIL import Image, ImageSequence

from ddplab import course
from ddplab.course import figures, runs
from tests.display.looking import labels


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
    held = [step.held for step in runs.all_reduce_steps("ring", 4)]
    assert [[row.count(15) for row in step] for step in held[2:]] == [[n] * 4 for n in range(5)]
    assert "0+1+2+3" in labels(course.ring_figure(3, view="grid"))


@pytest.mark.parametrize(
    ("way", "steps", "sent"),
    [
        ("ring", 6, ["1.8 MB"] * 4),
        ("naive", 6, ["3.6 MB", "1.2 MB", "1.2 MB", "1.2 MB"]),
        ("tree", 4, ["2.4 MB", "1.2 MB", "2.4 MB", "1.2 MB"]),
    ],
)
def test_the_circle_ends_with_the_sum_everywhere_and_counts_the_bytes(way, steps, sent):
    figure = course.ring_figure(steps, way=way)
    assert figure.get_suptitle().endswith(f"step {steps} of {steps}: every rank has the whole sum")
    assert [label[5:] for label in labels(figure) if label.startswith("sent ")] == sent


def test_the_ring_is_saved_as_a_gif_that_moves(tmp_path):
    course.save_ring_gif(tmp_path / "ring.gif", 2)
    with Image.open(tmp_path / "ring.gif") as gif:
        frames = {frame.convert("RGB").tobytes() for frame in ImageSequence.Iterator(gif)}
    assert len(frames) == 1 + 2 * figures.FRAMES


@pytest.mark.parametrize(("op", "arrows"), [("broadcast", 3), ("gather", 3), ("all_reduce", 12)])
def test_gpus_have_an_arrow_from_each_rank_whose_data_arrives(op, arrows):
    (axes,) = course.cards_figure(op).axes
    assert sum(isinstance(patch, FancyArrowPatch) for patch in axes.patches) == arrows


def test_nobody_leaves_the_drawn_barrier_before_the_last_has_come():
    came, left = zip(*runs.timed_barrier(4), strict=True)
    assert max(came) <= min(left)


def test_small_buckets_set_off_during_backward_and_a_large_one_after_it():
    small, large = (runs.timed_ddp_step(cap)[0] for cap in (4, 50))
    assert len(small.buckets) == 6 and small.buckets[0].start < small.layers[-1]
    assert len(large.buckets) == 1 and large.buckets[0].start >= large.layers[-1]


@pytest.mark.parametrize(
    ("draw", "said"),
    [
        (lambda: course.ring_figure(7), "step must be in range"),
        (lambda: course.ring_figure(float("nan")), "step must be in range"),
        (lambda: course.ring_figure(1, way="tree", view="grid"), "view must be in"),
        (lambda: course.cards_figure("gather", 5), "world_size must be in"),
        (lambda: course.ddp_step_figure(0), "must be above 0"),
        (
            lambda: course.waits_figure(course.play("gather_on_rank_zero")),
            "No deadlock cycle was found",
        ),
    ],
)
def test_a_bad_setting_is_named(draw, said):
    with pytest.raises(ValueError, match=said):
        draw()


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
    texts = labels(course.timeline_figure(run, 1))
    assert texts[-2] == "ranks 0, 1" and texts[-1].endswith("all_reduce(loss)")
    with pytest.raises(ValueError, match="step must be in"):
        course.timeline_figure(run, 2)
