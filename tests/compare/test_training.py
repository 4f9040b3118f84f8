"""Correct jobs, as people write them, agree. Faulty ones part at the right step and stage."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import ddplab
from tests.compare import jobs
from tests.compare.jobs import DDP, Job, compare, data, network, sharded


def world():
    return dist.get_world_size()


def shuffled_if_alone():
    return sharded(data()) if world() > 1 else DataLoader(data(), 4, shuffle=True)


def average_by_hand(model, divide=True):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= world() if divide else 1


def seeded():
    torch.manual_seed(0)
    return network()


def zero(parameters):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01)


def clip(limit):
    return lambda model: nn.utils.clip_grad_norm_(model.parameters(), limit())


def unevaluated(**changes):
    return Job(evaluate=lambda model: 0.0, **changes)


class Stream(IterableDataset):
    def __iter__(self):
        return (data()[n] for n in range(dist.get_rank(), 48, world()))


def scheduled(length):
    def make(parameters):
        optimizer = torch.optim.SGD(parameters, 0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length())
        optimizer.register_step_post_hook(lambda *_: schedule.step())
        return optimizer

    return make


def bfloat16():
    return torch.autocast("cpu", torch.bfloat16)


CORRECT = {
    "no seed": (Job(), "rank 0's seed"),
    "a batch for each rank": (Job(), "batches of 12 in place of 4"),
    "dropout of every sort": (Job(model=jobs.Attending), "switched dropout off"),
    "a padded last step": (Job(loader=lambda: sharded(data(50))), "padding"),
    "a dropped last step": (Job(loader=lambda: sharded(data(56), drop_last=True)), ""),
    "another sampler on one process": (Job(loader=shuffled_if_alone), "order of samples"),
    "workers": (Job(loader=lambda: sharded(data(), num_workers=1)), ""),
    "a stream": (Job(loader=lambda: DataLoader(Stream(), 4)), "batches of 12"),
    "a subset for each rank": (
        Job(loader=lambda: DataLoader(Subset(data(), range(dist.get_rank(), 48, world())), 4)),
        "batches of 12",
    ),
    "batches sliced by hand, the last uneven": (
        Job(loader=lambda: [*jobs.by_hand(), data(4, 5)[dist.get_rank() :: world()]]),
        "2 steps did not divide evenly",
    ),
    "texts padded by batch": (unevaluated(model=jobs.Texts, loader=jobs.Texts.loader), ""),
    "accumulation": (Job(accumulation=2), ""),
    "less accumulation on more ranks": (Job(accumulation=lambda: 6 // world()), ""),
    "bfloat16": (Job(context=bfloat16, epochs=6), ""),
    "float64": (
        unevaluated(model=lambda: network().double(), loss=lambda m, x, y: m(x.double()).mean()),
        "",
    ),
    "clipping": (Job(before_step=clip(lambda: 0.1)), ""),
    "a rate that goes with the batch": (
        Job(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01 * world())),
        "learning rate, which is 3 times",
    ),
    "a schedule that is sized by the global batch": (
        Job(optimizer=scheduled(lambda: 2 * 48 // (4 * world()))),
        "the ranks' learning rate schedule",
    ),
    "a schedule that is longer than the job on purpose": (Job(optimizer=scheduled(lambda: 99)), ""),
    "FSDP": (Job(wrap=jobs.fully_sharded, before_step=clip(lambda: 0.1)), "starting weights"),
    "ZeRO": (Job(optimizer=zero), ""),
    "no wrapper on one process": (Job(wrap=lambda m: DDP(m) if world() > 1 else m), ""),
    "averaged by hand": (Job(model=seeded, wrap=lambda m: m, before_step=average_by_hand), ""),
    "compiled": (Job(wrap=lambda model: torch.compile(DDP(model))), "eagerly"),
    "trained to a minimum": (
        unevaluated(
            model=lambda: nn.Linear(6, 1),
            loss=lambda model, x, y: F.mse_loss(model(x), x[:, :1]),
            optimizer=lambda parameters: torch.optim.SGD(parameters, 0.3),
            epochs=25,
        ),
        "100 steps",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_job_agrees(name):
    job, says = CORRECT[name]
    run, text = compare(job, 3)
    assert run.comparison == "agrees" and not run.findings, text
    assert "gradients and updates" in run.checked and says in text, text


def halve_the_rate_on_ranks(model, optimizer):
    optimizer.param_groups[0]["lr"] /= world()


def lose_the_state_on_ranks(model, optimizer):
    if world() > 1:
        optimizer.state.clear()


def load_with_the_wrong_prefix(model, optimizer):
    zeros = {name: 0.5 * value for name, value in model.state_dict().items()}
    getattr(model, "module", model).load_state_dict(zeros, strict=False)


def first_half_on_every_rank():
    return DataLoader(data(), 4, sampler=range(dist.get_rank(), 48 // world()))


def by_hand_with_a_gap():
    step = 12 // world()
    starts = range(dist.get_rank() * (step - 2), 48, 12)
    return [data()[start : start + step] for start in starts][:4]


def centred_by_shard():
    x, y = data().tensors
    return sharded(TensorDataset(x - x[dist.get_rank() :: world()].mean(0), y))


def reinitialised(model):
    for parameter in jobs.fully_sharded(model).parameters():
        parameter.data.to_local().normal_()
    return model


FAULTY = {
    "a summed loss": (
        Job(loss=jobs.summed),
        "gradient",
        1,
        "exactly half of the gradient on one process",
    ),
    "a summed loss, on padded texts without their last column": (
        unevaluated(loss=jobs.summed, model=jobs.Texts, loader=lambda: jobs.Texts.loader(-1)),
        *("gradient", 1, "the gradient on 2 ranks"),
    ),
    "gradients averaged by hand, from different starts": (
        Job(wrap=lambda model: model, before_step=average_by_hand),
        *("gradient", 1, "rank 1 began that step with other weights"),
    ),
    "a summed loss under FSDP": (
        Job(loss=jobs.summed, wrap=jobs.fully_sharded),
        *("gradient", 1, "exactly half"),
    ),
    "a summed loss in bfloat16": (Job(loss=jobs.summed, context=bfloat16), "gradient", 1, "half"),
    "summed gradients": (
        Job(model=seeded, wrap=lambda m: m, before_step=lambda m: average_by_hand(m, False)),
        *("gradient", 1, "exactly 2 times"),
    ),
    "divided by each rank's count": (
        Job(loss=jobs.by_own_count, model=jobs.Attending),
        *("gradient", None, "the same weights and the same samples"),
    ),
    "the same, with texts padded by batch": (
        unevaluated(loss=jobs.by_own_count, model=jobs.Texts, loader=jobs.Texts.loader),
        *("gradient", None, "`head.weight`"),
    ),
    "a gradient that is turned, and keeps its norm": (
        Job(loss=lambda model, x, y: Job.loss(model, x, y) * (-1) ** (world() + 1)),
        *("gradient", 1, "is -1 times"),
    ),
    "BatchNorm": (
        Job(model=lambda: network(nn.BatchNorm1d(16))),
        *("gradient", 1, "--freeze-batchnorm"),
    ),
    "clipping by the world size": (
        Job(before_step=clip(lambda: 0.1 / world())),
        *("update", 1, "equal norms after backward"),
    ),
    "a schedule": (Job(after_epoch=halve_the_rate_on_ranks), "update", 7, "`lr` is 0.005 on 2"),
    "a rate that drifts to the linear scaling": (
        Job(after_epoch=lambda _, optimizer: optimizer.param_groups[0].update(lr=0.005 * world())),
        *("update", 7, "`lr` is 0.01 on 2 ranks, and 0.005"),
    ),
    "a schedule that is divided by the world size twice": (
        Job(optimizer=scheduled(lambda: 2 * 48 // 4 // world() ** 2)),
        *("update", 2, "`lr` is"),
    ),
    "a schedule that is sized by the dataset": (
        Job(optimizer=scheduled(lambda: 2 * 48 // 4)),
        *("update", 12, "its schedule is made for 24 steps"),
    ),
    "a scaled rate for the same global batch": (
        Job(loader=jobs.by_hand, optimizer=lambda p: torch.optim.SGD(p, 0.01 * world())),
        *("update", 1, "`lr` is 0.02 on 2"),
    ),
    "lost optimizer state": (Job(after_epoch=lose_the_state_on_ranks), "update", 7, "state"),
    "weights that were not loaded": (
        Job(wrap=lambda m: DDP(m) if world() > 1 else m, after_epoch=load_with_the_wrong_prefix),
        *("update", 7, "had different values"),
    ),
    "each rank its own model": (
        unevaluated(wrap=lambda m: m, loader=lambda: [data(4, n).tensors for n in range(3)]),
        *("update", 1, "rank 1 has different weights"),
    ),
    "no sampler": (
        Job(loader=lambda: DataLoader(data(), 4, shuffle=True)),
        *("data", 1, "The ranks drew 96 samples, and one process drew 48"),
    ),
    "overlapping shards": (Job(loader=first_half_on_every_rank), "data", 1, "never saw samples 24"),
    "overlapping slices": (Job(loader=by_hand_with_a_gap), "data", 1, "repeated samples 4 and 5"),
    "centred by each shard's mean": (Job(loader=centred_by_shard), "data", 1, "even rank 0's"),
    "shards that start alike": (Job(model=seeded, wrap=reinitialised), "update", 1, "same values"),
    "an epoch too few": (
        Job(loader=lambda: jobs.by_hand()[: 4 // world()], epochs=1),
        *("data", 3, "2 steps on 2 ranks, and 4 on one"),
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_job_parts_where_it_should(name):
    job, stage, step, says = FAULTY[name]
    run, text = compare(job)
    assert run.comparison == "differs", text
    (finding,) = run.findings
    assert (finding.kind, finding.stage) == ("differs-from-one-process", stage), text
    assert step in (None, finding.step) and says in text, text
    assert finding.sites[0].stack[0].file.endswith("jobs.py")


@pytest.mark.slow
def test_an_unshared_optimizer_beside_a_shared_one_is_not_taken_for_local_sgd():
    def work(rank):
        models = seeded(), seeded()
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        for x, y in sharded(data()):
            for model, optimizer in zip(models, optimizers, strict=True):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                if model is models[1]:
                    average_by_hand(model)
                optimizer.step()

    run, text = compare(work)
    assert run.comparison == "differs" and run.findings[0].step == 1, text
    assert "After this step, rank 1 has other weights" in text, text


def own_order():
    generator = torch.Generator().manual_seed(dist.get_rank())
    mine = torch.arange(48)[dist.get_rank() :: world()]
    return [data()[r] for r in mine[torch.randperm(len(mine), generator=generator)].chunk(4)]


def fails_alone():
    assert world() > 1, "needs two ranks"
    return network()


def local_sgd(rank):
    """With plain SGD, averaging the weights after each step equals averaging the gradients."""
    model = seeded()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in sharded(data(), 8 // world()):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for parameter in model.parameters():
            dist.all_reduce(parameter.data.div_(world()))


UNCLEAR = {
    "and the job then made them equal again": local_sgd,
    "only if it comes from a DataLoader": Job(loader=lambda: jobs.by_hand(6 * world())),
    "is divided by 4. ddplab gave": Job(loss=lambda *given: jobs.summed(*given) / 4),
    "different samples from the same data": Job(loader=own_order),
    "does not finish on one process: rank 0 raised AssertionError": Job(model=fails_alone),
    "no optimizer stepped, and the job reported no result": lambda rank: None,
}


@pytest.mark.parametrize("reason", UNCLEAR)
def test_what_cannot_be_lined_up_is_inconclusive_and_says_why(reason):
    run, text = compare(UNCLEAR[reason])
    assert run.comparison == "inconclusive" and not run.findings, text
    assert text.startswith("Inconclusive:") and reason in text, text
    with pytest.raises(RuntimeError, match="Inconclusive"):
        run.assert_clean()


def test_the_first_loss_leaves_out_backward_passes_from_before_the_optimizer():
    def model():
        (1000 + torch.ones(1, requires_grad=True)).backward()
        return network()

    (finding,) = compare(Job(model=model, loss=jobs.summed))[0].findings
    (said,) = (fact for fact in finding.evidence if "losses in this step" in fact)
    assert max(map(float, re.findall(r"\d+\.\d+", said))) < 20, said


def test_frozen_batchnorm_shows_what_is_behind_it():
    model = lambda: network(nn.BatchNorm1d(16))  # noqa: E731
    run, text = compare(Job(model=model), freeze_batchnorm=True)
    assert run.comparison == "agrees" and "froze BatchNorm" in text, text
    assert "exactly half" in compare(Job(model=model, loss=jobs.summed), freeze_batchnorm=True)[1]


def test_data_drawn_without_a_seed_is_compared_with_one():
    job = Job(loader=lambda: sharded(TensorDataset(torch.randn(48, 6), torch.randint(3, (48,)))))
    run, text = compare(job)
    assert run.comparison == "agrees" and "gave all ranks the same seed" in text, text


class Centring(nn.Module):
    def __init__(self, is_used):
        super().__init__()
        self.is_used = is_used
        self.register_buffer("centre", torch.zeros(16))

    def forward(self, x):
        centred = x - self.centre.clone() if self.is_used else x
        if self.training:
            self.centre.lerp_(x.detach().mean(0), 0.5)
        return centred


def test_buffers_are_blamed_only_if_a_later_number_depends_on_them():
    run, text = compare(Job(model=lambda: network(Centring(is_used=True))))
    assert (run.findings[0].stage, run.findings[0].step) == ("buffers", 1) and "`1.centre`" in text
    run, text = compare(Job(model=lambda: network(Centring(is_used=False))))
    assert run.comparison == "agrees", text


def test_a_comparison_that_runs_out_of_disk_is_inconclusive_and_says_how_many_steps_fit():
    run, text = compare(Job(), disk=0.008)
    assert run.comparison == "inconclusive" and "only 3 of 12 steps" in text, text
    assert "`--steps 3`" in text, text
    run, text = compare(Job(), disk=0.008, steps=3)
    assert run.comparison == "agrees" and "ended the job after 3 steps" in text, text


@pytest.mark.slow
def test_more_shared_rows_than_ddplab_keeps_track_of():
    def job(rank):
        from ddplab._compare.capture import steps

        steps._MAX_SAMPLES = 100
        Job(wrap=lambda m: m, model=seeded, loader=lambda: [data(40).tensors] * 6)(rank)

    run, text = compare(job)
    assert run.comparison == "inconclusive" and "cannot keep track of any more" in text, text


def test_the_one_process_run_can_have_other_arguments():
    def job(rank, shards):
        Job(loader=lambda: [data()[rows[rank::shards]] for rows in torch.arange(48).split(12)])(
            rank
        )

    assert compare(job, args=(2,), reference_args=(1,))[0].comparison == "agrees"
    assert compare(job, args=(2,))[0].comparison != "agrees"


@pytest.mark.parametrize(
    ("skipped", "verdict"),
    [
        (lambda: 32 // world(), "agrees"),
        (lambda: 32, "differs"),
        (lambda: 32 // world() ** 2, "differs"),
    ],
    ids=["right", "too many", "too few"],
)
def test_a_resumed_epoch_that_is_cut_short_must_start_at_the_same_sample(skipped, verdict):
    def loader():
        dataset = data(400)
        indices = list(torch.utils.data.DistributedSampler(dataset))[skipped() :]
        return DataLoader(dataset, 8 // world(), sampler=indices)

    assert ddplab.compare(Job(loader=loader), 2, steps=10).comparison == verdict
