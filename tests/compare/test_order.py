"""One process is given the ranks' order of samples, and that hides no bug."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, Subset, WeightedRandomSampler

from tests.compare.jobs import Job, compare, data


def loader_with(on_ranks, on_one_process):
    """Each argument makes a sampler from the dataset."""

    def loader():
        make = on_ranks if dist.get_world_size() > 1 else on_one_process
        return DataLoader(dataset := data(), 4, sampler=make(dataset))

    return loader


def in_order(dataset):
    return DistributedSampler(dataset, shuffle=False)


def shuffled_once(dataset):
    return list(DistributedSampler(dataset))


def in_blocks(dataset):
    return torch.arange(len(dataset)).chunk(dist.get_world_size())[dist.get_rank()].tolist()


def weighted(dataset):
    return WeightedRandomSampler(1 + 9 * dataset.tensors[1], 48 // dist.get_world_size())


CASES = {
    "only one process shuffles": (
        loader_with(in_order, DistributedSampler),
        "differs",
        "does not shuffle the samples on 2 ranks, but shuffles the samples anew in every epoch",
    ),
    "the ranks repeat their order": (
        loader_with(shuffled_once, DistributedSampler),
        "differs",
        "gives the same order in all 2 epochs on 2 ranks",
    ),
    "the ranks lose a weighted sampler": (
        loader_with(DistributedSampler, weighted),
        "differs",
        "One process draws some samples several times",
    ),
    "only the ranks shuffle": (
        loader_with(DistributedSampler, in_order),
        "inconclusive",
        "does not shuffle the samples on one process",
    ),
    "a block of indices for each rank": (
        loader_with(in_blocks, in_blocks),
        "inconclusive",
        "batches hold other samples",
    ),
    "a block of the data for each rank": (
        lambda: DataLoader(Subset(data(), in_blocks(data())), 4),
        "inconclusive",
        "batches hold other samples",
    ),
    "neither shuffles": (loader_with(in_order, in_order), "agrees", "12 steps"),
    "neither shuffles, and the ranks pad their last batch": (
        lambda: DataLoader(data(49), 4, sampler=in_order(data(49))),
        "agrees",
        "14 steps",
    ),
    "both repeat their order": (loader_with(shuffled_once, shuffled_once), "agrees", "12 steps"),
    "both draw by weight": (loader_with(weighted, weighted), "agrees", "12 steps"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_order_is_copied_only_if_chance_made_it_differ(name):
    loader, verdict, said = CASES[name]
    run, text = compare(Job(loader=loader))
    assert run.comparison == verdict and said in text, text
