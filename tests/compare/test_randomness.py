"""The one-process run gets the ranks' random samples and draws, and that hides no bug."""

import itertools
import random
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from tests.compare import jobs
from tests.compare.jobs import Job, compare, data, network, of_own_shard, sharded


class Augmented(TensorDataset):
    def __init__(self, noise):
        super().__init__(*data().tensors)
        self.noise = noise

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.noise(), y


def augmented(noise=lambda: torch.randn(6), **options):
    return lambda: sharded(Augmented(noise), **options)


def noise_from(source, seed):
    """A function that draws a number, from a generator of this sort and with this seed."""
    if source == "torch":
        torch.manual_seed(seed)
        return lambda: torch.rand(())
    if source == "NumPy, while torch has a seed for each rank":
        np.random.seed(seed)
        torch.manual_seed(dist.get_rank())
        return lambda: np.random.rand() + torch.rand(())
    if source == "torch.Generator":
        held = {"generator": torch.Generator().manual_seed(seed)}
        return lambda: torch.rand((), **held)
    if source == "a new generator for each sample":
        seeds = itertools.count(1000 * seed)
        return lambda: np.random.default_rng(next(seeds)).random()
    kinds = {"Generator": np.random.default_rng, "RandomState": np.random.RandomState}
    return kinds.get(source, random.Random)(seed).random


def own_numpy_generator():
    generator = np.random.default_rng(dist.get_rank())
    return sharded(Augmented(lambda: float(generator.random() < 0.5)))


def masking_collate(samples):
    x, y = default_collate(samples)
    return x * (torch.rand_like(x) > 0.2), y


class NoisyStream(IterableDataset):
    def __iter__(self):
        dataset = Augmented(lambda: torch.randn(6))
        return (dataset[n] for n in range(dist.get_rank(), 48, dist.get_world_size()))


def shuffled_subset():
    mine = range(dist.get_rank(), 48, dist.get_world_size())
    return DataLoader(Subset(data(), mine), 4, shuffle=True)


class StochasticDepth(nn.Module):
    def forward(self, x):
        return x * x.new_empty(len(x), 1).bernoulli_(0.7) if self.training else x


def diffusion(model, x, y):
    level, noise = torch.randint(1, 10, (len(x), 1)) / 10, torch.randn_like(x)
    return F.mse_loss(model(x + level * noise), noise[:, :3])


def masking(model, x, y):
    hidden = torch.rand(x.shape).argsort(1) < 2
    return F.cross_entropy(model(x.masked_fill(hidden, 0)), y)


def with_own_generator():
    generators = {}

    def loss(model, x, y):
        mine = generators.setdefault(0, torch.Generator().manual_seed(dist.get_rank()))
        return F.cross_entropy(model(x) + torch.randn(len(x), 3, generator=mine), y)

    return loss


def noise_seeded_by_the_sample(model, x, y):
    seeds = (torch.Generator().manual_seed(int(1000 * abs(row[0]))) for row in x)
    return F.cross_entropy(model(x + torch.stack([torch.randn(6, generator=g) for g in seeds])), y)


