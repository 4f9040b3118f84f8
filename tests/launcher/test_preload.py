"""The fork server imports the libraries that the launching process has. Ranks must not notice."""

import json
import os
import shutil

import pytest

from ddplab._launcher import preload
from ddplab._trace.user_files import PACKAGE
from tests.helpers import python, write

PROGRAM = """
    import importlib, json, pathlib, sys
    import ddplab

    def look(rank, names):
        return [name for name in names if name in sys.modules]

    def use(rank):
        import accelerate, lightning, pytorch_lightning, scipy.stats, torch, torchmetrics
        import matplotlib.pyplot as plt
        from sklearn import datasets, metrics, model_selection

        mean = torchmetrics.MeanMetric()
        mean.update(rank)
        plt.plot([1, 2])[0].figure.savefig(f"{rank}.png")
        x, y = datasets.make_classification(random_state=0)
        return {
            "ranks": [
                lightning.pytorch.utilities.rank_zero_only.rank,
                pytorch_lightning.utilities.rank_zero_only.rank,
                torchmetrics.utilities.prints.rank_zero_only.rank,
                accelerate.Accelerator(cpu=True).process_index,
            ],
            "mean": mean.compute().item(),
            "score": metrics.roc_auc_score(y, y) * metrics.pairwise_distances(x).diagonal().max(),
            "random": [scipy.stats.norm.rvs(), model_selection.train_test_split(range(99))[0]],
        }

    def edited(rank):
        return importlib.import_module("mine").VALUE

    names = sys.argv[1:]
    seen = {"before": ddplab.launch(look, 1, args=(names,)).results[0]}
    for name in [*names, "mine"]:
        importlib.import_module(name)
    seen["after"] = ddplab.launch(look, 1, args=([*names, "mine"],)).results[0]
    seen["used"] = ddplab.launch(use, 2).results
    pathlib.Path("mine.py").write_text("VALUE = 2")
    seen["edited"] = ddplab.launch(edited, 1).results[0]
    pathlib.Path("seen.json").write_text(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preload")
    write(folder / "mine.py", "VALUE = 1")
    done = python(write(folder / "program.py", PROGRAM), *preload.TESTED, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.slow
def test_a_library_is_ready_in_the_ranks_only_once_we_have_imported_it(seen):
    assert seen["before"] == [] and seen["after"] == list(preload.TESTED)


@pytest.mark.slow
def test_each_library_works_in_a_forked_rank_and_knows_which_it_is(seen):
    for rank, used in enumerate(seen["used"]):
        assert (used["ranks"], used["mean"], used["score"]) == ([rank] * 4, 0.5, 0)


@pytest.mark.slow
def test_the_ranks_do_not_share_their_random_numbers(seen):
    first, second = (used["random"] for used in seen["used"])
    assert first[0] != second[0] and first[1] != second[1]


@pytest.mark.slow
def test_an_edit_to_the_users_module_still_counts(seen):
    assert seen["edited"] == 2


def test_a_users_file_with_a_librarys_name_is_not_preloaded(tmp_path):
    write(tmp_path / "lightning.py", "")
    code = "import lightning; from ddplab._launcher import preload; print(preload.in_use())"
    assert python("-c", code, cwd=tmp_path).stdout == "{}\n"


@pytest.mark.slow
def test_an_edit_to_a_pattern_reaches_the_next_launch(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "ddplab")
    program = """
        import ddplab.patterns.ring

        def read(rank):
            return getattr(ddplab.patterns.ring, "EDITED", False)

        before = ddplab.launch(read, 1).results
        with open(ddplab.patterns.ring.__file__, "a") as file:
            file.write("EDITED = True\\n")
        print(before, ddplab.launch(read, 1).results)
    """
    # Python looks in the script's folder first, so the script imports and edits the copy.
    done = python(write(tmp_path / "mine.py", program), env=os.environ | {"PYTHONSAFEPATH": ""})
    assert done.stdout == "[False] [True]\n", done.stderr
