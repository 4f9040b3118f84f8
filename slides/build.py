"""Builds the decks: runs the examples, draws the figures, fills in the parts, and calls Marp.

A part is a Jinja template, with the functions of fillings.py. A built deck holds its pictures.
"""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import jinja2

from slides import schedules
from slides.schedules import Block

HERE = Path(__file__).parent
GUIDE = HERE / "README.md"
_FRONT_MATTER = """\
---
marp: true
theme: ddplab
paginate: true
title: "Why your multi-GPU job hangs"
---
"""


def digest() -> str:
    """A checksum of the decks' own sources, by which a test knows that a rebuild is due."""
    patterns = ["*.py", "examples/*.py", "scripts/*.py", "parts/*", "theme.css", "package.json"]
    files = [file for pattern in patterns for file in HERE.glob(pattern)]
    texts = [file.read_text(encoding="utf-8") for file in sorted(files, key=Path.as_posix)]
    texts += [_banner(block) for block in schedules.DECKS["whole_course"] if block.is_hands_on]
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def _banner(block: Block) -> str:
    """It stands on the slide that stays up while people work."""
    title = schedules.LESSONS[block.part].title
    if block.is_hands_on:
        return f'<div class="banner">Your turn: lesson {title}, {block.minutes} minutes</div>'
    return f'<div class="banner homework">Homework: lesson {title}</div>'


def markdown(deck: str) -> str:
    from slides import fillings  # It imports the frameworks, which takes seconds.

    templates = jinja2.Environment(undefined=jinja2.StrictUndefined)
    templates.globals.update(fillings.BY_NAME)
    slides = []
    for block in schedules.DECKS[deck]:
        banner = _banner(block) if block.part in schedules.LESSONS else ""
        slides += [templates.from_string(slide).render(banner=banner) for slide in block.slides]
    return _FRONT_MATTER + "\n\n---\n\n".join(slides)


def guide() -> str:
    """The guide, with today's schedule under each workshop's heading."""
    text = GUIDE.read_text(encoding="utf-8")
    for workshop in schedules.WORKSHOPS.values():
        heading = f"### {workshop.title}\n\n"
        text = re.sub(rf"{heading}(\|.*\n)+", f"{heading}{workshop.table()}\n", text)
    return text


def main() -> None:
    marp = [HERE / "node_modules" / ".bin" / "marp", "--no-stdin", "--html"]
    marp += ["--theme-set", HERE / "theme.css"]
    browser = os.environ.get("CHROMIUM") or shutil.which("chromium")
    pdf = ["--pdf", "--pdf-notes", *(["--browser-path", browser] if browser else [])]
    for deck in schedules.DECKS:
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(folder, f"{deck}.md"), HERE / "built" / deck
            source.write_text(markdown(deck), encoding="utf-8")
            subprocess.run([*marp, "--output", built.with_suffix(".html"), source], check=True)
            subprocess.run([*marp, *pdf, "--output", built.with_suffix(".pdf"), source], check=True)
    GUIDE.write_text(guide(), encoding="utf-8")
    (HERE / "built" / "sources.sha256").write_text(digest() + "\n")


if __name__ == "__main__":
    main()
