"""The plain versions stand alone, and equal the hardened ones on good input."""

import copy
import inspect
import re
import time

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DistributedSampler

from ddplab import patterns as p
from tests.patterns.helpers import on_ranks, uneven_shard


def pasted(name):
    """The function as if its file had been pasted into a cell, with no other imports."""
    names = {"__name__": "__main__"}
    exec(p.source(getattr(p.plain, name)), names)
    return names[name]


@pytest.mark.parametrize("name", p.plain.__all__)
def test_it_is_short_and_makes_its_own_calls(name):
    source = p.source(getattr(p.plain, name))
    assert len([line for line in source.splitlines() if line]) <= 22
    assert re.search(r"\bdist\.(all_|barrier|batch_isend)", source)
    imported = re.findall(r"(?m)^ *(?:from|import) (\S[^. \n]*)", source)
    assert set(imported) <= {"torch", "typing", "contextlib", "collections"}
    assert inspect.getmodule(getattr(p.plain, name)).__name__.split(".")[-1] in p.plain.__doc__


def computed(metric, *columns):
    metric.update(*columns)
    return metric.compute()


@pytest.mark.exhaustive
def test_each_equals_the_hardened_version(size):
    def same(name, *args, hardened=None):
        expected = (hardened or getattr(p, name))(*copy.deepcopy(args))
        assert_close(pasted(name)(*args), expected, rtol=0, atol=1e-12)

    def program(rank):
        for seed in range(6):
            torch.manual_seed(seed)
            mine = uneven_shard(np.random.default_rng(seed), 200, rank, size)
            rows, labels = torch.randn(200, 2)[mine], torch.randint(2, [200])[mine]
            scores = (torch.randint(101, [200]) / 100 if seed % 2 else torch.rand(200))[mine]
            same("mean", rows, hardened=lambda *data: computed(p.Mean(), *data))
            same("all_gather_padded", rows)
            same("gathered_auroc", scores, labels, hardened=lambda *d: computed(p.AUROC(), *d))
            same("binned_auroc", scores, labels, 100, hardened=binned)
            for name in ("any_rank", "all_ranks"):
                same(name, rank < seed)
            indices = list(DistributedSampler(range(1 + 3 * seed), seed=seed))
            same("all_gather_in_order", [torch.full([i], rank) for i in indices], indices)
            same("ring_all_reduce", torch.randn(size, seed, 3).double()[rank])
            weights, own = torch.randn(size, 2 * size, 3).double(), torch.randn(size, 3, 2).double()
            both = [
                gradient(gather, own[rank].T, weights[rank])
                for gather in (pasted("all_gather_with_grad"), p.all_gather_with_grad)
            ]
            assert_close(*both, rtol=0, atol=1e-12)

    on_ranks(program, size)


def binned(scores, labels, bins):
    return computed(p.BinnedAUROC(bins), scores, labels)


def gradient(gather, rows, weights):
    rows = rows.detach().requires_grad_()
    joined = gather(rows)
    (joined * weights).sum().backward()
    return joined, rows.grad


def test_both_let_rank_zero_go_first(tmp_path):
    def program(rank):
        for number, first in enumerate([pasted("rank_zero_first"), p.rank_zero_first]):
            with first():
                time.sleep(0.2 if rank == 0 else 0)
                with (tmp_path / str(number)).open("a") as file:
                    file.write(str(rank))

    on_ranks(program, 2)
    assert [(tmp_path / name).read_text() for name in "01"] == ["01", "01"]


def test_a_pattern_shows_its_source():
    assert repr(p.source(p.on_rank_zero)).startswith("def on_rank_zero(")
    assert p.source(p.rank_zero_first).startswith("@contextlib.contextmanager\ndef rank_zero_first")
    assert p.source(p.Mean()) == p.source(p.Mean)
    assert p.source(p.Mean)._repr_markdown_().startswith("```python\nclass Mean(Metric):")
    for other in ("mean", print, p.plain):
        with pytest.raises(TypeError, match="source takes a pattern"):
            p.source(other)