LINED_UP = {
    "augmentation": {"loader": augmented()},
    "augmentation by Python's generator, in a worker": {
        "loader": augmented(lambda: random.random(), num_workers=1)
    },
    "augmentation by a NumPy generator of the job's": {"loader": own_numpy_generator},
    "masking in collate_fn": {"loader": lambda: sharded(data(), collate_fn=masking_collate)},
    "an augmented stream": {"loader": lambda: DataLoader(NoisyStream(), 4)},
    "a shuffled subset for each rank": {"loader": shuffled_subset},
    "stochastic depth": {"model": lambda: network(StochasticDepth())},
    "diffusion noise": {"loss": diffusion},
    "diffusion noise, with batches sliced by hand": {"loss": diffusion, "loader": jobs.by_hand},
    "masking": {"loss": masking},
    "a torch generator of the job's": {"loss": with_own_generator()},
    "noise that is seeded by the sample": {"loss": noise_seeded_by_the_sample},
    "less accumulation on more ranks": {
        "loss": diffusion,
        "loader": augmented(),
        "accumulation": lambda: 2 // dist.get_world_size(),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LINED_UP)
def test_a_correct_job_with_randomness_agrees_in_every_step(name):
    run, text = compare(Job(**LINED_UP[name]))
    assert run.comparison == "agrees" and re.search(r"updates of \d+ steps", run.checked), text


class OverlappingStream(IterableDataset):
    def __iter__(self):
        dataset = Augmented(lambda: torch.randn(6))
        return (dataset[n] for n in range(0, 48, dist.get_world_size()))


@pytest.mark.slow
@pytest.mark.parametrize("sort", ["stream", "subset"])
def test_augmentation_does_not_hide_that_every_rank_reads_the_same_shard(sort):
    def loader():
        torch.manual_seed(dist.get_rank())
        subset = Subset(Augmented(lambda: torch.randn(6)), range(0, 48, dist.get_world_size()))
        return DataLoader(OverlappingStream() if sort == "stream" else subset, 4)

    run, text = compare(Job(loader=loader))
    assert run.comparison == "inconclusive" and "read the same data" in " ".join(text.split()), text


@pytest.mark.parametrize("is_shared", [True, False])
def test_ranks_that_draw_the_same_noise_are_not_said_to_agree(is_shared):
    def loader():
        torch.manual_seed(0 if is_shared else dist.get_rank())
        return jobs.sharded(jobs.data())

    run, text = compare(Job(loss=diffusion, loader=loader, epochs=1))
    assert run.comparison == ("inconclusive" if is_shared else "agrees"), text
    assert ("drew the same random numbers" in text) == is_shared, text


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize(
    ("source", "workers"),
    [
        ("Generator", 0),
        pytest.param("torch", 0, marks=pytest.mark.slow),
        pytest.param("torch", 1, marks=pytest.mark.slow),
        pytest.param("NumPy, while torch has a seed for each rank", 0, marks=pytest.mark.slow),
        pytest.param("torch.Generator", 0, marks=pytest.mark.slow),
        pytest.param("RandomState", 1, marks=pytest.mark.slow),
        pytest.param("random.Random", 0, marks=pytest.mark.slow),
        pytest.param("a new generator for each sample", 0, marks=pytest.mark.slow),
    ],
)
def test_ranks_that_augment_with_the_same_numbers_are_not_said_to_agree(source, workers, is_shared):
    def loader():
        noise = noise_from(source, 0 if is_shared else dist.get_rank())
        return sharded(Augmented(noise), num_workers=workers)

    run, text = compare(Job(loader=loader, epochs=1))
    assert run.comparison == ("inconclusive" if is_shared else "agrees"), text
    assert text.count("the same random numbers") == is_shared, text


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"loader": augmented()}, {"loss": diffusion}])
def test_ranks_that_all_restore_one_random_state_later_are_not_said_to_agree(change):
    run, text = compare(Job(after_epoch=lambda *_: torch.manual_seed(5), **change))
    assert run.comparison == "inconclusive" and "drew the same random numbers" in text, text


def test_equal_augmentation_is_noticed_if_the_models_first_input_is_the_same_on_all_ranks():
    class Masked(nn.Linear):
        def forward(self, mask, x):
            return super().forward(mask * x)

    job = Job(
        model=lambda: Masked(6, 3),
        loader=lambda: sharded(Augmented(noise_from("Generator", 0))),
        loss=lambda model, x, y: F.cross_entropy(model(torch.ones_like(x), x), y),
        evaluate=lambda model: 0.0,
    )
    run, text = compare(job)
    assert run.comparison == "inconclusive" and "drew the same random numbers" in text, text


def test_a_generator_that_is_still_being_constructed_does_not_break_the_job():
    """A DataLoader may fork its worker while another thread is inside a generator's constructor."""
    unfinished = []

    def loader():
        kinds = random.Random, np.random.Generator, np.random.RandomState
        unfinished.extend(kind.__new__(kind) for kind in kinds)
        return augmented(lambda: random.random(), num_workers=1)()

    run, text = compare(Job(loader=loader))
    assert run.comparison == "agrees", text


@pytest.mark.slow
def test_random_samples_from_an_unknown_source_are_not_said_to_agree():
    calls = itertools.count()
    run, text = compare(Job(loader=augmented(lambda: np.sin(next(calls)))))
    assert run.comparison == "inconclusive" and "found no random generator" in text, text


@pytest.mark.slow
def test_noise_from_a_numpy_generator_in_the_loss_is_not_called_a_wrong_gradient():
    generators = []

    def loader():
        generators.append(np.random.default_rng(dist.get_rank()))
        return sharded(data())

    def loss(model, x, y):
        return F.cross_entropy(model(x) + torch.tensor(generators[0].random((len(x), 3))), y)

    run, text = compare(Job(loader=loader, loss=loss))
    assert run.comparison == "inconclusive" and "draws random numbers" in text, text


def evaluate_in_training_mode_except_on_rank_0(model):
    return Job().evaluate(model.train(dist.get_rank() > 0))


