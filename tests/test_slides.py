import pytest

from slides import build, examples


def test_the_decks_were_built_from_the_present_sources():
    built = (build.HERE / "built" / "sources.sha256").read_text().strip()
    assert built == build.digest(), "run `make slides`"


@pytest.mark.parametrize("name", examples.EXPECTED)
def test_the_code_on_a_slide_does_what_the_slide_says(name):
    kind = examples.EXPECTED[name][1]
    run = build.run(name)
    assert [finding.kind for finding in run.findings] == [kind] * bool(kind)
    assert kind or run.status == "ok"


@pytest.mark.parametrize("part", sorted(build.HERE.glob("parts/*.md")), ids=lambda path: path.stem)
def test_each_slide_has_notes_and_no_code_of_its_own(part):
    for slide in part.read_text(encoding="utf-8").split("\n---\n"):
        assert slide.rstrip().endswith("-->") and "```" not in slide


OVERFLOWS = """slide => {
    const frame = slide.getBoundingClientRect();
    const isOutside = part => {
        const box = part.getBoundingClientRect();
        return Math.max(box.right - frame.right, box.bottom - frame.bottom, frame.top - box.top) > 1
    };
    const isCut = part => part.scrollWidth > part.clientWidth + 1 && part.clientWidth > 0;
    const parts = [...slide.querySelectorAll("*")];
    return parts.filter(part => isOutside(part) || isCut(part)).map(part => part.tagName);
}"""


@pytest.mark.parametrize("deck", build.DECKS)
def test_a_deck_works_offline_and_fits(page, deck):
    address, requests = (build.HERE / "built" / f"{deck}.html").as_uri(), []
    page.on("request", lambda request: requests.append(request.url))
    page.context.set_offline(True)
    page.goto(address)
    for number in range(1, page.locator("svg section").count() + 1):
        slide = page.locator(f"svg.bespoke-marp-active section[id='{number}']")
        assert slide.evaluate(OVERFLOWS) == [], f"slide {number}"
        assert all(image.evaluate("i => i.naturalWidth") for image in slide.locator("img").all())
        page.keyboard.press("ArrowRight")
    assert page.locator("section img").count() > 10
    assert [url for url in requests if not url.startswith((address, "data:"))] == []
