"""Makes the notebooks from their sources, and runs them: `python notebooks/build.py [NAME...]`.

A source is Markdown, whose `python` blocks become cells. It has these markers:

- In an exercise, the lines after `# --- learner` go into the lesson, and those after
  `# --- solution` into its solutions, each up to `# ---`. The solutions notebook has the imports
  and the sections that hold exercises, without their tagged cells.
- A block that opens with `python tags=["test"]` tests the lesson. A learner's copy leaves it out.
- The second paragraph is `**25 minutes.** You will ...`, which the start page lists.
- A prediction is a paragraph ``**Predict `name`:** question``, directly followed by its options:
  one `- [x] right`, and several `- [ ] wrong // why not`. The next quotation that starts with
  `> **Answer:**` answers it, and a learner's copy folds that. A released name must stay.
- A paragraph of the introduction that starts with `**Words.**` goes into the folded box of words.
"""

import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import jupytext
import msgspec
import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode, v4

from ddplab.course import learner_progress

HERE = Path(__file__).parent
VERSIONS = re.compile(
    r"^ *# --- learner\n(?P<learner>.*?)^ *# --- solution\n(?P<solution>.*?)^ *# ---$\n?",
    re.MULTILINE | re.DOTALL,
)
PREDICTION = re.compile(
    r"^\*\*Predict `(?P<name>[\w-]+)`:\*\*(?P<question>.*)\n(?P<options>(?:- \[[ x]\] .*\n)+)",
    re.MULTILINE,
)
OPENING = re.compile(
    r"# (?P<title>.*)\n\n\*\*(?P<time>.*?) minutes.*?\*\* You will (?P<goal>.*?)\.\s"
)
TRACKS = {"00": "Track 1: data-parallel training", "13": "Track 2: beyond DDP", "p": "Practice"}
ANSWER = re.compile(r"^(> \*\*Answer:\*\*.*(?:\n>.*)*)", re.MULTILINE)
WORDS = re.compile(r"\n\n\*\*Words\.\*\*( .*)")
LOAD = "%reload_ext ddplab"  # Unlike %load_ext, it has nothing to say the second time.
TEST = "# This cell tests the lesson. Your own copy leaves it out."
BOX = """\
<details>
<summary>Words and tools, if you start here</summary>

- A **rank** is one process of a job, and their number is the **world size**. A **collective** is \
a call that all ranks make together.{words}
- `%%ranks 2` runs a cell in two processes, each with its own `rank` and `world_size`. \
`ddplab.launch(f, 2)` does that for a function `f(rank)`.
- Both give a run, which `--as name` keeps. It has a `status`, each rank's `outputs` and \
`results`, and `findings`: the problems that ddplab found.
- What a `%%ranks` cell makes or changes ends with it, unless `--keep name` brings rank 0's back. \
`--timeline` draws a clean run too, and `--no-timeline` draws nothing.
- A failed run raises only with `--check`, or in `launch` without `check=False`.
- `course.digits()` gives the course's data: 8×8 pictures of digits, for training and for \
validation. `course.classifier()` is its small model, and `course.trained_classifier()` that model \
after a few steps.
- `course.predict` asks you to commit to a prediction, and `course.check` tries your answer to an \
exercise on real ranks. `patterns` holds correct code for your own jobs.
- If the first cell finds no module `ddplab`, start Jupyter with `ddplab lab`, or run \
`%pip install "PATH[course]"` with the path of its wheel or checkout. It is not on PyPI.

</details>"""
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def sources() -> list[Path]:
    return sorted((HERE / "source").glob("*.md"))


def notebooks(source: Path) -> Iterator[tuple[Path, NotebookNode]]:
    """The lesson and, if it has exercises, its solutions. Neither has been run."""
    header = "---\njupyter:\n  jupytext:\n    split_at_heading: true\n---\n\n"
    text = _with_predictions(source) + _way_on(source)
    read = jupytext.reads(header + WORDS.sub("", text), "md").cells
    cells = [part for cell in read for part in _with_answers_apart(cell)]
    name, load = f"{source.stem}.ipynb", v4.new_code_cell(LOAD)
    box = v4.new_markdown_cell(BOX.format(words="".join(WORDS.findall(text))))
    set_up = [] if source.stem == "index" else [box, load]
    yield HERE / name, _version([cells[0], *set_up, *cells[1:]], "learner")

    sections: list[list[NotebookNode]] = []
    for cell in cells:
        if cell.cell_type == "markdown" and cell.source.startswith("#"):
            sections.append([])
        sections[-1].append(cell)
    exercises = [c for s in sections if any(VERSIONS.search(c.source) for c in s) for c in s]
    exercises = [cell for cell in exercises if not cell.metadata.get("tags")]
    if exercises:
        title = v4.new_markdown_cell(f"{cells[0].source.splitlines()[0]}: solutions")
        imports = next(cell for cell in cells if cell.cell_type == "code")
        yield HERE / "solutions" / name, _version([title, load, imports, *exercises], "solution")


