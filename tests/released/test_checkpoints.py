"""Checkpoints and job saves that 89967b1 wrote open whole, and training goes on from them."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

from ddplab import patterns as p
from tests.patterns.helpers import on_ranks

FILES = Path(__file__).parent / "89967b1" / "checkpoints"
RUN_AGAIN = ["same-shuffle"]  # One launch here reads an epoch several times, on purpose.


def script():
    return runpy.run_path(str(FILES / "make.py"))


def test_a_checkpoint_opens_whole():
    state, expected = p.load_checkpoint(FILES / "plain.pt"), script()["plain_state"]()
    assert repr(state) == repr(expected) and state["weights"].equal(expected["weights"])
    assert p.load_checkpoint(FILES / "sharded.pt")["sharded"].equal(torch.arange(6.0))


def test_training_resumes_exactly_and_goes_on_saving_into_the_same_folder(tmp_path):
    folder = shutil.copytree(FILES / "job", tmp_path / "job")

    def program(rank):
        shard = p.load_checkpoint(FILES / "sharded.pt")["sharded"].to_local()
        assert shard.equal(torch.arange(3.0) + 3 * rank)
        made = script()

        def finish(steps_done):
            parts = p.resume_job(made["new_job"](rank), folder)
            assert len(parts["seen"]) == steps_done
            return made["train"](parts, lambda step: step <= 7 and p.save_job(parts, folder))

        return finish(steps_done=4), finish(steps_done=7)

    unbroken = json.loads((FILES / "expected.json").read_text())
    for results, expected in zip(on_ranks(program, 2, ignore=RUN_AGAIN), unbroken, strict=True):
        for result in results:
            assert result["seen"] == expected["seen"]
            for name in ("weight", "mean", "binned"):
                assert result[name] == pytest.approx(expected[name], rel=1e-12)
    assert len(list(folder.glob("save-*"))) == 1
