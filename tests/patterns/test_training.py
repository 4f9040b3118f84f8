"""Each pattern of a training step gives one process's gradients, under DDP and under FSDP."""

import collections
import copy
import dataclasses
import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ddplab import patterns as p
from tests.patterns.helpers import on_ranks
from tests.patterns.models import gradients, network, parallel, whole

KINDS = ("ddp", "fsdp")


def tokens_are_weighted_alike(rank, size, kind):
    (model, _), (alone, _) = network(kind), network("alone")
    inputs, labels = torch.randn(size, 3, 6, 3).double(), torch.randint(4, (size, 3, 6))
    labels[torch.rand(size, 3, 6) < torch.rand(size, 3, 1)] = -100
    labels[0, 1] = -100  # a micro-batch without a token
    labels[2:3] = -100  # and a whole rank
    nn.functional.cross_entropy(alone(inputs.view(-1, 3)), labels.view(-1)).backward()

    weight = p.token_weight((some != -100).sum() for some in labels[rank])
    for batch, truth in zip(inputs[rank], labels[rank], strict=True):
        (nn.functional.cross_entropy(model(batch), truth, reduction="sum") * weight).backward()
    assert_close(gradients(model), gradients(alone))


def bad_batches_are_skipped(rank, size, kind):
    (model, optimizer), (alone, its_optimizer) = network(kind), network("alone")
    steps = torch.randn(6, size, 2, 3).double()
    for step in (0, 4, 5):
        its_optimizer.zero_grad()
        alone(steps[step].view(-1, 3)).square().mean().backward()
        its_optimizer.step()

    batches, scales = list(steps[:, rank]), [1.0] * 6
    if rank == size - 1:
        batches[1], scales[2] = None, math.inf
    if rank == 0:
        batches[3][0, 0] = math.nan
    with pytest.warns(UserWarning, match="All ranks skip") as warned:
        for batch, scale in zip(batches, scales, strict=True):
            if p.should_skip(batch):
                continue
            loss = model(batch).square().mean() * scale
            if p.should_skip(loss):
                continue
            optimizer.zero_grad()
            loss.backward()
            assert not p.should_skip([parameter.grad for parameter in model.parameters()])
            optimizer.step()
    assert_close(whole(model), whole(alone))
    skips = [str(w.message).split("ranks ")[-1] for w in warned if "skip" in str(w.message)]
    assert skips == [f"[{size - 1}].", f"[{size - 1}].", "[0]."]


class TextAndPictures(nn.Sequential):
    """Its first layer sees only pictures, and cannot take a batch of none."""

    def forward(self, text, pictures):
        features, zero = p.run_even_if_empty(self.encode, pictures, torch.ones(1, 3).double())
        loss = self[1](text).square().sum() + zero
        return loss + features["all"].square().sum() if len(features["all"]) else loss

    def encode(self, pictures):
        return {"all": self[0](pictures).view(len(pictures), -1), "scalar": pictures.sum()}


def layers_run_without_input(rank, size, kind):
    torch.manual_seed(0)
    alone = TextAndPictures(nn.Linear(3, 8), nn.Linear(3, 8)).double()
    model = parallel(copy.deepcopy(alone), kind)
    for nothing in (None, torch.empty(0, 3).double()):
        text, pictures = torch.randn(size, 3).double(), torch.randn(2, 3).double()
        (alone(text, pictures) / size).backward()
        model(text[rank], pictures if rank == size - 1 else nothing).backward()
        assert_close(gradients(model), gradients(alone))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_gradients_are_those_of_one_process(size):
    def program(rank):
        for check in (tokens_are_weighted_alike, bad_batches_are_skipped, layers_run_without_input):
            for kind in KINDS:
                check(rank, size, kind)

    on_ranks(program, size)


def test_backward_goes_through_the_stand_in_to_the_layers_before_it():
    before = nn.Linear(3, 3)
    output, zero = p.run_even_if_empty(nn.Linear(3, 2), before(torch.empty(0, 3)), torch.ones(1, 3))
    zero.backward()
    assert output.shape == (0, 2) and zero == 0 and not before.weight.grad.any()


def test_a_stand_in_of_no_rows_adds_none_to_what_the_ranks_pool():
    def program(rank):
        def centred(rows):
            return rows - p.all_gather_with_grad(rows).mean()

        rows = torch.tensor([1.0, 3.0]) if rank else None
        return p.run_even_if_empty(centred, rows, torch.empty(0))[0].tolist()

    assert on_ranks(program, 2) == [[], [-1, 1]]


def test_counts_of_tokens_come_in_any_form():
    for counts in (4, torch.tensor(4), [1, 3], torch.tensor([1, 3]), [torch.ones(2, 2).bool()]):
        assert p.token_weight(counts) == 0.25
    with pytest.warns(UserWarning, match="No rank has a token"):
        assert p.token_weight([0]) == 0


def test_what_counts_as_a_bad_batch():
    good = [0, "text", [], {"mask": None, "ids": torch.arange(3)}, torch.empty(0)]
    bad = [None, math.nan, {"a": [torch.tensor([1, -math.inf])]}, (1, math.inf), np.array([np.nan])]
    nan = torch.tensor(math.nan)
    bad += [collections.UserDict(x=nan), dataclasses.make_dataclass("Batch", "x")(nan), iter([nan])]
    with warnings.catch_warnings(action="ignore"):
        assert not any(map(p.should_skip, good)) and all(map(p.should_skip, bad))


def test_an_output_that_cannot_be_emptied_is_refused():
    with pytest.raises(TypeError, match="must return a tensor"):
        p.run_even_if_empty(lambda rows: collections.UserList([rows]), None, torch.ones(1))