def train_in_evaluation_mode_on_rank_0(model, x, y):
    return F.cross_entropy(model.train(dist.get_rank() > 0)(x), y)


@pytest.mark.parametrize(
    "change",
    [
        {"evaluate": evaluate_in_training_mode_except_on_rank_0},
        {"loss": train_in_evaluation_mode_on_rank_0},
    ],
    ids=["evaluation", "training"],
)
def test_switching_dropout_off_does_not_hide_a_rank_in_the_wrong_mode(change):
    run, text = compare(Job(model=lambda: network(nn.Dropout(0.3)), **change))
    assert run.comparison == "inconclusive" and "rank 1 calls the model" in text, text
    assert (
        compare(Job(**change))[0].comparison == "agrees"
    )  # Without dropout, the mode is harmless.


@pytest.mark.parametrize("is_shared", [True, False])
def test_switching_dropout_off_does_not_hide_equal_masks(is_shared):
    def model():
        built = network(nn.Dropout(0.3))
        torch.manual_seed(0 if is_shared else dist.get_rank())
        return built

    run, text = compare(Job(model=model))
    assert run.comparison == "agrees" and ("the same masks" in text) == is_shared, text


def test_dropout_inside_a_function_transform_does_not_break_the_job():
    def loss(model, x, y):
        change = torch.func.grad(lambda x: F.dropout(x, 0.3).square().sum())(x)
        return F.cross_entropy(model(x + 0.1 * change), y)

    run, text = compare(Job(loss=loss))
    assert run.comparison == "agrees", text


def weighted_by_own_count(model, x, y):
    losses = F.cross_entropy(model(x + torch.randn_like(x)), y, reduction="none")
    return (losses * (y > 0)).sum() / (y > 0).sum().clamp(1)


@pytest.mark.parametrize("loader", [augmented(), jobs.by_hand], ids=["a loader", "by hand"])
def test_a_wrong_loss_is_found_behind_the_randomness(loader):
    model = lambda: network(StochasticDepth())  # noqa: E731
    run, text = compare(Job(loader=loader, model=model, loss=weighted_by_own_count))
    assert run.comparison == "differs" and run.findings[0].stage == "gradient", text


def test_shards_that_overlap_are_found_behind_the_augmentation():
    def loader():
        indices = range(dist.get_rank(), 48 // dist.get_world_size())
        return DataLoader(Augmented(lambda: torch.randn(6)), 4, sampler=indices)

    run, text = compare(Job(loader=loader))
    assert run.comparison == "differs" and run.findings[0].stage == "data", text


def mixup(model, x, y):
    weight, partners = np.random.beta(2, 2), torch.randperm(len(x))
    scores = model(weight * x + (1 - weight) * x[partners])
    return weight * F.cross_entropy(scores, y) + (1 - weight) * F.cross_entropy(scores, y[partners])


def test_with_mixup_the_evaluation_is_still_judged_and_the_report_says_so():
    run, text = compare(Job(loss=mixup))
    assert run.comparison == "agrees" and "The training itself was not compared" in text, text
    assert "`val_loss`" in run.checked and "gradients of 12 steps were not compared" in text, text
    run, text = compare(Job(loss=mixup, evaluate=of_own_shard))
    assert run.comparison == "differs" and "training agrees" not in text, text
    alone = Job(loss=mixup, evaluate=lambda model: 0 if dist.get_rank() else whole_set(model))
    assert compare(alone)[0].comparison == "inconclusive"


@torch.no_grad()
def whole_set(model):
    return jobs.summed(model.module, *data().tensors)


def test_a_random_evaluation_is_inconclusive():
    @torch.no_grad()
    def noisy(model):
        x, y = data(24, seed=1)[dist.get_rank() :: dist.get_world_size()]
        dist.all_reduce(total := jobs.summed(model, x + torch.randn_like(x), y))
        return total / 24

    run, text = compare(Job(evaluate=noisy))
    assert run.comparison == "inconclusive" and "depends on random numbers" in text, text


@pytest.mark.parametrize(("is_shared", "verdict"), [(True, "agrees"), (False, "inconclusive")])
def test_starting_weights_are_copied_silently_only_if_chance_made_them_differ(is_shared, verdict):
    def initialised_from_data():
        model, x = network(), data().tensors[0]
        model[0].bias.data += (
            x if is_shared else x[dist.get_rank() :: dist.get_world_size()]
        ).mean()
        return model

    run, said = compare(Job(model=initialised_from_data))
    assert run.comparison == verdict and ("shape [16] has other values" in said) != is_shared
