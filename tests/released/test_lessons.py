"""A learner's copy of a released lesson still runs. `make test-released` runs every one."""

import os
import shutil

import pytest

from tests.course.answering import exercise_cells, verdict
from tests.helpers import python
from tests.released import RELEASES

# These two assert the most about ddplab's own words: the names of calls, and the reports on logs.
USUAL = ("03_inside_ddp.ipynb", "10_reading_a_timeout.ipynb")
if os.environ.get("DDPLAB_TEST_RELEASED") == "all":
    NOTEBOOKS = [
        path for release in RELEASES for path in sorted(release.glob("notebooks/**/*.ipynb"))
    ]
else:
    NOTEBOOKS = [release / "notebooks" / name for release in RELEASES for name in USUAL]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: "/".join(path.parts[-3:]))
def test_it_runs_whole(path, tmp_path):
    shutil.copy(path, tmp_path)
    done = python("-m", "pytest", "--nbval-lax", path.name, cwd=tmp_path)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-5000:]


CELLS = {
    (release.name, name): cell.source
    for release in RELEASES
    for name, cell in exercise_cells(release / "notebooks" / "solutions").items()
}


@pytest.mark.parametrize(("release", "name"), CELLS)
def test_its_solutions_still_pass(release, name):
    """A verdict is an output, and --nbval-lax does not look at those."""
    result = verdict(name, CELLS[release, name])
    assert result, result.message
