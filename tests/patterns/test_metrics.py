"""The metrics give the right value, however the data are divided among the ranks."""

import copy
import functools
import math
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from sklearn import metrics as sk
from torch import nn

import ddplab
from ddplab import patterns as p
from ddplab.patterns.curves import Exact
from ddplab.testing import assert_picklable, assert_same_on_any_world_size
from tests.patterns.helpers import errors_on_ranks, on_ranks
from tests.patterns.samples import assert_equal, dataset, fed, feed

SCORED = [p.ROC, p.PrecisionRecallCurve, p.AUROC, p.AveragePrecision]
BINNED = [p.BinnedROC, p.BinnedPrecisionRecallCurve, p.BinnedAUROC, p.BinnedAveragePrecision]
ALL = [p.Mean, p.MeanAbsoluteError, p.Accuracy, *SCORED, *BINNED]
ALL += [functools.partial(p.FunctionMetric, np.dot)]
SEEDS = range(16)


class GatheredAUROC(Exact):
    """AUROC from a gather of all scores, which checks the tallies behind the exact curves."""

    def result(self, world):
        return self.averaged(tally.auroc() for tally in self.tallies(world))


def by_label(function, scores, labels):
    each = (
        [function(*pair) for pair in zip(labels.T, scores.T, strict=True)]
        if scores.ndim > 1
        else None
    )
    return each or function(labels, scores)


def test_exact_metrics_equal_scikit_learn(size):
    def program(rank):
        for seed in SEEDS:
            scores, labels = dataset(seed)
            kinds, count = [*SCORED, GatheredAUROC], 3 if scores.ndim > 1 else None
            yield [fed(kind(num_labels=count), seed, scores, labels).compute() for kind in kinds]

    results = on_ranks(lambda rank: list(program(rank)), size)
    for seed in SEEDS:
        scores, labels = dataset(seed)
        expected = [
            by_label(functools.partial(sk.roc_curve, drop_intermediate=False), scores, labels),
            by_label(sk.precision_recall_curve, scores, labels),
            sk.roc_auc_score(labels, scores),
            sk.average_precision_score(labels, scores),
            sk.roc_auc_score(labels, scores),
        ]
        assert_equal([result[seed] for result in results], [expected] * size)


def test_binned_metrics_equal_scikit_learn_on_the_bins_and_bound_the_truth(size):
    def program(rank):
        warnings.simplefilter("ignore")  # Scores outside the range are part of the test.
        for seed in SEEDS:
            scores, labels = dataset(seed)
            options = 32, -16, 16, 3 if scores.ndim > 1 else None
            metrics = [fed(kind(*options), seed, scores, labels) for kind in BINNED]
            yield [metric.compute() for metric in metrics], metrics[2].bounds()

    results = on_ranks(lambda rank: list(program(rank)), size)
    assert_equal(results, results[:1] * size)
    for seed, ((roc, curve, auroc, precision), (low, high)) in enumerate(results[0]):
        scores, labels = dataset(seed)
        bins = np.floor(scores).clip(-16, 15)
        assert low <= sk.roc_auc_score(labels, scores) <= high
        assert_equal([auroc, (low + high) / 2], [sk.roc_auc_score(labels, bins)] * 2)
        assert_equal(precision, sk.average_precision_score(labels, bins))
        if scores.ndim == 1:
            fpr, tpr, thresholds = sk.roc_curve(labels, bins, drop_intermediate=False)
            used = np.isin(roc[2], thresholds)
            assert_equal([roc[0][used], roc[1][used]], [fpr, tpr])
            *expected, thresholds = sk.precision_recall_curve(labels, bins)
            used = np.r_[np.isin(curve[2], thresholds), True]
            assert_equal([curve[0][used], curve[1][used]], expected)


