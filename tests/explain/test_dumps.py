import json
import os
import pickle

import pytest
import torch
import torch.distributed as dist

import ddplab


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Real gloo dumps of ranks whose last calls can never meet."""
    folder = tmp_path_factory.mktemp("dumps")

    def program(rank):
        pair = dist.new_group([0, 1])
        for _ in range(3):
            dist.all_reduce(torch.ones(2))
            if rank < 2:
                dist.broadcast(torch.ones(1), 0, group=pair)
        if rank == 0:
            work = dist.all_gather([torch.ones(4)] * 3, torch.ones(4), async_op=True)
        else:
            work = dist.barrier(async_op=True)
        c10d = torch._C._distributed_c10d
        for kind, dump in [("pickle", c10d._dump_fr_trace), ("json", c10d._dump_fr_trace_json)]:
            (folder / kind).mkdir(exist_ok=True)
            (folder / kind / f"trace_{rank}").write_bytes(dump())
        work.wait()

    assert ddplab.launch(program, 3, check=False).status == "hung"
    return folder


@pytest.mark.parametrize("kind", ["pickle", "json"])
def test_real_gloo_dumps(real, kind):
    run = ddplab.explain(real / kind)
    (finding,) = run.findings
    assert (run.status, run.world_size) == ("hung", 3)
    assert finding.message == "rank 0 waits in all_gather, which ranks 1 and 2 never call."
    assert [f.function for f in finding.sites[0].stack] == ["program"] * (kind == "pickle")


def nccl_dump(numbers, last_state, size=4):
    """Our own sample, in the shape that PyTorch's FlightRecorder.hpp describes."""
    entries = [
        {
            "process_group": ["0", "default_pg"],
            "profiling_name": "nccl:all_reduce",
            "collective_seq_id": number,
            "time_created_ns": number * 10**9,
            "state": last_state if number == numbers[-1] else "completed",
            "retired": True,
            "input_sizes": [[size if number == numbers[-1] else 4]],
            "input_dtypes": ["BFloat16"],
        }
        for number in numbers
    ]
    return {"version": "2.10", "pg_config": {"0": {"ranks": "[0, 1, 2]"}}, "entries": entries}


@pytest.mark.parametrize(
    ("second", "said"),
    [
        (nccl_dump(range(5, 9), "completed"), "rank 1 is behind the others and rank 2 has no file"),
        (nccl_dump(range(7, 10), "started", 3), "bfloat16[4] on rank 0 and bfloat16[3] on rank 1"),
    ],
)
def test_rings_that_have_wrapped_are_lined_up(tmp_path, second, said):
    (tmp_path / "nccl_trace_rank_0").write_bytes(pickle.dumps(nccl_dump(range(6, 10), "started")))
    (tmp_path / "nccl_trace_rank_1.json").write_text(json.dumps(second, indent=1), "utf-16")
    assert said in ddplab.explain(tmp_path).findings[0].message


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "rank_0").write_bytes(pickle.dumps({"entries": [Trap()]}))
    with pytest.raises(ValueError, match="runs no code"):
        ddplab.explain(tmp_path / "rank_0")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "end", "said"), [("r0", 99, "not a whole"), ("x", None, "whose")])
def test_a_cut_or_nameless_dump(real, tmp_path, name, end, said):
    (tmp_path / name).write_bytes((real / "pickle" / "trace_0").read_bytes()[:end])
    with pytest.raises(ValueError, match=said):
        ddplab.explain(tmp_path / name)
