"""Gathers of tensors whose lengths, shapes or dtypes differ between the ranks."""

import collections

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DistributedSampler

import ddplab
from ddplab import patterns as p
from ddplab.testing import assert_same_on_any_world_size
from tests.patterns.helpers import errors_on_ranks, on_ranks, uneven_shard

Pair = collections.namedtuple("Pair", "first second")
DTYPES = [torch.float64, torch.bfloat16, torch.bool, torch.int16, torch.uint8, torch.complex64]


def odd_tensor(random):
    shape = random.choice([0, 1, 1, 2, 3, 60], random.integers(0, 4)).tolist()
    tensor = torch.from_numpy(random.integers(0, 3, [*shape, 2])).to(random.choice(DTYPES))[..., 0]
    return tensor.conj().permute(random.permutation(len(shape)).tolist())


def odd_data(seed, rank):
    random = np.random.default_rng([seed, rank])
    tensors = [
        ("a", odd_tensor(random)),
        ("b", [Pair(odd_tensor(random), rank), odd_tensor(random)]),
    ]
    return dict(tensors[:: (-1) ** rank], names=["x"] * rank, nothing=None)


def test_ragged_gathers_deliver_any_data(size):
    def program(rank):
        for seed in range(25):
            mine, dst = odd_data(seed, rank), seed % size
            with torch.inference_mode(seed % 2 == 0):
                everyone, at_dst = p.all_gather_ragged(mine), p.gather_ragged(mine, dst)
            assert (at_dst is None) == (rank != dst)
            for gathered in filter(None, [everyone, at_dst]):
                assert len(gathered) == size
                for source, got in enumerate(gathered):
                    expected = odd_data(seed, source)
                    assert got.pop("names") == expected.pop("names")
                    assert type(got["b"][0]) is Pair
                    assert_close(got, expected, rtol=0, atol=0)

    on_ranks(program, size)


def test_padded_gather_equals_the_shards(size):
    def program(rank):
        for seed, dtype in enumerate(DTYPES * 2):
            whole = torch.arange(seed * 3).view(seed, 3).to(dtype)
            shards = [
                whole[uneven_shard(np.random.default_rng(seed), seed, r, size)] for r in range(size)
            ]
            assert_close(p.all_gather_padded(shards[rank]), shards, rtol=0, atol=0)

    on_ranks(program, size)


@pytest.mark.parametrize("length", [2, 11])
def test_dataset_order_is_restored_and_repeats_are_dropped(size, length):
    def program(rank):
        indices = list(DistributedSampler(range(length), shuffle=True))
        values = {"square": torch.tensor(indices) ** 2, "name": [f"#{i}" for i in indices]}
        unpadded = list(p.EvalSampler(range(length)))
        rows = torch.tensor([[i, -i] for i in unpadded])  # float32[0] on a rank without data
        return p.all_gather_in_order(values, indices), p.all_gather_in_order(rows, unpadded)

    for columns, rows in on_ranks(program, size):
        assert columns["square"].tolist() == [i * i for i in range(length)]
        assert columns["name"] == [f"#{i}" for i in range(length)]
        assert_close(rows, torch.tensor([[i, -i] for i in range(length)]))


@pytest.mark.parametrize("length", [0, 1, 7])
def test_a_list_may_hold_anything_for_each_sample(length):
    def detected(index):
        count = [0, 2, 3000][index % 3]  # 3000 is large enough to be sent separately.
        return {"boxes": torch.full([count, 4], index), "masks": [torch.ones(2)] * index}

    def program(rank):
        indices = list(p.EvalSampler(range(length)))
        columns = collections.defaultdict(list)  # which has no keys on a rank without samples
        for index in indices:
            columns["boxes"].append(detected(index)["boxes"])
        samples = p.all_gather_in_order(list(map(detected, indices)), indices)
        assert_close(samples, list(map(detected, range(length))))
        boxes = p.all_gather_in_order(columns, indices).get("boxes", [])
        assert_close(boxes, [sample["boxes"] for sample in samples])

    on_ranks(program, 3)


def test_no_call_has_a_dtype_that_nccl_lacks():
    """torch's NCCLUtils.hpp lists NCCL's dtypes. int16 and the wider unsigned ones are missing."""

    def program(rank):
        for dtype in (torch.int16, torch.uint16, torch.uint32):
            mine = torch.full([20_000 + rank], 300 + rank, dtype=dtype)
            for gather in (p.all_gather_padded, p.all_gather_ragged):
                assert [(t.dtype, t[-1].item()) for t in gather(mine)] == [
                    (dtype, 300),
                    (dtype, 301),
                ]
        for reduce in (p.ring_all_reduce, p.naive_all_reduce, p.tree_all_reduce):
            assert reduce(torch.tensor([300, -1, 2], dtype=torch.int16)).tolist() == [600, -2, 4]

    dtypes = {call.dtype for call in ddplab.launch(program, 2)._report.trace.calls}
    assert dtypes == {"uint8", "int64"}


