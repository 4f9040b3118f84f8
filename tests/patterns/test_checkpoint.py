"""`save_checkpoint` and `load_checkpoint`, with plain and sharded tensors."""

import argparse
import collections
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from ddplab import patterns as p
from tests.patterns.helpers import errors_on_ranks, on_ranks
from tests.patterns.models import network, train, whole


def test_a_checkpoint_is_rank_zeros_and_a_failed_save_keeps_the_last(tmp_path):
    path = tmp_path / "new" / "last.pt"

    def program(rank):
        for epoch in range(5):
            p.save_checkpoint({"weights": torch.full([100_000], epoch), "by": rank}, path)
            state = p.load_checkpoint(path)
            assert state["by"] == 0 and (state["weights"] == epoch).all()
        with pytest.raises(Exception, match="local object"):
            p.save_checkpoint(lambda: 0, path)
        return p.load_checkpoint(path)["weights"][0].item()

    assert on_ranks(program) == [4] * 3 and list(path.parent.iterdir()) == [path]


def test_a_missing_file_is_the_same_error_on_every_rank(tmp_path):
    p.save_checkpoint(1, tmp_path / "0.pt")

    def program(rank):
        with pytest.raises(FileNotFoundError, match=r"On rank 1.*1.pt") as caught:
            p.load_checkpoint(tmp_path / f"{rank}.pt")
        return isinstance(caught.value, ValueError)

    assert on_ranks(program, 2) == [True, True]


def test_what_jobs_usually_save_loads_without_a_warning(tmp_path):
    state = {
        "best": np.float64(0.5),
        "args": argparse.Namespace(lr=np.float32(0.1), data=Path("café"), sizes=(1, 2)),
        "numpy": [np.int64(3), np.bool_(True), np.array(["a"]), np.eye(2), np.random.get_state()],
    }
    with warnings.catch_warnings(action="error"), torch.serialization.safe_globals([np.dtype]):
        p.save_checkpoint(state, tmp_path / "c.pt")
        assert repr(p.load_checkpoint(tmp_path / "c.pt")) == repr(state)
        allowed = torch.serialization.get_safe_globals()
    assert np.dtype in allowed and argparse.Namespace not in allowed


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    "holder",
    [
        lambda thing: thing,
        lambda thing: argparse.Namespace(thing=thing),
        lambda thing: np.array([thing], dtype=object),
    ],
    ids=["bare", "Namespace", "array"],
)
def test_code_in_a_file_warns_at_saving_and_never_runs(holder, tmp_path):
    with pytest.warns(UserWarning, match=r"will refuse it: it holds \w+\.mkdir\. "):
        p.save_checkpoint(holder(MakesAFolder(tmp_path / "made")), tmp_path / "c.pt")
    with pytest.raises(ValueError, match="mkdir"):
        p.load_checkpoint(tmp_path / "c.pt")
    assert not (tmp_path / "made").exists()


def test_every_rank_is_warned_of_what_will_not_load(tmp_path):
    def program(rank):
        for state in (torch.nn.Linear(1, 1), collections.defaultdict(list, a=[1]), range(3)):
            with pytest.warns(UserWarning, match="will refuse it"):
                p.save_checkpoint(state, tmp_path / "c.pt")
            with pytest.raises(ValueError, match="Weights only load failed"):
                p.load_checkpoint(tmp_path / "c.pt")

    on_ranks(program, 2)


def test_a_sharded_model_and_its_optimizer_come_back_as_they_were(tmp_path):
    def save_and_load(rank):
        for kind in ("fsdp", "hsdp"):
            model, optimizer = network(kind)
            train(model, optimizer)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            p.save_checkpoint(state, tmp_path / kind)
            saved = whole(model)
            again, its_optimizer = network(kind, seed=1)
            state = p.load_checkpoint(tmp_path / kind)
            again.load_state_dict(state["model"])
            its_optimizer.load_state_dict(state["optimizer"])
            train(model, optimizer), train(again, its_optimizer)
            assert_close(whole(again), whole(model), rtol=0, atol=0)
        return saved

    def on_other_ranks(rank):
        model, _ = network("fsdp", seed=1)
        model.load_state_dict(p.load_checkpoint(tmp_path / "fsdp")["model"])
        with pytest.raises(ValueError, match="which 3 ranks cannot form"):
            p.load_checkpoint(tmp_path / "hsdp")
        return whole(model), p.load_checkpoint(tmp_path / "hsdp", whole=True)["model"]

    saved = on_ranks(save_and_load, 4)[0]
    assert_close(on_ranks(on_other_ranks, 3), [(saved, saved)] * 3)
    for load in (p.load_checkpoint, torch.load):
        assert_close(load(tmp_path / "hsdp")["model"], saved, rtol=0, atol=0)


def test_a_shard_is_never_taken_for_the_whole(tmp_path):
    def program(rank):
        model, _ = network("fsdp")
        state, path = model.state_dict(), tmp_path / "c.pt"
        shard = state["0.weight"]
        torch.save(state, tmp_path / f"{rank}.pt")
        assert p.load_checkpoint(tmp_path / f"{rank}.pt")["0.weight"].equal(shard)
        copies = shard.redistribute(placements=[torch.distributed.tensor.Replicate()])
        assert copies.to_local().equal(shard.full_tensor())
        (mean := p.Mean()).update(shard)
        for attempt in [
            lambda: p.save_checkpoint(argparse.Namespace(state=state), path),
            lambda: p.load_checkpoint(tmp_path / "0.pt"),
            lambda: p.on_rank_zero(lambda: state),
            lambda: p.on_rank_zero(lambda: copies),
            lambda: p.all_gather_ragged(state),
            lambda: p.all_gather_padded(shard),
            lambda: p.ring_all_reduce(shard),
            mean.compute,
        ]:
            with pytest.raises(ValueError, match="only one rank's shard"):
                attempt()
        with pytest.raises(ValueError, match="disagree on the sharded tensor"):
            p.save_checkpoint(state if rank == 0 else None, path)
        alone = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "shard"))["shard"]
        p.save_checkpoint(torch.distributed.tensor.ones(2, device_mesh=alone), path)

    assert all("Use save_job" in message for message in errors_on_ranks(program, 2))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.pt", "1.pt"]
