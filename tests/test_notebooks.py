"""What nbval does not check: that the notebooks were run, from their present sources."""

import collections
import json
import re

import nbformat
import pytest

from ddplab._cli import lab
from ddplab._logs.known_errors import KNOWN_ERRORS
from ddplab.course import learner_progress
from notebooks import build
from tests.helpers import python

BUILT = {path: made for source in build.sources() for path, made in build.notebooks(source)}
LESSONS = [path for path in BUILT if path.parent == build.HERE]
TAUGHT = [source for source in build.sources() if source.stem[:2].isdigit() and source.stem < "17"]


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


def ruff(cells, *options):
    """Checks the cells as one program, with the bodies of `%%ranks` cells in it."""

    def as_python(magic):
        names = re.findall(r"--(?:as|keep) (\w+)", magic[0])
        return " = ".join([*names, "rank = world_size = None"])

    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    code = re.sub(r"%(%|reload_ext).*", as_python, code)
    done = python("-m", "ruff", "check", *options, "--stdin-filename=a.py", input=code)
    assert done.returncode == 0, done.stdout


def learners_cells(path):
    return nbformat.reads(lab.for_the_learner(path.read_bytes()), 4).cells


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_ruff_passes_the_bodies_of_ranks_cells_too(path):
    solutions = BUILT.get(path.parent / "solutions" / path.name)  # An import may be for these.
    exercises = solutions.cells[3:] if solutions else []
    ruff([*BUILT[path].cells, *exercises], "--select=F,E501", "--ignore=F811")


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_the_learners_copy_asserts_nothing_and_needs_no_test_cell(path):
    ruff(learners_cells(path), "--select=F,S101", "--ignore=F811,F401")


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_each_prediction_has_one_folded_answer_before_the_next(path):
    text = "\n".join(cell.source for cell in learners_cells(path))
    marks = re.findall(r"\*\*Predict|<summary>Answer</summary>|\*\*Answer", text)
    assert marks == ["**Predict", "<summary>Answer</summary>"] * (len(marks) // 2)


def test_the_syllabus_was_built_from_the_present_sources():
    assert learner_progress.all_lessons() == build.lessons(), "run `make notebooks`"


@pytest.mark.parametrize("source", TAUGHT, ids=lambda source: source.stem)
def test_a_lesson_has_all_its_parts_and_takes_half_an_hour_at_most(source):
    text = source.read_text(encoding="utf-8")
    (lesson,) = (one for one in build.lessons() if one.file == f"{source.stem}.ipynb")
    assert int(lesson.time) <= 30 and lesson.predictions
    assert text.count("**Predict") == len(lesson.predictions)
    for heading in ("Experiment: ", "Build: ", "Key points", "Further reading"):
        assert text.count(f"\n## {heading}") == 1, heading
    assert "course.check(" in text.partition("## Build: ")[2].partition("\n## ")[0]
    assert "](https://docs.pytorch.org/" in text.partition("## Further reading")[2]


def test_each_prediction_has_one_right_option_which_may_stand_anywhere():
    places = collections.Counter()
    for source in build.sources():
        for one in build.PREDICTION.finditer(source.read_text(encoding="utf-8")):
            lines = one["options"].splitlines()
            is_right = [line.startswith("- [x]") for line in lines]
            assert len(lines) >= 3 and is_right.count(True) == 1, one["name"]
            assert [" // " not in line for line in lines] == is_right, one["name"]
            places[is_right.index(True)] += 1
    assert max(places.values()) < 0.45 * places.total()


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_its_links_and_the_lessons_that_it_names_exist(path):
    text = "\n".join(cell.source for cell in BUILT[path].cells)
    assert all((build.HERE / file).exists() for file in re.findall(r"\]\((\w+\.ipynb)\)", text))
    for number in re.findall(r"[Ll]essons? (\d\d[a-z]?)", text):
        assert list(build.HERE.glob(f"{number}_*.ipynb")), number


def test_a_message_on_the_start_page_stands_in_the_lesson_that_it_leads_to():
    rows = (build.HERE / "source" / "index.md").read_text(encoding="utf-8").splitlines()
    quoted = [(said, row) for row in rows if row[:1] == "|" for said in re.findall('"(.*?)"', row)]
    assert len(quoted) > 10
    for said, row in quoted:
        (file,) = re.findall(r"\((\w+\.ipynb)\)", row)
        cells = json.loads(lab.for_the_learner((build.HERE / file).read_bytes()))["cells"]
        outputs = [c.get("outputs") for c in json.loads((build.HERE / file).read_bytes())["cells"]]
        assert said in json.dumps([cells, outputs]), said


def test_an_error_in_a_log_names_a_lesson_that_exists():
    for number in {error.lesson for error in KNOWN_ERRORS} - {""}:
        assert list(build.HERE.glob(f"{number}_*.ipynb")), number
