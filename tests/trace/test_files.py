import functools
import json
import operator
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

import ddplab
from ddplab._cli import main
from ddplab._diagnose import diagnose
from ddplab._trace.events import Fed, Unwrapped
from ddplab._trace.trace import Trace

FORMAT_1 = Path(__file__).with_name("format_1.json")


def uneven(rank):
    print("héllo from", rank)
    for _ in range(2 - rank):
        dist.all_reduce(torch.ones(2))
    dist.barrier()


@pytest.mark.parametrize("program", [uneven, lambda rank: 1 / rank], ids=["hung", "failed"])
def test_a_saved_run_comes_back_whole(program, tmp_path):
    run = ddplab.launch(program, check=False)
    run.save(tmp_path / "run.json")
    loaded = ddplab.load(tmp_path / "run.json")
    assert (loaded.status, loaded.findings, loaded.outputs) == (
        run.status,
        run.findings,
        run.outputs,
    )
    status, findings = diagnose(loaded._report.trace)  # without the lines, which are not saved
    assert (status, findings[0].sites) == (run.status, run.findings[0].sites)
    assert (loaded.checked, loaded.notes) == (run.checked, run.notes)
    assert str(loaded) == str(run) and loaded.timeline()._repr_png_() == run.timeline()._repr_png_()


def test_results_are_not_saved(tmp_path):
    ddplab.launch(lambda rank: "secret".upper(), 1).save(tmp_path / "run.json")
    assert "SECRET" not in (tmp_path / "run.json").read_text()
    with pytest.raises(ddplab.RunError, match="no results"):
        _ = ddplab.load(tmp_path / "run.json").results


def test_format_1_still_opens():
    """Never regenerate format_1.json: it stands for the old files that users still have."""
    run = ddplab.load(FORMAT_1)
    assert (run.status, run.outputs) == ("hung", ["héllo from 0\n", "héllo from 1\n"])
    assert run.findings[0].message == "rank 0 ran line 8 twice, rank 1 once."
    assert diagnose(run._report.trace)[1][0].kind == "uneven-steps"
    assert run.timeline()._repr_png_().startswith(b"\x89PNG")


def changed(**changes):
    return json.dumps(json.loads(FORMAT_1.read_bytes()) | changes).encode()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (lambda: b"", "not a file that Run.save"),
        (lambda: b"\x80\x04cos\nsystem\n", "not a file that Run.save"),
        (lambda: FORMAT_1.read_bytes()[:500], "not a file that Run.save"),
        (lambda: changed(calls=[]), "not a file that Run.save"),
        (lambda: changed(world_size=3), "some ranks are missing"),
        (lambda: changed(format=0), "not a file that Run.save"),
        (lambda: changed(format=99), "has format 99"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, content, said):
    (tmp_path / "run.json").write_bytes(content())
    with pytest.raises(ValueError, match=said):
        ddplab.load(tmp_path / "run.json")


def test_a_failed_save_names_the_path_and_leaves_nothing(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(OSError, match="taken"):
        ddplab.load(FORMAT_1).save(tmp_path / "taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def numbers(value, path=()):
    """The path to each whole number in some JSON."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers(inner, (*path, key))
    elif type(value) is int:
        yield path


@pytest.mark.parametrize("wrong", [-7, 10**6])
def test_whichever_number_is_out_of_range_the_file_is_shown_or_called_damaged(tmp_path, wrong):
    file = tmp_path / "run.json"
    ddplab.launch(uneven, check=False).save(file)
    text, damaged = file.read_text(), 0
    for *outer, last in numbers(json.loads(text)):
        data = json.loads(text)
        functools.reduce(operator.getitem, outer, data)[last] = wrong
        file.write_text(json.dumps(data))
        result = CliRunner().invoke(main, ["explain", str(file)], catch_exceptions=False)
        assert result.exit_code in (1, 2), (outer, last)
        damaged += result.exit_code == 2 and "damaged" in result.output
    assert damaged >= 8


def test_a_shifted_clock_moves_every_fact_that_has_a_time():
    state = Trace(1).ranks[0]
    state.facts += [Fed(5.0, 0, 0, (), 1), Unwrapped(5.0, 0, 0, 0, 0, (), (), (), 0, ())]
    state.shift(60)
    assert [fact.time for fact in state.facts] == [65, 65]
