"""Makes the notebooks from their sources, and runs them: `python notebooks/build.py [NAME...]`.

A source is Markdown, whose `python` blocks become cells. In an exercise, the lines after
`# --- learner` go into the lesson, and those after `# --- solution` into its solutions, each up
to `# ---`. The solutions notebook has the imports and the sections that hold exercises.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode, v4

HERE = Path(__file__).parent
VERSIONS = re.compile(
    r"^ *# --- learner\n(?P<learner>.*?)^ *# --- solution\n(?P<solution>.*?)^ *# ---$\n?",
    re.MULTILINE | re.DOTALL,
)
GUARD = """\
try:
    %load_ext ddplab
except ImportError:
    wheel = "path/to/ddplab-VERSION-py3-none-any.whl"  # or its checkout: it is not on PyPI
    raise ImportError(f'Install ddplab first: %pip install "{wheel}[course]"') from None"""
TOOLS = """\
**The tools**, if you start here:

- `%%ranks 2` runs a cell in two processes, each with its own `rank` and `world_size`. \
`ddplab.launch(f, 2)` does that for a function `f(rank)`.
- Both give a run, which `--as name` keeps. It has a `status`, each rank's `outputs` and \
`results`, and `findings`: the problems that ddplab found.
- A failed run raises only with `--check`, or in `launch` without `check=False`.
- `patterns` holds correct code for your own jobs. `course` draws the figures, and \
`course.check` tries your answers on real ranks."""
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def sources() -> list[Path]:
    return sorted((HERE / "source").glob("*.md"))


def notebooks(source: Path) -> Iterator[tuple[Path, NotebookNode]]:
    """The lesson and, if it has exercises, its solutions. Neither has been run."""
    header = "---\njupyter:\n  jupytext:\n    split_at_heading: true\n---\n\n"
    cells = jupytext.reads(header + source.read_text(encoding="utf-8"), "md").cells
    name, guard = f"{source.stem}.ipynb", v4.new_code_cell(GUARD)
    tools = [v4.new_markdown_cell(TOOLS)] * (source.stem[:2].isdigit() and source.stem[:2] > "00")
    yield HERE / name, _version([cells[0], *tools, guard, *cells[1:]], "learner")

    sections: list[list[NotebookNode]] = []
    for cell in cells:
        if cell.cell_type == "markdown" and cell.source.startswith("#"):
            sections.append([])
        sections[-1].append(cell)
    exercises = [c for s in sections if any(VERSIONS.search(c.source) for c in s) for c in s]
    if exercises:
        title = v4.new_markdown_cell(f"{cells[0].source.splitlines()[0]}: solutions")
        set_up = next(cell for cell in cells if cell.cell_type == "code")
        yield HERE / "solutions" / name, _version([title, guard, set_up, *exercises], "solution")


def _version(cells: list[NotebookNode], version: str) -> NotebookNode:
    made = []
    for number, cell in enumerate(cells):
        new = v4.new_code_cell if cell.cell_type == "code" else v4.new_markdown_cell
        text = VERSIONS.sub(lambda match: match[version], cell.source).rstrip()
        made.append(new(text, id=f"cell-{number}"))
        if tags := cell.metadata.get("tags"):
            made[-1].metadata.tags = tags
    return v4.new_notebook(cells=made, metadata=METADATA)


def main(names: list[str]) -> None:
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
