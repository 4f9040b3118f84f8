import re
from pathlib import Path

import pytest

import ddplab
from ddplab._diagnose.rules import KINDS

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[ns]*/README.md")]
TEXTS = {page: page.read_text(encoding="utf-8") for page in sorted(PAGES)}
LINK = re.compile(r'(?:\]\(|src=")([^)#"]+)')
EXAMPLES = [
    code for text in TEXTS.values() for code in re.findall(r"```python\n(.*?)```", text, re.S)
]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs_and_its_assertions_hold(code):
    assert "assert" in code
    exec(code, {"__name__": "__main__"})


def test_links_lead_somewhere():
    links = [(p, link) for p, text in TEXTS.items() for link in LINK.findall(text)]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_each_kind_and_pattern_is_documented():
    assert [kind for kind in KINDS if f"`{kind}`" not in TEXTS[ROOT / "docs/findings.md"]] == []
    rows = re.findall(r"(?m)^\| (`.*?) \|", TEXTS[ROOT / "docs/patterns.md"])
    listed = set(re.findall(r"`(?:with )?([\w.]+)", " ".join(rows)))
    names = {*ddplab.patterns.__all__, *(f"plain.{n}" for n in ddplab.patterns.plain.__all__)}
    assert listed == names - {"plain"}
