"""The patterns with CUDA tensors and CUDA-only groups."""

import pytest
import torch

import ddplab
from ddplab import patterns as p
from ddplab.patterns.world import World
from tests.patterns.helpers import on_ranks


def test_a_group_without_a_cpu_backend_gets_cuda_helpers():
    def program(rank):
        return World().device.type, World(
            torch.distributed.new_group(backend="cuda:gloo")
        ).device.type

    assert on_ranks(program, 1) == [("cpu", "cuda")]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_gathers_and_metrics_on_cuda(backend):
    size = 2 if backend == "gloo" else min(2, torch.cuda.device_count())

    def program(rank):
        data = {"large": torch.ones(50_000 + rank, device="cuda"), "small": torch.ones(rank)}
        for theirs in p.all_gather_ragged(data):
            assert theirs["large"].is_cuda and theirs["large"].all() and theirs["small"].is_cpu
        assert p.any_rank(rank == 0) and p.on_rank_zero(lambda: data)["large"].is_cuda
        for metric in (p.AUROC(), p.BinnedAUROC(), p.Accuracy()):
            metric.cuda().update([0, 1], [0, 1])
            assert metric.compute().is_cuda and metric.compute() == 1

    ddplab.launch(program, size, backend=backend, device="cuda").assert_clean()
