"""nbval shows that each solution passes on the page. Here they meet wrong answers too."""

import re

import nbformat
import pytest

from ddplab import course
from ddplab.course.exercises import EXERCISES
from notebooks import build

CHECK = re.compile(r'course\.check\("(\w+)", (\w+)\)')
IMPORTS = (
    "import torch, torch.distributed as dist\nfrom torch import nn\nfrom ddplab import patterns\n"
)

# For each exercise that starts as a stub: the change to its solution that makes a typical mistake.
# The others start as their typical mistake.
MISTAKES = {
    "share_seed": ("dist.broadcast(", "dist.get_rank() or dist.broadcast("),
    "global_mean": ("[losses.sum(), len(losses)]", "[losses.mean(), 1]"),
    "ring_sum": ("tensor = incoming", "tensor = total"),
    "average_gradients": ("/= dist.get_world_size()", "/= 1"),
    "stop_together": ("dist.all_reduce(stop)", "dist.broadcast(stop, 0)"),
    "my_shard": ("length, dist", "length - length % dist.get_world_size(), dist"),
    "gather_all": ("part[:size]", "part"),
    "restore_order": ("return ordered", "return values.sort().values"),
    "global_accuracy": (".sum(), len(labels)", ".float().mean(), 1"),
    "histogram": (".clamp(max=bins - 1)", ""),
    "mae_module": ("self.sums.clone()", "self.sums"),
    "locate": ("rank // ranks_per_node, rank % ranks_per_node", "rank % 2, rank // 2"),
    "worker_shard": ("[worker::workers]", ""),
    "who_is_behind": ("< max(", "== min("),
    "slowest_rank": ("everyone.index(max(everyone))", "max(everyone)"),
    "epoch_orders": ("set_epoch(epoch)", "set_epoch(0)"),
}


def saved(folder):
    cells = (c for path in folder.glob("*.ipynb") for c in nbformat.read(path, 4).cells)
    return {
        m[1]: cell
        for cell in cells
        if cell.cell_type == "code" and (m := CHECK.search(cell.source))
    }


LESSONS, SOLUTIONS = saved(build.HERE), saved(build.HERE / "solutions")


def verdict(source):
    names = {}
    exec(IMPORTS + CHECK.sub("", source), names)
    name, function = CHECK.search(source).groups()
    return course.check(name, names[function])


def shown(cell):
    return cell.outputs[-1].data["text/plain"]


@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_passes_and_the_learners_cell_does_not(name):
    """nbval runs these cells again, and compares."""
    assert shown(SOLUTIONS[name]).startswith("Passed")
    assert shown(LESSONS[name]).startswith("Not solved yet" if name in MISTAKES else "Not yet")


@pytest.mark.parametrize("name", MISTAKES)
def test_a_typical_mistake_fails_with_its_input_and_a_hint(name):
    old, new = MISTAKES[name]
    assert old in SOLUTIONS[name].source
    result = verdict(SOLUTIONS[name].source.replace(old, new))
    assert not result and "smallest input that fails" in result.message
    assert "Hint: " in result.message and result.run._report.trace.cutoff is None


def test_each_lesson_has_two_exercises_and_there_are_ten_puzzles():
    counts = {s.stem: len(CHECK.findall(s.read_text(encoding="utf-8"))) for s in build.sources()}
    assert counts.pop("puzzles") >= 10
    assert {name for name, count in counts.items() if count < 2} == {"00_start_here", "playground"}


def test_a_shortcut_a_crash_and_bad_input():
    def shortcut(tensor):
        import torch

        torch.distributed.all_reduce(tensor)
        return tensor

    assert "do it without all_reduce" in course.check("ring_sum", shortcut).message
    crashed = course.check("locate", lambda a, b: {}["<b>"])
    assert "KeyError" in crashed.message and "&lt;b&gt;" in crashed._repr_html_()
    assert "samples from 100 to 200" in course.check("break_the_loop", lambda: (1, 2)).message
    with pytest.raises(KeyError, match="Did you mean 'ring_sum'"):
        course.check("ringsum", shortcut)
    with pytest.raises(TypeError, match="without brackets"):
        course.check("ring_sum", 3)