def test_means_and_functions_equal_scikit_learn(size):
    random = np.random.default_rng(size)
    a, b, weights = random.normal(size=50), random.normal(size=50), random.random(50)
    guess, truth = random.integers(0, 4, (2, 50))
    kappa = functools.partial(sk.cohen_kappa_score, weights="linear")
    cases = [
        (p.Mean(), [a, weights], np.average(a, weights=weights)),
        (p.MeanAbsoluteError(), [a[:, None], b], sk.mean_absolute_error(b, a)),
        (p.Accuracy(), [guess, truth], sk.accuracy_score(truth, guess)),
        (
            p.FunctionMetric(sk.cohen_kappa_score, weights="linear"),
            [truth, guess],
            kappa(truth, guess),
        ),
        (p.FunctionMetric(sk.confusion_matrix), [truth, guess], sk.confusion_matrix(truth, guess)),
    ]

    def program(rank):
        return [fed(metric, seed, *data).compute() for seed, (metric, data, _) in enumerate(cases)]

    assert_equal(on_ranks(program, size), [[expected for *_, expected in cases]] * size)


def test_every_metric_passes_both_checks_and_compute_changes_nothing():
    def program(rank):
        for make in ALL:
            feed(metric := make(), torch.arange(3)[rank :: dist.get_world_size()])
            metric.compute()
            with torch.inference_mode():
                feed(metric, torch.arange(3, 40)[rank :: dist.get_world_size()])
                value = metric.compute()
                assert_picklable(metric)
                assert_equal(copy.deepcopy(metric).compute(), value)
                metric.reset()
            feed(metric, torch.arange(40)[rank :: dist.get_world_size()])
            assert_equal(metric.compute(), value)
            yield value

    assert_same_on_any_world_size(lambda rank: list(program(rank)), rtol=0, atol=1e-9)


def test_update_never_communicates():
    run = ddplab.launch(lambda rank: [feed(make(), torch.arange(9)) for make in ALL], 2)
    assert run._report.trace.calls == []


