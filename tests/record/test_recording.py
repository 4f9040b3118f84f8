"""Every call is seen and named, and recording changes nothing."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddplab
from ddplab._record.call_sites import blocks
from ddplab.course import calls
from tests.helpers import write


def test_every_kind_of_call_is_recorded_with_its_line_and_gives_the_right_result(launch):
    def program(rank):
        def two():
            return [torch.zeros(2), torch.zeros(2)]

        def mine():
            return torch.full((2,), rank + 1.0)

        dist.all_reduce(largest := mine(), op=dist.ReduceOp.MAX)
        dist.broadcast(shared := mine(), src=1)
        dist.reduce(mine(), dst=0)
        dist.all_gather(everyone := two(), mine())
        dist.gather(mine(), two() if rank == 0 else None, dst=0)
        dist.scatter(mine(), two() if rank == 0 else None, src=0)
        dist.reduce_scatter(summed := mine(), [mine(), mine()])
        dist.all_to_all_single(swapped := mine(), mine())
        dist.barrier()
        dist.monitored_barrier()
        dist.all_gather_object([None, None], "x" * rank)
        dist.new_group([1])
        (dist.recv if rank else dist.send)(mine(), 1 - rank, tag=7)
        (dist.isend if rank else dist.irecv)(mine(), 1 - rank).wait()
        return [t.tolist() for t in (largest, shared, torch.cat(everyone), summed, swapped)]

    run = launch(program, 2)
    run.assert_clean()
    assert run.results[0] == [[2, 2], [2, 2], [1, 1, 2, 2], [3, 3], [1, 2]]
    seen = calls(run)
    assert [call.name for call in seen] == [
        *("all_reduce", "broadcast", "reduce", "all_gather", "gather", "scatter"),
        *("reduce_scatter", "all_to_all_single", "barrier", "monitored_barrier"),
        *("all_gather_object", "all_gather_object", "new_group", "send", "irecv"),
    ]
    assert all(f"dist.{call.name}" in call.stack[0].source for call in seen)
    assert (seen[0].reduce, seen[0].dtype, seen[0].shape) == ("MAX", "float32", (2,))
    assert (seen[1].peer, seen[-2].peer, seen[-2].tag) == (1, 1, 7)
    assert [call.continues for call in seen[10:13]] == [False, True, False]
    assert not any(map(math.isnan, run._report.trace.ranks[0].ended))


def test_ddps_hidden_calls_are_named(launch):
    def program(rank):
        model = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
        for _ in range(2):
            output = model(torch.randn(4, 2))
            output.sum().backward()

    named = {call.name: call.stack[0].source for call in calls(launch(program, 2))}
    assert named.pop("gradient all_reduce in backward()") == "output.sum().backward()"
    assert named.pop("buffer broadcast in DDP's forward()").startswith("output = model(")
    assert named.pop("bucket order broadcast in DDP's forward()").startswith("output = model(")
    assert named.pop("parameter broadcast in DDP()").startswith("model = DDP(")
    assert set(named) == {f"parameter check ({op}) in DDP()" for op in ("all_gather", "broadcast")}


def test_recording_adds_no_collective():
    def program(rank):
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        before = backend._get_sequence_number_for_group()
        dist.all_reduce(torch.ones(1))
        dist.barrier()
        return before, backend._get_sequence_number_for_group()

    assert ddplab.launch(program).results == [(0, 2), (0, 2)]


def test_it_works_under_inference_mode_fsdp_and_compile():
    def program(rank):
        from torch.distributed.fsdp import fully_shard

        with torch.inference_mode():
            dist.all_reduce(torch.ones(1))
        sharded = fully_shard(nn.Linear(4, 4))
        sharded(torch.ones(2, 4)).sum().backward()
        compiled = torch.compile(DDP(nn.Linear(2, 1)), backend="aot_eager")
        for _ in range(2):
            compiled(torch.ones(2)).sum().backward()

        @torch.compile(backend="aot_eager", fullgraph=True)
        def doubled_sum(value):
            dist.all_reduce(value)
            return value * 2

        return doubled_sum(torch.ones(1)).item()

    run = ddplab.launch(program, timeout=120)
    run.assert_clean()
    assert run.results == [4, 4]
    ops = [call.op for call in calls(run)]
    assert {"all_gather_into_tensor", "reduce_scatter_tensor"} <= set(ops)
    assert ops.count("all_reduce") == 4


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("call()", []),
        ("f(call() , a if b else c)", []),
        ("for x in y:\n    if x:\n        call()", [("loop", 1, 0), ("branch", 2, 0)]),
        ("if x: pass\nelse: call()", [("branch", 1, 1)]),
        ("if call(): pass", []),
        ("x = None if y else call()", [("branch", 1, 1)]),
        ("x and call()", [("branch", 1, 1)]),
        ("[call() for x in y]", [("loop", 1, 0)]),
        ("while x:\n    if y: continue\n    call()", [("loop", 1, 0), ("branch", 2, 1)]),
        ("if x:\n    def f():\n        with a:\n            call()", []),
        ("call() this is no Python", []),
    ],
)
def test_the_blocks_around_a_call(tmp_path, source, expected):
    file = write(tmp_path / "program.py", source)
    line, text = next((n, t) for n, t in enumerate(source.split("\n"), 1) if "call()" in t)
    column = text.index("call()")
    found = blocks(str(file), (line, column), (line, column + len("call()")))
    assert [(block.kind, block.line, block.arm) for block in found] == expected