def test_a_contrastive_loss_gets_one_process_gradients(size):
    def gradients(model, batch, gather):
        both = gather(model(batch))
        nn.functional.cross_entropy(both[:, :3] @ both[:, 3:].T, torch.arange(7)).backward()
        return [parameter.grad for parameter in model.parameters()]

    def program(rank):
        for seed in range(4):
            torch.manual_seed(seed)
            batch, model, alone = torch.randn(7, 4).double(), nn.Linear(4, 6), nn.Linear(4, 6)
            alone.load_state_dict(model.state_dict())
            mine = batch[uneven_shard(np.random.default_rng(seed), 7, rank, size)]
            wrapped = nn.parallel.DistributedDataParallel(model.double())
            expected = gradients(alone.double(), batch, lambda rows: rows)
            assert_close(
                gradients(wrapped, mine, p.all_gather_with_grad), expected, rtol=0, atol=1e-9
            )

    on_ranks(program, size)


def test_it_cures_torchmetrics_on_a_rank_without_data():
    def program(rank):
        import torchmetrics

        metric = torchmetrics.classification.BinaryAUROC(dist_sync_fn=p.all_gather_ragged)
        if rank == 0:
            metric.update(torch.tensor([0.1, 0.6, 0.4, 0.9]), torch.tensor([0, 0, 1, 1]))
        return metric.compute()

    assert_same_on_any_world_size(program, [3])


def test_a_result_is_a_copy():
    for mine in (torch.ones(3), torch.ones(100_000)):
        p.all_gather_ragged(mine)[0].zero_()
        assert mine.all()


@pytest.mark.parametrize(
    ("program", "said"),
    [
        (lambda r: p.all_gather_ragged({"ab"[r == 1]: torch.ones(1)}), "data['a'] is a tensor on"),
        (lambda r: p.gather_ragged([torch.ones(1)] * r), "differ in structure"),
        (lambda r: p.all_gather_ragged((lambda: 0) if r == 2 else 0), "On rank 2: "),
        (lambda r: p.all_gather_ragged(torch.ones(1).to_sparse()), "data is sparse"),
        (lambda r: p.gather_ragged(1, dst=r), "disagree on dst"),
        (lambda r: p.gather_ragged(1, dst=7), "dst=7 is not among"),
        (lambda r: p.all_gather_padded(torch.ones(2, r)), "shape of a row"),
        (lambda r: p.all_gather_padded(torch.ones(2) if r else torch.tensor(1)), "On rank 0"),
        (lambda r: p.all_gather_in_order([5] * r, [r]), "0 values for 1 indices"),
        (lambda r: p.all_gather_in_order({"ab"[r == 2]: [0]}, [r]), "form of the values"),
        (lambda r: p.all_gather_in_order([5], [r / 2]), "whole numbers"),
        (lambda r: p.all_gather_with_grad(torch.ones(1, requires_grad=r > 0)), "needs gradients"),
        (lambda r: p.ring_all_reduce(torch.ones(r)), "disagree on the dtype and shape"),
    ],
)
def test_bad_input_raises_on_every_rank(program, said):
    assert all(said in message for message in errors_on_ranks(program))


@pytest.mark.parametrize("reduce", [p.ring_all_reduce, p.naive_all_reduce, p.tree_all_reduce])
def test_all_reduces_equal_torchs(size, reduce):
    def program(rank):
        torch.manual_seed(rank)
        for shape in [(), (0,), (1,), (3,), (5, 7), (1000,)]:
            for tensor in (torch.randn(shape).double(), torch.randint(9, (*shape, 2))[..., 0]):
                dist.all_reduce(expected := tensor.clone(memory_format=torch.contiguous_format))
                assert reduce(tensor) is tensor
                assert_close(tensor, expected, rtol=0, atol=1e-9)

    on_ranks(program, size)


def test_large_tensors_have_arrived_when_a_gather_returns():
    def program(rank):
        mine = torch.full([2_000_000 + rank], rank + 1)
        for gather in (p.all_gather_ragged, p.gather_ragged):
            for source, part in enumerate(gather(mine) or ()):
                assert part[-1] == source + 1 and len(part) == 2_000_000 + source

    on_ranks(program)


def test_the_gradient_is_the_sum_over_the_ranks_losses():
    def program(rank):
        mine = torch.ones(rank, requires_grad=True)
        (p.all_gather_with_grad(mine).sum() * 10**rank).backward()
        with torch.set_grad_enabled(rank > 0), pytest.raises(ValueError, match="needs gradients"):
            p.all_gather_with_grad(mine)
        return mine.grad.tolist()

    assert on_ranks(program) == [[], [111], [111, 111]]
