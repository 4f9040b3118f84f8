"""Which printed and returned numbers are judged."""

import logging
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ddplab import broken
from ddplab.testing import assert_same_on_any_world_size
from tests.compare import jobs
from tests.compare.jobs import DDP, Job, compare, data, network, of_own_shard, sharded

WRONG_NUMBERS = [t for t in map(broken.get, broken.names()) if t.symptom == "wrong number"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("twin", WRONG_NUMBERS, ids=lambda twin: twin.name)
def test_a_twin_with_a_wrong_number_is_caught_and_its_fix_agrees(twin):
    run, text = compare(twin.broken, twin.world_size)
    assert run.findings, text
    run, text = compare(twin.fixed, twin.world_size)
    assert run.comparison == "agrees", text


@torch.no_grad()
def with_padding(model):
    sums = torch.zeros(2)
    for x, y in sharded(data(25, seed=1)):
        sums += torch.stack([jobs.summed(model, x, y), torch.tensor(len(y))])
    every = [None] * dist.get_world_size()
    dist.all_gather_object(every, sums)
    return sum(every)[0] / sum(every)[1]


@pytest.mark.parametrize("evaluate", [of_own_shard, with_padding])
def test_a_wrong_metric_is_told_from_the_training_loss_and_the_time_on_its_line(evaluate):
    run, text = compare(Job(evaluate=evaluate))
    (finding,) = run.findings
    assert (finding.stage, finding.step) == ("output", 6), text
    assert finding.message.startswith("training agrees, but `val_loss` is") and "Also" not in text
    assert finding.sites[0].stack[0].source.startswith("print(")


def of_own_shard_after_a_vote(model):
    loss = of_own_shard(model)
    dist.all_reduce(torch.tensor(0))
    return loss


def summed_over_ranks(model):
    dist.all_reduce(loss := of_own_shard(model))
    return loss


@pytest.mark.parametrize(
    ("evaluate", "is_traced"),
    [(of_own_shard_after_a_vote, False), (summed_over_ranks, True)],
)
def test_an_earlier_reduction_is_not_taken_for_a_numbers_source(evaluate, is_traced):
    run, text = compare(Job(evaluate=evaluate))
    assert run.comparison == "differs", text
    assert ("It equals the result of all_reduce" in text) == is_traced, text


def training_metrics(rank, reduce):
    torch.manual_seed(0)
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(process)d %(message)s", force=True)
    model, loader, start = DDP(network()), sharded(data()), time.perf_counter()
    optimizer, confidence = torch.optim.SGD(model.parameters(), 0.1), torch.zeros(())
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(scores := model(x), y).backward()
        optimizer.step()
        confidence += scores.detach().softmax(1).amax(1).mean() / len(loader)
    reduce(confidence)
    val_loss, speed = Job().evaluate(model), 1 / (time.perf_counter() - start)
    logging.warning(
        f"rank {rank}: confidence={confidence:.4f} val={val_loss:.4f} speed={speed:.0f}"
    )


def test_a_training_metric_is_judged_only_if_it_was_reduced():
    run, text = compare(training_metrics, args=(lambda value: None,))
    assert run.comparison == "agrees" and "`confidence`" in text, text
    run, text = compare(training_metrics, args=(dist.all_reduce,))
    assert run.comparison == "differs" and "`confidence`" in run.findings[0].message, text


@pytest.mark.parametrize("is_own_count", [True, False])
def test_a_ranks_own_training_loss_is_not_set_aside_if_its_divisor_counts_all_ranks(is_own_count):
    def work(rank):
        losses = []

        def loss(model, x, y):
            each = F.cross_entropy(model(x), y, reduction="none")
            losses.extend(each.sqrt().tolist())
            return each.mean()

        Job(loss=loss)(rank)
        print(f"train_loss {sum(losses) / (len(losses) if is_own_count else 96):.4f}")

    run, text = compare(work)
    assert run.comparison == ("agrees" if is_own_count else "inconclusive"), text
    assert ("about 1/2 of the value" in text) != is_own_count, text


def test_a_ranks_own_loss_is_no_wrong_result_because_it_uses_a_reduced_statistic():
    def loss(model, x, y):
        scores = model(x).softmax(1)
        dist.all_reduce(load := scores.detach().mean(0))
        balance = (load / dist.get_world_size() * scores.mean(0)).sum()
        print(f"balance {balance:.6f}")
        return F.nll_loss(scores.log(), y) + balance

    run, text = compare(Job(loss=loss, epochs=1))
    assert not run.findings and "--ignore-metric balance" in text, text


class Totalling(torch.nn.Linear):
    """Adds up its outputs in a buffer, which DDP overwrites with rank 0's in each forward pass."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += (scores := super().forward(x)).detach().abs().sum()
        return scores


def test_a_probe_does_not_itself_change_a_result_that_lives_in_a_buffer():
    def report(model, optimizer):
        dist.all_reduce(total := model.module.total.clone())
        print(f"total {total:.4f}")

    run, text = compare(Job(model=Totalling, epochs=1, after_epoch=report))
    assert run.comparison == "differs" and "`total`" in text, text


def test_the_mean_of_a_learning_rate_that_goes_with_the_batch_is_no_result():
    def report(model, optimizer):
        group = optimizer.param_groups[0]
        dist.all_reduce(mean := torch.tensor(group["lr"] * 0.75))
        group["lr"] /= 2
        print(f"mean {mean / dist.get_world_size():.6f}")

    def optimizer(parameters):
        return torch.optim.SGD(parameters, 0.0123 * dist.get_world_size())

    run, text = compare(Job(optimizer=optimizer, after_epoch=report, epochs=1))
    assert run.comparison == "agrees" and "a learning rate" in text, text


def test_a_returned_number_comes_with_its_path_and_line():
    def job(rank):
        mine = torch.arange(6.0)[rank :: dist.get_world_size()]
        return {"ranks": dist.get_world_size(), "scores": {"mean": mine.mean()}}

    run, text = compare(job)
    assert "result['scores']['mean'] is 2, not 2.5" in text, text
    assert run.findings[0].sites[0].stack[0].source.startswith('return {"ranks"')


def test_a_result_that_one_process_does_not_repeat_is_no_agreement():
    run, text = compare(lambda rank: time.time_ns() % 1_000_003 / 7)
    assert run.comparison == "inconclusive" and "change from run to run" in text, text


@pytest.mark.parametrize("form", ["returned", "{:.0f}", "{}"])
def test_a_large_count_that_is_off_by_one_is_no_agreement(form):
    def evaluate(rank):
        count = torch.tensor(5_000_000.0 if rank == 0 else 1.0)
        torch.distributed.all_reduce(count)
        if form != "returned":
            print("samples", form.format(count.item()), "accuracy 0.75")
        return torch.stack([count, torch.tensor(0.75)]) if form == "returned" else None

    run, text = compare(evaluate)
    assert run.comparison == "differs" and "5000" in text, text


def weights_after_adamw(rank, loss=Job.loss):
    torch.manual_seed(0)
    model = DDP(network())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for x, y in jobs.by_hand() * 2:
        optimizer.zero_grad()
        loss(model, x, y).backward()
        optimizer.step()
    return model.module.state_dict()


def test_the_assertion_for_test_suites_allows_for_rounding_in_training_and_no_more():
    assert_same_on_any_world_size(weights_after_adamw)
    with pytest.raises(AssertionError, match="depends on the world size"):
        assert_same_on_any_world_size(weights_after_adamw, (2,), args=(jobs.by_own_count,))


def test_process_ids_and_timestamps_neither_differ_nor_agree():
    run, text = compare(lambda rank: print(f"[{os.getpid()}] at {time.time()}"))
    assert run.comparison == "inconclusive" and "no result to compare" in text, text


def test_every_ranks_return_value_is_judged():
    def job(rank):
        dist.reduce(total := torch.arange(6.0)[rank :: dist.get_world_size()].sum() / 4, dst=0)
        return total

    run, text = compare(job)
    assert run.comparison == "differs" and "on rank 1 of 2, the result is" in text, text


def with_a_puzzle(model, optimizer):
    Job().evaluate(model)
    if dist.get_rank() == 0:
        print(f"load factor {0.375 * dist.get_world_size() ** 2}")


def test_a_number_that_differs_for_no_known_reason_is_inconclusive_until_it_is_named():
    job = Job(epochs=1, after_epoch=with_a_puzzle)
    run, text = compare(job)
    assert run.comparison == "inconclusive" and "rank 0 printed `load factor 1.5`" in text, text
    assert "`--ignore-metric 'load factor'`" in text, text
    assert compare(job, ignore_metrics=["load_factor"])[0].comparison == "agrees"
    assert compare(job, metrics=["val_loss"])[0].comparison == "agrees"
    assert compare(job, metrics="load factor")[0].comparison == "differs"
    run, text = compare(job, metrics=["val_los"])
    assert run.comparison == "inconclusive" and "no number called `val_los`" in text, text


@pytest.mark.parametrize("is_reduced", [True, False])
def test_progress_and_each_ranks_share_are_set_aside_only_beside_a_result_that_agrees(is_reduced):
    @torch.no_grad()
    def evaluate(rank):
        torch.manual_seed(0)
        model, sums = network(), torch.zeros(2)
        for number, (x, y) in enumerate(sharded(data(24))):
            sums += torch.tensor([loss := jobs.summed(model, x, y), len(y)])
            print(f"batch {number}: loss {loss:.4f}")
        print(f"rank {rank}: own mean {sums[0] / sums[1]:.4f} of {sums[1]:.0f} samples")
        if is_reduced:
            dist.all_reduce(sums)
        print(f"mean {sums[0] / sums[1]:.4f}")

    run, text = compare(evaluate)
    assert run.comparison == ("agrees" if is_reduced else "differs"), text


def test_a_teachers_forward_pass_is_part_of_the_training():
    torch.manual_seed(0)
    teacher = network()

    def distil(model, x, y):
        with torch.no_grad():
            targets = teacher(x)
        gap = F.mse_loss(model(x), targets)
        print(f"gap {gap.sqrt():.4f}")
        return gap

    run, text = compare(Job(loss=distil))
    assert run.comparison == "agrees" and "own training batches: `gap`" in text, text
