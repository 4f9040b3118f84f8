"""Work on rank zero, and decisions that all ranks make alike."""

import datetime
import math
import os
import re
import time
import urllib.error

import pytest
import torch
import torch.distributed as dist

import ddplab
from ddplab import patterns as p
from tests.patterns.helpers import errors_on_ranks, on_ranks


class NeedsTwoArguments(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


def throw(error):
    raise error


def test_rank_zero_goes_first(tmp_path):
    def program(rank):
        with p.rank_zero_first():
            if not (tmp_path / "cache").exists():
                time.sleep(0.2)
                (tmp_path / "cache").write_text(f"by {rank}")
            return (tmp_path / "cache").read_text()

    assert on_ranks(program) == ["by 0"] * 3


def test_rank_zeros_result_reaches_all():
    def program(rank):
        return os.getpid(), p.on_rank_zero(lambda: {"pid": os.getpid(), "ones": torch.ones(2)})

    results = on_ranks(program)
    assert all(r["pid"] == results[0][0] and r["ones"].tolist() == [1, 1] for _, r in results)


def test_flags():
    def program(rank):
        flags = [False, rank == 1, torch.tensor(True)]
        return [(p.any_rank(flag), p.all_ranks(flag)) for flag in flags]

    assert on_ranks(program) == [[(False, False), (True, False), (True, True)]] * 3


def test_a_group_with_a_long_timeout_outlasts_the_default_group():
    """A gloo group with a timeout of one second stands in for NCCL's ten minutes."""

    def slowly(rank, seconds):
        jobs_own = dist.new_group()
        slow_group = dist.new_group(backend="gloo")
        for group in (jobs_own, slow_group):
            p.any_rank(True, group)
        jobs_own.set_timeout(datetime.timedelta(seconds=1))
        assert p.on_rank_zero(lambda: time.sleep(seconds) or 7, slow_group) == 7
        with p.rank_zero_first(slow_group):
            time.sleep(seconds if rank == 0 else 0)
        print("the slow group has waited", flush=True)
        p.on_rank_zero(lambda: time.sleep(600), jobs_own)

    run = ddplab.launch(slowly, 2, args=(1.5,), check=False)
    assert re.search("has waited.*Timed out waiting 1000ms", run.outputs[1], re.S)


@pytest.mark.parametrize("kind", [FileNotFoundError, PermissionError, urllib.error.URLError])
def test_an_error_of_the_system_keeps_its_type_on_every_rank(kind):
    def program(rank):
        with pytest.raises(OSError) as first, p.rank_zero_first():
            throw(kind("no such thing"))
        with pytest.raises(ValueError, match="On rank 1") as in_a_loader:
            list(p.in_step(throw(kind("no such thing")) if rank == 1 else 0 for _ in "a"))
        return first.value, in_a_loader.value  # which must pickle

    for rank, errors in enumerate(on_ranks(program, 2)):
        assert all(
            isinstance(e, OSError if kind is urllib.error.URLError else kind) for e in errors
        )
        assert isinstance(errors[0], RuntimeError) == (rank != 0) and "no such" in str(errors[0])


def test_reduce_dict_goes_by_name_and_weight():
    def program(rank):
        values = [{"a": 1, "b": torch.tensor(10.0)}, {"b": 20, "c": 5, "a": 4}, {"a": math.nan}]
        with pytest.warns(UserWarning, match="is zero on all ranks"):
            assert math.isnan(p.reduce_dict({"x": 1}, 0)["x"])
        return p.reduce_dict(values[rank], [1, {"a": 2, "b": 4, "c": 1}, 0][rank])

    assert on_ranks(program) == [{"a": 3, "b": 18, "c": 5}] * 3


def first_fails(rank):
    with p.rank_zero_first():
        throw(OSError("no network"))


@pytest.mark.parametrize(
    ("program", "said"),
    [
        (first_fails, "OSError: no network"),
        (lambda r: p.on_rank_zero(lambda: {}["key"]), "KeyError: 'key'"),
        (lambda r: p.on_rank_zero(lambda: throw(NeedsTwoArguments(1, 2))), "1 and 2"),
        (lambda r: p.on_rank_zero(lambda: lambda: 0), "local object"),
        (lambda r: p.any_rank(torch.ones(2 if r == 1 else 1)), "On rank 1: RuntimeError"),
        (lambda r: p.reduce_dict({"a": torch.ones(1 + r)}), "On rank 1"),
        (lambda r: p.reduce_dict({"a": 1}, 1 - r), "weight of 'a' is -1"),
        (lambda r: p.should_skip(object() if r == 1 else 0), "On rank 1: should_skip cannot look"),
        (lambda r: p.token_weight([3, -r]), "On rank 1: counts of tokens"),
        (lambda r: p.reduce_dict({"a": 1}, math.inf), "weight of 'a' is inf"),
        (lambda r: list(p.in_step(1 / (i + r - 2) for i in range(9))), "On rank 2: ZeroDivision"),
    ],
)
def test_one_ranks_error_reaches_all(program, said):
    assert all(said in message for message in errors_on_ranks(program))


def everything(rank, group, folder):
    """Call each pattern once. `rank` is the rank within the group."""
    size, mine = dist.get_world_size(group) if group else 1, torch.tensor([rank + 1.0])
    total = size * (size + 1) / 2
    root = dist.get_global_rank(group, 0) if group else 0
    with p.rank_zero_first(group):
        assert p.EvalSampler(range(9), group).__iter__().__next__() == rank
    assert next(iter(p.ShardedStream(range(9), group))) == rank
    assert sum(p.all_gather_padded(mine, group)) == sum(p.all_gather_ragged(mine, group)) == total
    assert len(p.gather_ragged(torch.ones(99_999), root, group) or ()) == size * (rank == 0)
    assert p.all_gather_in_order(mine, [rank], group).sum() == total
    assert p.all_gather_with_grad(mine, group).sum() == total
    assert p.on_rank_zero(lambda: rank, group) == 0
    assert p.any_rank(rank == 0, group) and p.all_ranks(True, group)
    assert p.reduce_dict({"a": mine}, group=group) == {"a": total / size}
    assert list(p.in_step("ab", group)) == ["a", "b"]
    p.save_checkpoint(rank, folder / "c.pt", group)
    assert p.load_checkpoint(folder / "c.pt", group) == 0
    assert p.token_weight(mine, group) == size / total and not p.should_skip(mine, group)
    p.save_job({"mine": mine, "all": torch.ones(1)}, folder / "job", group)
    assert p.resume_job({}, folder / "job", group) == {"mine": mine, "all": 1}
    for dealer in (p.ShardedStream, p.EvalSampler):
        assert next(iter(p.on_rank_zero(lambda d=dealer: d(range(9), group), group))) == rank
    for reduce in (p.ring_all_reduce, p.naive_all_reduce, p.tree_all_reduce):
        assert reduce(mine.clone(), group) == total
    for metric in (p.AUROC, p.BinnedAUROC, p.AveragePrecision, p.Accuracy):
        torch.save(metric(group=group), folder / f"{rank}.pt")
        metric = torch.load(folder / f"{rank}.pt", weights_only=False)
        metric.update([0, 1], [0, 1])
        assert metric.compute() == 1
    count = p.FunctionMetric(len, group)
    count.update(mine)
    assert count.compute() == size


def test_everything_works_without_a_process_group(tmp_path):
    everything(0, None, tmp_path)


def test_everything_works_in_a_subgroup_without_rank_zero(tmp_path):
    def program(rank):
        group = dist.new_group([1, 3])
        if rank in (1, 3):
            everything(rank // 2, group, tmp_path)
        else:
            with pytest.raises(ValueError, match="not a member"):
                p.any_rank(True, group)

    on_ranks(program, 4)


def test_rank_zeros_exit_reaches_all_with_its_traceback():
    def program(rank):
        with pytest.raises(SystemExit) as caught:
            p.on_rank_zero(lambda: throw(SystemExit(3)))
        return caught.value.code, getattr(caught.value, "__notes__", [""])[0]

    _, (code, note) = on_ranks(program, 2)
    assert code == 3 and note.startswith("Raised on rank 0:") and "in throw" in note


def test_a_tensor_subclass_comes_from_rank_zero():
    def program(rank):
        from torch.testing._internal.two_tensor import TwoTensor

        return p.on_rank_zero(lambda: TwoTensor(torch.ones(2), torch.zeros(2))).a.tolist()

    assert ddplab.launch(program).results == [[1, 1], [1, 1]]