@functools.cache
def lessons() -> list[learner_progress.Lesson]:
    """What the start page and `course.predict` need to know."""
    found = []
    for source in (source for source in sources() if source.stem != "index"):
        text = source.read_text(encoding="utf-8")
        track = TRACKS[max(first for first in TRACKS if first <= source.stem)]
        title, time, goal = OPENING.match(text).groups()
        exercises = re.findall(r'course\.check\("(\w+)"', text)
        predictions = {
            _name(source, one): [
                learner_progress.Option(option.replace("`", ""), why_not.replace("`", ""))
                for option, why_not in _options(one)
            ]
            for one in PREDICTION.finditer(text)
        }
        file = f"{source.stem}.ipynb"
        found.append(
            learner_progress.Lesson(file, title, track, time, goal, exercises, predictions)
        )
    return found


def _name(source: Path, prediction: re.Match[str]) -> str:
    return f"{source.stem.partition('_')[0]}-{prediction['name']}"


def _options(prediction: re.Match[str]) -> list[tuple[str, str]]:
    lines = (line[len("- [x] ") :] for line in prediction["options"].splitlines())
    return [line.partition(" // ")[::2] for line in lines]


def _with_predictions(source: Path) -> str:
    """Each gets a cell that offers its options, and its answer gets the wrong ones' reasons."""
    text = source.read_text(encoding="utf-8")
    for one in reversed(list(PREDICTION.finditer(text))):
        answered = ANSWER.search(text, one.end()).end()
        reasons = [f"\n> - *{option}* {why_not}" for option, why_not in _options(one) if why_not]
        cell = f'```python\ncourse.predict("{_name(source, one)}")\n```'
        text = (
            f"{text[: one.start()]}**Predict:**{one['question']}\n\n{cell}\n"
            f"{text[one.end() : answered]}\n>\n> Why the others are wrong:\n>{''.join(reasons)}"
            f"{text[answered:]}"
        )
    return text


def _way_on(source: Path) -> str:
    """Links to the next lesson and to the start page."""
    files = [lesson.file for lesson in lessons()]
    if (name := f"{source.stem}.ipynb") not in files:
        return ""
    later = lessons()[files.index(name) + 1 :]
    onward = f"Next: [{later[0].title}]({later[0].file}). " if later else ""
    return f"\n{onward}The [start page](index.ipynb) shows your progress.\n"


def _with_answers_apart(cell: NotebookNode) -> Iterator[NotebookNode]:
    if cell.cell_type != "markdown":
        yield cell
        return
    for part in filter(str.strip, ANSWER.split(cell.source)):
        if ANSWER.match(part):
            unquoted = re.sub(r"(?m)^> ?", "", part)
            yield v4.new_markdown_cell(unquoted, metadata={"tags": ["answer"]})
        else:
            yield v4.new_markdown_cell(part.strip("\n"))


def _version(cells: list[NotebookNode], version: str) -> NotebookNode:
    made = []
    for number, cell in enumerate(cells):
        new = v4.new_code_cell if cell.cell_type == "code" else v4.new_markdown_cell
        text = VERSIONS.sub(lambda match: match[version], cell.source).rstrip()
        tags = cell.metadata.get("tags", [])
        made.append(new(f"{TEST}\n{text}" if "test" in tags else text, id=f"cell-{number}"))
        if tags:
            made[-1].metadata.tags = tags
    return v4.new_notebook(cells=made, metadata=METADATA)


def main(names: list[str]) -> None:
    listed = msgspec.json.format(msgspec.json.encode(lessons()), indent=1) + b"\n"
    if learner_progress.SYLLABUS.read_bytes() != listed:  # A kernel may be reading it.
        learner_progress.SYLLABUS.write_bytes(listed)
    for source in sources():
        if names and not source.name.startswith(tuple(names)):
            continue
        for path, notebook in notebooks(source):
            print(path.relative_to(HERE), flush=True)
            path.parent.mkdir(exist_ok=True)
            NotebookClient(notebook, record_timing=False, store_widget_state=False).execute()
            notebook.metadata = nbformat.from_dict(METADATA)
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main(sys.argv[1:])
