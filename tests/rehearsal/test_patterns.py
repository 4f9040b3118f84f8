"""No pattern and no solution leaves a tensor on the wrong device."""

import functools
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import ddplab
from ddplab import patterns as p
from ddplab.course.checker import checking
from ddplab.course.exercises import EXERCISES
from ddplab.course.exercises.kinds import Solve
from tests.course.answering import is_mystery, solution, verdict
from tests.helpers import sampled
from tests.rehearsal.inputs import OnTheGpu

CURVES = ["ROC", "PrecisionRecallCurve", "BinnedROC", "BinnedPrecisionRecallCurve"]
NUMBERS = ["AUROC", "AveragePrecision", "BinnedAUROC", "BinnedAveragePrecision"]
WITHOUT_TENSORS = {"EvalSampler", "ShardedStream", "Metric", "plain", "source", "rank_zero_first"}


def on_gpus(rank, device, folder):
    """Run every pattern. For each, return the device types of the tensors in its result."""
    torch.manual_seed(rank)
    scores, labels = torch.rand(4 + rank).to(device), (torch.arange(4 + rank) % 2).to(device)
    even, found = scores[:4], {}
    large = {"large": torch.ones(50_000 + rank).to(device), "small": scores}
    metrics = {name: (getattr(p, name)(), scores, labels) for name in CURVES + NUMBERS} | {
        "Accuracy": (p.Accuracy(), labels, labels),
        "Mean": (p.Mean(), scores),
        "MeanAbsoluteError": (p.MeanAbsoluteError(), scores, labels),
        "FunctionMetric": (p.FunctionMetric(np.dot), scores, scores),
    }
    for name, (metric, *batch) in metrics.items():
        metric.to(device).update(*batch)
        found[name] = metric.compute()
    for name in ("ring_all_reduce", "naive_all_reduce", "tree_all_reduce", "all_gather_with_grad"):
        found[name] = getattr(p, name)(even.clone())
    for name in ("any_rank", "all_ranks", "should_skip", "token_weight"):
        found[name] = getattr(p, name)(labels.sum())
    p.all_gather_with_grad(even.clone().requires_grad_()).sum().backward()
    found["all_gather_padded"] = p.all_gather_padded(scores)
    found["all_gather_ragged"] = p.all_gather_ragged(large)
    found["gather_ragged"] = p.gather_ragged(large)
    found["all_gather_in_order"] = p.all_gather_in_order(
        even, (torch.arange(4) * 2 + rank).to(device)
    )
    found["in_step"] = list(p.in_step(scores))
    found["reduce_dict"] = p.reduce_dict({"loss": scores.mean()}, labels.sum())
    found["on_rank_zero"] = p.on_rank_zero(lambda: scores)

    model = DDP(nn.Linear(1, 1).cuda(), device_ids=[rank])
    optimizer, loader = (
        torch.optim.Adam(model.parameters()),
        p.ResumableLoader(DataLoader(range(4))),
    )
    _, zero = p.run_even_if_empty(model, even[:, None] if rank else None, even[:1, None])
    parts = {"model": model, "optimizer": optimizer, "loader": loader, "mean": metrics["Mean"][0]}
    found["run_even_if_empty"] = zero.detach().to(device)
    found["ResumableLoader"] = int(next(iter(loader)))
    found["save_job"] = p.save_job(parts, folder / "job")
    found["resume_job"] = p.resume_job(parts, folder / "job")
    found["save_checkpoint"] = p.save_checkpoint(large, folder / "file")
    found["load_checkpoint"] = p.load_checkpoint(folder / "file")["small"].to(device)

    found["plain"] = [
        p.plain.all_ranks(p.plain.any_rank(rank == 0)),
        float(p.plain.gathered_auroc(scores, labels)),
        p.plain.all_gather_in_order(even.tolist(), list(range(rank, 8, 2))),
    ]
    if device == "cuda":  # These do not move their input, so under NCCL it must be on the GPU.
        found["plain"] += [
            p.plain.mean(scores),
            p.plain.binned_auroc(scores, labels),
            p.plain.all_gather_padded(scores),
            p.plain.all_gather_with_grad(even),
            p.plain.ring_all_reduce(even.clone()),
        ]
    return {
        name: {leaf.device.type for leaf in tree_leaves(value) if torch.is_tensor(leaf)}
        for name, value in found.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_each_pattern_takes_either_device_under_nccl_and_answers_on_it(device, tmp_path):
    run = ddplab.launch(on_gpus, 2, args=(device, tmp_path), rehearse=True, timeout=120)
    for found in run.results:
        assert set(found) | WITHOUT_TENSORS == set(p.__all__)
        assert {name for name, devices in found.items() if devices - {device}} == set()


# We leave out follow_the_device, because that exercise's check moves the inputs itself.
SOLVED = [n for n, e in EXERCISES.items() if isinstance(e, Solve) and n != "follow_the_device"]


@pytest.mark.parametrize("name", sampled(SOLVED, slow=SOLVED[::10]))
def test_each_solution_passes_with_its_inputs_on_simulated_gpus(name, monkeypatch):
    packed = checking._packed

    def on_the_gpu(given):  # A mystery's script must move its own model.
        return pickle.dumps(OnTheGpu(packed(given), with_models=not is_mystery(name)))

    monkeypatch.setattr(checking, "Options", functools.partial(checking.Options, rehearse=True))
    monkeypatch.setattr(checking, "_packed", on_the_gpu)
    result = verdict(name, solution(name))
    assert result.passed, result.message
