"""The simulated NCCL takes the dtypes and reductions that NCCL takes, and gives NCCL's results."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import ddplab

HALF = "PREMUL_SUM with a factor of 0.5"
# The dtype, the reduction, what each of the two ranks puts in, and NCCL's result.
CASES = [
    (torch.int64, "AVG", [[1, -1, 2**60 + 1, 6], [4, -4, 2**60 + 1, 0]], [2, -2, 2**60 + 1, 3]),
    (torch.int32, "AVG", [[1, -1, 0, 6], [4, -4, 1, 0]], [2, -2, 0, 3]),
    (torch.uint8, "AVG", [[1, 1, 0, 6], [4, 1, 1, 0]], [2, 1, 0, 3]),
    (torch.bool, "SUM", [[1, 1, 0, 0], [1, 0, 1, 0]], [1, 1, 1, 0]),
    (torch.float32, HALF, [[1, 2, 3, 4], [4, 4, 4, 4]], [2.5, 3, 3.5, 4]),
    (torch.float8_e4m3fn, "AVG", [[1, 2, 3, 4], [4, 4, 4, 4]], [2.5, 3, 3.5, 4]),
    (torch.float8_e5m2, "MAX", [[1, 2, 3, 4], [2, 2, 2, 2]], [2, 2, 3, 4]),
]


def same_bytes(got, expected):
    return got.view(torch.uint8).tolist() == expected.view(torch.uint8).tolist()


def check_each_collective(rank, mine, op, expected, async_op):
    def wait(work):
        assert work.wait(timedelta(seconds=60)) if async_op else work is None

    share = expected.chunk(2)[rank]
    wait(dist.all_reduce(out := mine.clone(), op, async_op=async_op))
    assert same_bytes(out, expected)
    wait(dist.reduce(out := mine.clone(), 1, op, async_op=async_op))
    assert same_bytes(out, expected if rank == 1 else mine)
    wait(dist.reduce_scatter(out := mine[:2].clone(), list(mine.chunk(2)), op, async_op=async_op))
    assert same_bytes(out, share)
    wait(dist.reduce_scatter_tensor(out := mine[:2].clone(), mine, op, async_op=async_op))
    assert same_bytes(out, share)
    dist.all_reduce_coalesced(outs := [mine[:1].clone(), mine[1:].clone()], op)
    assert same_bytes(torch.cat(outs), expected)
    (out,) = dist.all_reduce(mine.clone(), op, async_op=True).get_future().wait()
    assert same_bytes(out, expected)


def test_every_reducing_collective_gives_what_nccl_gives():
    def work(rank):
        warnings.simplefilter("ignore", FutureWarning)
        for dtype, name, inputs, result in CASES:
            op = dist._make_nccl_premul_sum(0.5) if name == HALF else getattr(ReduceOp, name)
            mine = torch.tensor(inputs[rank]).to("cuda", dtype)
            for async_op in (False, True):
                with torch.inference_mode(async_op):  # Lightning validates in inference mode.
                    check_each_collective(rank, mine, op, torch.tensor(result).to(dtype), async_op)

        mine = torch.tensor([1, 7] if rank else [4, 2], device="cuda")
        assert functional.all_reduce(mine, "avg", dist.group.WORLD).tolist() == [2, 4]
        shares = functional.reduce_scatter_tensor(mine, "avg", 0, dist.group.WORLD)
        assert shares.tolist() == [[2], [4]][rank]
        dist.all_reduce(mine, ReduceOp.AVG, dist.new_group(backend="cpu:gloo,cuda:nccl"))
        assert mine.tolist() == [2, 4]

        mine = torch.tensor([rank + 0.5]).to("cuda", torch.float8_e4m3fn)
        dist.all_gather(both := [mine.clone(), mine.clone()], mine)
        dist.broadcast(mine, 1)
        assert [tensor.item() for tensor in (*both, mine)] == [0.5, 1.5, 1.5]

    run = ddplab.launch(work, 2, rehearse=True, timeout=120)
    assert run.findings == []


def test_each_backend_still_refuses_what_it_really_refuses():
    def work(rank):
        ones, gloo = torch.ones(2, dtype=torch.int64, device="cuda"), dist.new_group(backend="gloo")
        with pytest.raises(ValueError, match="BOR with NCCL"):
            dist.all_reduce(ones, ReduceOp.BOR)
        with pytest.raises(TypeError, match="AVG with boolean inputs"):
            dist.all_reduce(ones.bool(), ReduceOp.AVG)
        dist.all_reduce(ones, ReduceOp.BOR, gloo)
        with pytest.raises(RuntimeError):
            dist.all_reduce(ones, ReduceOp.AVG, gloo)

    ddplab.launch(work, 2, rehearse=True)


def test_an_average_of_integers_that_one_rank_skips_is_a_hang():
    def work(rank):
        if rank == 0:
            dist.all_reduce(torch.tensor([1], device="cuda"), ReduceOp.AVG, async_op=True).wait()

    assert ddplab.launch(work, 2, rehearse=True, check=False).status == "hung"