def test_state_survives_ddp_and_bfloat16():
    def program(rank):
        layer = nn.Linear(1, 1)
        layer.register_buffer("count", torch.zeros(()))
        layer.metrics = nn.ModuleList([p.Mean(), p.BinnedAUROC(2), p.AUROC()])
        model, one = nn.parallel.DistributedDataParallel(layer.bfloat16()), torch.ones(1).bfloat16()
        for _ in range(3):
            for _ in range(50 * (1 + rank)):
                layer.count += 1
                layer.metrics[0].update(one * rank)
                for metric in layer.metrics[1:]:
                    metric.update(one * rank, [rank])
            # DDP broadcasts buffers only in a forward() after one with gradients.
            model(one).backward()
        return [m.compute() for m in layer.metrics], layer.count, list(layer.state_dict())

    # The buffer shows what would have become of the metrics: rank 1 has counted to 300.
    assert_equal(on_ranks(program, 2)[1], ([2 / 3, 1, 1], 150, ["weight", "bias", "count"]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("bins", "low", "high"), [(100, 0, 1), (1000, 0, 1), (90, -0.3, 0.6)])
def test_a_threshold_admits_the_scores_at_or_above_it(bins, low, high, dtype):
    scores = (torch.arange(round(100 * low), round(100 * high)).double() / 100).to(dtype)
    scores, labels = scores.repeat(2), torch.arange(2).repeat_interleave(len(scores))
    (metric := p.BinnedROC(bins, low, high)).update(scores, labels)
    _, admitted, thresholds = metric.compute()
    for compared in (scores, scores.double()):
        assert_equal(
            admitted, torch.stack([(compared >= t).double().mean() for t in thresholds.tolist()])
        )
    assert len(admitted.unique()) == len(scores.unique()) + 1  # No two decimals share a bin.
    assert (
        thresholds[1:].flip(0) - torch.tensor(np.linspace(low, high, bins, False))
    ).abs().max() < 1e-7


@pytest.mark.parametrize("rehearse", [False, True])
def test_bins_are_those_of_bucketize_on_either_device_and_in_any_batches(rehearse):
    def program(rank):
        warnings.simplefilter("ignore")  # Scores outside the range are part of the test.
        torch.manual_seed(0)
        metric = p.BinnedPrecisionRecallCurve(90, -0.3, 0.6, num_labels=2)
        edges = metric.compute()[0][2]
        special = [edges, edges.nextafter(edges - 1), torch.tensor([-math.inf, math.inf, 0.6])]
        scores = torch.cat([*special, torch.randn(79_817)])[torch.randperm(80_000)].view(-1, 2)
        labels = torch.randint(2, scores.shape)
        cells = 2 * (torch.bucketize(scores, edges, right=True) - 1).clamp(min=0) + labels
        expected = [column.bincount(minlength=180).view(90, 2).tolist() for column in cells.T]
        metric.to("cuda" if rehearse else "cpu")
        for size in (1000, len(scores)):
            metric.reset()
            for batch in zip(scores.split(size), labels.split(size), strict=True):
                metric.update(*batch)
            assert metric.problem is None and metric.state["counts"].tolist() == expected

    ddplab.launch(program, 1, rehearse=rehearse)


def test_a_float32_score_at_the_end_of_the_range_is_not_outside_it():
    (metric := p.BinnedAUROC(10, -0.3, 0.6)).update(torch.tensor([-0.3, 0.6]), [0, 1])
    assert not metric.state["outside"]


def test_bins_that_are_too_narrow_for_float32_stay_apart():
    (metric := p.BinnedAUROC(10, 1e9, 1e9 + 1)).update([1e9 + 0.15, 1e9 + 0.25], [0, 1])
    assert metric.compute() == 1


def test_large_whole_numbers_are_exact_as_far_as_they_are_accepted():
    (auroc := p.AUROC()).update(torch.tensor([2**53 - 1, 2**53, 2**60]), [0, 1, 1])
    (accuracy := p.Accuracy()).update(torch.tensor([2**24 + 1]), torch.tensor([2.0**24]))
    assert auroc.compute() == 1 and accuracy.compute() == 0


@pytest.mark.parametrize("make", ALL)
def test_state_follows_the_device_and_keeps_no_graph(make):
    feed(metric := make(), torch.arange(4.0, requires_grad=True))
    tensors = []
    p.transport.replace(
        nn.Sequential(metric).to("meta")[0].state, torch.Tensor, lambda t, _: tensors.append(t)
    )
    assert tensors and all(t.is_meta and not t.requires_grad for t in tensors)


@pytest.mark.parametrize("share_tied", [0, 0.6, 0.99, 1])
def test_no_rank_receives_much_more_than_its_share(share_tied):
    def program(rank):
        torch.manual_seed(rank)
        scores = (torch.rand(20_000) + rank) * (torch.rand(20_000) >= share_tied)
        (metric := p.AUROC()).update(scores, torch.rand(20_000) < 0.3)
        metric.compute()

    trace = ddplab.launch(program, 4)._report.trace
    for rank, state in enumerate(trace.ranks):
        calls = [trace.call(rank, index) for index in range(len(state.ids))]
        assert sum(sum(call.expects) for call in calls if call.op == "all_to_all_single") < 22_000
        assert max(call.numel for call in calls if call.op != "all_to_all_single") < 5000


def test_ranks_may_hold_different_dtypes_and_infinities():
    def program(rank):
        scores = [torch.tensor([0.1, math.inf]), [0.1, -math.inf], torch.tensor([0, 7])][rank]
        (metric := p.AUROC()).update(scores, [rank == 0, rank != 1])
        return metric.compute()

    assert on_ranks(program) == [1, 1, 1]  # float32's 0.1 is a little above float64's


@pytest.mark.parametrize(
    ("make", "bad", "said"),
    [
        (p.AUROC, ([0.5, math.nan], [0, 1]), "a score is NaN"),
        (p.BinnedROC, ([0.5, math.nan], [0, 1]), "a score is NaN"),
        (p.AveragePrecision, ([0.5, 0.1], [0, 2]), "labels must be 0 or 1, not 2"),
        (p.AUROC, ([0.5, 0.1], [-1, 1]), "labels must be 0 or 1, not -1"),
        (p.BinnedAUROC, ([0.5, 0.1], [0.5, 1]), "labels must be 0 or 1, not 0.5"),
        (p.ROC, ([0.5], [0, 1]), "differ in shape: [1] and [2]"),
        (p.AUROC, (np.eye(2), np.eye(2)), "num_labels is None"),
        (p.AUROC, ([1],), "TypeError"),
        (p.Accuracy, ([0.3, 0.7], [0, 1]), "class indices"),
        (p.MeanAbsoluteError, ([math.nan], [0]), "is NaN"),
        (p.AUROC, ([2**53, 2**53 + 1], [0, 1]), "beyond 2**53"),
        (p.ROC, (np.array([2**63 + 1], dtype=np.uint64), [1]), "beyond 2**53"),
        (p.MeanAbsoluteError, ([-(2**60)], [1 - 2**60]), "beyond 2**53"),
        (p.Accuracy, ([math.inf], [0]), "class indices"),
        (p.Mean, ([1], [-1]), "not negative"),
        (ALL[-1], ([1], [1, 2]), "differ in length"),
    ],
)
def test_one_ranks_bad_data_is_remembered_and_raised_on_all(make, bad, said):
    def program(rank):
        metric = make()
        if rank == 1:
            metric.update(*bad)
        metric.update([0, 1], [0, 1])
        metric.compute()

    assert all("On rank 1" in text and said in text for text in errors_on_ranks(program))


def test_ranks_with_different_settings_are_told():
    messages = errors_on_ranks(lambda rank: p.BinnedAUROC(10 + rank).compute())
    assert all("disagree on the metric" in message for message in messages)


def test_undefined_metrics_are_nan_with_a_warning():
    def program(rank):
        for make in ALL:
            metrics = [make()]
            if make in SCORED + BINNED:
                metrics.append(make())
                metrics[1].update([0.2, 0.4], [0, 0])
            for metric in metrics:
                with pytest.warns(UserWarning, match="is NaN"):
                    value = metric.compute()
                assert (value[1] if isinstance(value, tuple) else value).isnan().all()

    on_ranks(program, 2)


def test_map_leaves_out_a_class_without_positives():
    for average, expected in [("macro", 0.5), (None, torch.tensor([0.5, math.nan]))]:
        metric = p.AveragePrecision(num_labels=2, average=average)
        metric.update([[0.9, 0.5], [0.1, 0.5]], [[0, 0], [1, 0]])
        with pytest.warns(UserWarning, match=r"labels \[1\]"):
            assert_equal(metric.compute(), expected)


def test_logits_in_a_binned_metric_get_a_warning():
    (metric := p.BinnedAUROC()).update([-3, 4], [0, 1])
    with pytest.warns(UserWarning, match="outside 0.0 to 1.0"):
        assert metric.compute() == 1


def test_one_ranks_early_score_outside_the_bins_warns_every_rank():
    def program(rank):
        (metric := p.BinnedAUROC()).update([2 * rank], [1])
        metric.update([0.5], [0])
        with pytest.warns(UserWarning, match="outside"):
            metric.compute()

    on_ranks(program, 2)


def test_the_first_problem_is_told_until_reset():
    (metric := p.MeanAbsoluteError()).update(torch.ones(2, 3), torch.ones(3, 2))
    metric.update([math.nan], [0])
    with pytest.raises(ValueError, match="differ in shape"):
        metric.compute()
    metric.reset()
    metric.update([3], [1])
    assert metric.compute() == 2


def test_a_value_without_weight_is_left_out_even_if_it_is_nan():
    (metric := p.Mean()).update([math.nan, 4], [0, 2])
    assert metric.compute() == 4


@pytest.mark.parametrize("make", [p.AUROC, ALL[-1]])
def test_the_caller_may_reuse_its_tensors(make):
    scores, labels = torch.tensor([0.0, 1.0]), torch.tensor([False, True])
    (metric := make()).update(scores, labels)
    scores.zero_(), labels.zero_()
    assert metric.compute() == 1


def test_ties_may_span_the_chunks_of_a_large_dataset():
    random = np.random.default_rng(0)
    scores, labels = random.integers(0, 7, 200_000), random.random(200_000) < 0.9
    (metric := p.AveragePrecision()).update(scores, labels)
    assert_equal(metric.compute(), sk.average_precision_score(labels, scores))


@pytest.mark.parametrize(
    "settings", [{"num_labels": 0}, {"average": "micro"}, {"bins": 0}, {"low": 1}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        p.BinnedAUROC(**settings)
