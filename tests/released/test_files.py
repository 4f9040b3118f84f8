"""Recordings and saved runs of a release open whole. Each lies beside that release's report."""

import base64
import json
import struct
from collections import Counter

import msgspec
import pytest
from click.testing import CliRunner

import ddplab
from ddplab import course
from ddplab._cli import main
from ddplab._diagnose import diagnose
from ddplab._trace import files
from tests.released import HERE

FOLDERS = sorted(path.parent for path in HERE.glob("*/files/*/saved.json"))
each_job = pytest.mark.parametrize("folder", FOLDERS, ids=lambda f: f"{f.parts[-3]}-{f.name}")
FACTS = ("names", "step", "pass", "passend", "model", "counted")
WORDING = ("message", "fix", "why", "what", "checked", "notes")


@pytest.fixture(autouse=True, params=[0, 1], ids=["today", "after the next format"])
def present_format(request, monkeypatch):
    monkeypatch.setattr(files, "FORMAT", files.FORMAT + request.param)


def assert_holds(new, old, path="", reworded=()):
    """All that `old` has is in `new`, which may have more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{path}.{key}"
            if key not in reworded:
                assert_holds(new[key], value, f"{path}.{key}", reworded)
    elif isinstance(old, list):
        assert len(new) == len(old), path
        for number, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{path}[{number}]", reworded)
    else:
        assert new == old, path


@each_job
@pytest.mark.parametrize("name", ["recording", "saved.json"])
def test_explain_gives_the_released_report(folder, name, tmp_path):
    options = ["--json", str(tmp_path / "now.json"), "--html", str(tmp_path / "now.html")]
    result = CliRunner().invoke(main, ["explain", str(folder / name), *options])
    assert result.exit_code == 1 and "train.py" in result.output
    then = json.loads((folder / name).with_suffix(".report.json").read_bytes())
    assert_holds(json.loads((tmp_path / "now.json").read_bytes()), then, reworded=WORDING)
    assert "data:image/png" in (tmp_path / "now.html").read_text(encoding="utf-8")


@each_job
def test_a_saved_run_loses_nothing(folder, tmp_path):
    then = json.loads((folder / "saved.json").read_bytes())
    run = ddplab.load(folder / "saved.json")
    assert (run.status, run.outputs) == (then["status"], then["outputs"])
    assert_holds(msgspec.to_builtins(run.findings), then["findings"])
    for rank, state in enumerate(then["ranks"]):
        ids = struct.iter_unpack("<I", base64.b64decode(state["ids"][1]))
        made = [then["calls"][call_id] for (call_id,) in ids]
        assert_holds(msgspec.to_builtins(course.calls(run, rank)), made)
        assert len(run._report.trace.ranks[rank].facts) == len(state["facts"]) > 0
    assert [f.kind for f in diagnose(run._report.trace)[1]] == [f.kind for f in run.findings]

    run.save(tmp_path / "again.json")
    assert str(ddplab.load(tmp_path / "again.json")) == str(run)


def test_a_saved_comparison_loses_nothing():
    path = HERE / "89967b1" / "files" / "comparison.json"
    then, run = json.loads(path.read_bytes()), ddplab.load(path)
    assert (run.comparison, run.checked, run.notes) == ("differs", then["checked"], then["notes"])
    now = json.loads(msgspec.json.encode([run._report.comparison, run.findings]))
    assert_holds(now, [then["comparison"], then["findings"]])
    assert len(run.comparison_figure().axes[0].lines[0].get_ydata()) == 2


@each_job
def test_a_recording_loses_nothing(folder):
    run = ddplab.explain(folder / "recording")
    paths = sorted((folder / "recording").iterdir())
    assert run.world_size == len(paths) == 2
    for rank, path in enumerate(paths):
        events = [json.loads(line) for line in path.read_bytes().splitlines()]
        defined = {event[1]: event[2] for event in events if event[0] == "define"}
        begun = [event for event in events if event[0] == "begin"]
        assert_holds(msgspec.to_builtins(course.calls(run, rank)), [defined[e[1]] for e in begun])

        state = run._report.trace.ranks[rank]
        assert list(state.began) == [event[2] for event in begun]
        assert len(state.did) == sum(event[0] == "did" for event in events)
        facts = Counter(event[0] for event in events if event[0] in FACTS)
        assert Counter(type(fact).__name__.lower() for fact in state.facts) == facts
