"""A finding shows where a wrong number came from, and advises only what the arithmetic shows."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.compare.jobs import Job, compare, data, network, of_own_shard


def reduced(value, op=dist.ReduceOp.SUM):
    dist.all_reduce(value := value.clone(), op)
    return value


def unused_result(scores):
    reduced(mean := scores.mean())
    return mean


def one_output_tensor(scores):
    slots = [torch.empty(8)] * dist.get_world_size()
    dist.all_gather(slots, scores[:8].clone() if len(slots) > 1 else scores[:8])
    return torch.cat(slots).mean()


def mean_over_ranks(value):
    return reduced(value) / dist.get_world_size()


# For each mistake: the number of samples, the metric, and words of the evidence and the fix.
MISTAKES = {
    "no reduction": (24, torch.mean, "rank 0's own value. That rank evaluated 12 of", "all_reduce"),
    "an unused result": (24, unused_result, "rank 0's own input to all_reduce(SUM)", "result of"),
    "a sum of means": (24, lambda s: reduced(s.mean()), "2 times the value on one", "divide"),
    "a sum of maxima": (24, lambda s: reduced(s.max()), "is the maximum of those", "ReduceOp.MAX"),
    "a mean of means": (5, lambda s: mean_over_ranks(s.mean()), "a mean of means", "the count"),
    "one output tensor": (24, one_output_tensor, "is the same tensor", "a new tensor"),
    "a mean of deviations": (24, lambda s: mean_over_ranks(s.std()), "The ranks put in", ""),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_evidence_names_the_mistake(name):
    length, metric, says, fix = MISTAKES[name]

    @torch.no_grad()
    def job(rank):
        torch.manual_seed(0)
        scores = network()(data(length)[rank :: dist.get_world_size()][0])[:, 0].exp()
        value = metric(scores)
        if rank == 0:
            print(f"score {value:.5f}")

    run, text = compare(job)
    (finding,) = run.findings
    assert finding.evidence[0].startswith("Rank 0 printed `score "), text
    assert says in " ".join(finding.evidence) and "padding" not in text, text
    assert fix in finding.fix if fix else not finding.fix, text
    assert len(finding.sites) == (1 if name == "no reduction" else 2), text


@pytest.mark.parametrize(
    ("length", "drop_last", "says"),
    [(25, False, "25 samples became 26"), (56, True, "8 of 56 samples were never evaluated")],
)
def test_the_evaluated_samples_are_counted(length, drop_last, says):
    @torch.no_grad()
    def evaluate(model):
        dataset = data(length, seed=1)
        indices = [*range(length), *range(length % dist.get_world_size())][
            dist.get_rank() :: dist.get_world_size()
        ]
        batches = DataLoader(dataset, 8, sampler=indices, drop_last=drop_last)
        return mean_over_ranks(torch.cat([model(x) for x, _ in batches]).exp().mean())

    run, text = compare(Job(epochs=1, evaluate=evaluate))
    assert run.comparison == "differs" and says in " ".join(run.findings[0].evidence), text


def test_a_rank_that_evaluates_alone_is_not_told_to_call_a_collective():
    def evaluate(model):
        return 0.0 if dist.get_rank() else of_own_shard(model.module)

    (finding,) = compare(Job(evaluate=evaluate))[0].findings
    assert "give this rank all the samples" in finding.fix, finding


def test_gathered_labels_are_not_taken_for_the_totals_behind_a_result():
    @torch.no_grad()
    def evaluate(model):
        model(data(2)[:][0])
        labels = [torch.zeros(2) for _ in range(dist.get_world_size())]
        dist.all_gather(labels, torch.tensor([1.5, 4.0]))
        return 0.375 if len(labels) > 1 else 0.4  # By chance, 0.375 is 1.5 / 4.

    run, text = compare(Job(epochs=1, evaluate=evaluate), metrics=["val_loss"])
    assert run.comparison == "differs" and "It equals" not in text, text


def test_samples_that_were_never_evaluated_are_a_finding_even_if_no_number_differs():
    @torch.no_grad()
    def job(rank):
        size = dist.get_world_size()
        network()(data(25)[rank : 25 - 25 % size : size][0])

    run, text = compare(job)
    assert run.comparison == "differs" and "1 of 25 samples were never evaluated" in text, text
    assert compare(job, ignore_metrics=["seconds"])[0].comparison == "differs"


def test_with_named_metrics_the_samples_that_were_never_evaluated_get_a_note():
    @torch.no_grad()
    def job(rank):
        size = dist.get_world_size()
        network()(data(25)[rank : 25 - 25 % size : size][0])
        print("score 0.12345")

    run, text = compare(job, metrics=["score"])
    assert not run.findings and "1 of 25 samples were never evaluated" in text, text


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return super().forward(x), self.scale.exp()


def test_parameters_are_grouped_by_the_ratio_of_their_gradients():
    def loss(model, x, y):
        scores, scale = model(x)
        return scores.square().sum() + scale

    run, text = compare(Job(model=Scaled, loss=loss, evaluate=lambda model: 0.0))
    assert run.findings[0].evidence[:2] == [
        "For `weight` and `bias`, the gradient is exactly half of the gradient on one process.",
        "For `scale`, the gradient is equal to the gradient on one process.",
    ], text


@pytest.mark.slow
def test_a_ranks_own_loss_is_not_traced_to_two_steps_whose_losses_happen_to_have_that_ratio():
    def work(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        nn.init.ones_(model.module.weight)
        for batch in torch.tensor([[1.1, 1.5], [1.7, 1.6], [3.3 / 2.6 - 0.25, 2.0]]):
            optimizer.zero_grad()
            loss = model(batch[rank :: dist.get_world_size(), None]).mean()
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss.detach().clone())
        print(
            f"loss {loss + 0.25:.4f}"
        )  # On rank 0, that is the sum of step 2 over that of step 1.

    run, text = compare(work)
    assert run.comparison == "agrees", text


def test_a_setting_that_is_printed_before_the_training_is_not_listed_as_a_result():
    def work(rank):
        dist.broadcast(torch.ones(1), 0)
        print("beta 0.98")
        Job(evaluate=lambda model: 0.0)(rank)

    run, text = compare(work)
    assert run.comparison == "agrees" and "beta" not in run.checked, text
