"""What nbval does not check: that the notebooks were run, from their present sources."""

import json
import re

import nbformat
import pytest

from notebooks import build
from tests.helpers import python

BUILT = {path: made for source in build.sources() for path, made in build.notebooks(source)}


def test_each_notebook_has_a_source():
    found = [*build.HERE.glob("*.ipynb"), *build.HERE.glob("solutions/*.ipynb")]
    assert set(found) == set(BUILT)


@pytest.mark.parametrize("path", BUILT, ids=lambda path: str(path.relative_to(build.HERE)))
def test_it_was_run_from_top_to_bottom(path):
    notebook = nbformat.read(path, 4)
    assert [c.source for c in notebook.cells] == [c.source for c in BUILT[path].cells], (
        "run `make notebooks`"
    )
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert all(output.output_type != "error" for output in outputs)
    assert "widgets" not in notebook.metadata
    for output in outputs:
        output.get("data", {}).pop("image/png", None)
    assert not re.findall(r"site-packages|/tmp/|/home/|/root/|127\.0\.0\.1", json.dumps(outputs))


@pytest.mark.parametrize("source", build.sources(), ids=lambda source: source.stem)
def test_ruff_passes_the_bodies_of_ranks_cells_too(source):
    def as_python(magic):
        return " = ".join([*re.findall(r"--as (\w+)", magic[0]), "rank = world_size = None"])

    lesson = BUILT[build.HERE / f"{source.stem}.ipynb"]
    code = "\n".join(cell.source for cell in lesson.cells if cell.cell_type == "code")
    code = re.sub(r"%(%|load_ext).*", as_python, code)
    done = python(
        "-m",
        "ruff",
        "check",
        "--select=F,E501",
        "--ignore=F811",
        "--stdin-filename=a.py",
        input=code,
    )
    assert done.returncode == 0, done.stdout
