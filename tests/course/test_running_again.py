"""Any cell can be run twice, or after going back, and shows what it showed the first time."""

import pytest

from notebooks import build
from tests.course.kernel import lesson

# These cells tell what is there, so they must change. test_workspace.py compares the ghosts'
# number with the real processes.
CHANGING = ("%%writefile", "len(ghosts())")


@pytest.mark.parametrize("name", [source.stem for source in build.sources()])
def test_every_cell_twice_and_then_backwards(name, tmp_path):
    with lesson(name, tmp_path) as kernel:
        first = {}
        doubled = [cell for cell in kernel.cells for _ in range(2)]
        for cell in [*doubled, *reversed(kernel.cells)]:
            shown = kernel.run(cell)
            if not any(sign in cell.source for sign in CHANGING):
                assert shown == first.setdefault(cell.id, shown), cell.source
    assert list(tmp_path.iterdir()) == []
