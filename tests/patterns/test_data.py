"""Samplers and streams that divide data among the ranks, and `in_step`."""

import copy
import pickle
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import ddplab
from ddplab import patterns as p
from tests.patterns.helpers import on_ranks


def test_the_eval_sampler_gives_each_sample_once(size):
    def program(rank):
        samplers = [p.EvalSampler(range(length)) for length in range(9)]
        assert all(len(sampler) == len(list(sampler)) for sampler in samplers)
        assert (samplers[0].rank, samplers[0].num_replicas) == (rank, size)
        return list(map(list, samplers))

    for length, shards in enumerate(zip(*on_ranks(program, size), strict=True)):
        assert sorted(i for shard in shards for i in shard) == list(range(length))


def test_lightning_leaves_the_eval_sampler_alone_and_metrics_work_in_its_modules():
    loader = DataLoader(range(100), 8, sampler=p.EvalSampler(range(100)))  # before any group

    def program(rank):
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.seen, self.mean = torch.nn.Linear(1, 1), [], p.Mean()

            def validation_step(self, batch):
                self.seen += batch.tolist()
                self.mean.update(batch)

            def on_validation_epoch_end(self):
                self.log("mean", self.mean.compute())

        trainer = lightning.Trainer(accelerator="cpu", devices=3, strategy="ddp", logger=False)
        (logged,) = trainer.validate(module := Module(), loader)
        return module.seen, logged["mean"]

    seen, means = zip(*on_ranks(program), strict=True)
    assert sorted(i for shard in seen for i in shard) == list(range(100)) and set(means) == {49.5}


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_stream_is_sharded_over_ranks_and_workers(workers, method):
    stream = p.ShardedStream(range(11))

    def program(rank):
        return list(DataLoader(stream, None, num_workers=workers, multiprocessing_context=method))

    assert on_ranks(program, 2) == [[0, 2, 4, 6, 8, 10], [1, 3, 5, 7, 9]]


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, "spawn"])
def test_a_stream_that_another_rank_made_gives_each_rank_its_own_share(method):
    def program(rank):
        stream = copy.deepcopy(p.on_rank_zero(lambda: p.ShardedStream(range(6))))
        workers = {"num_workers": 1, "multiprocessing_context": method} if method else {}
        return list(DataLoader(stream, None, **workers)), pickle.dumps(stream)

    shares, pickled = zip(*on_ranks(program, 2), strict=True)
    assert shares == ([0, 2, 4], [1, 3, 5])
    for workers in (0, 1):  # A process without a group is the only rank.
        assert list(DataLoader(pickle.loads(pickled[1]), None, num_workers=workers)) == [*range(6)]


def test_torchs_own_sampler_from_rank_zero_gets_a_warning():
    run = ddplab.launch(lambda rank: p.on_rank_zero(lambda: [DistributedSampler(range(6))]), 2)
    assert "DistributedSampler will read shard 0" in run.outputs[0]


@pytest.mark.parametrize("lengths", [(2, 2, 2), (3, 1, 2), (0, 0, 4)])
def test_in_step_ends_together_and_tells_of_unread_data(lengths):
    def program(rank):
        with warnings.catch_warnings(record=True, action="always") as caught:
            return list(p.in_step([None] * lengths[rank])), [str(w.message) for w in caught]

    longer = [rank for rank, length in enumerate(lengths) if length > min(lengths)]
    for items, warned in on_ranks(program):
        assert items == [None] * min(lengths) and len(warned) == bool(longer)
        assert all(f"unread on ranks {longer}" in message for message in warned)
