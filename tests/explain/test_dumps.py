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


def save(folder, *dumps):
    for rank, dump in enumerate(dumps):
        (folder / f"rank_{rank}").write_bytes(pickle.dumps(dump))


def test_a_rank_whose_ring_has_lost_a_quiet_group_is_not_behind(tmp_path):
    dumps = [nccl_dump(range(6, 10), "started") for _ in range(2)] + [
        nccl_dump(range(6, 9), "completed")
    ]
    (quiet,) = nccl_dump([1], "completed")["entries"]
    for dump in dumps:
        dump["pg_config"]["1"] = {"ranks": "[0, 1]"}
    dumps[0]["entries"].insert(0, quiet | {"process_group": ["1", "pair"]})
    dumps[1]["entries"][0]["record_id"] = 6
    save(tmp_path, *dumps)
    assert ddplab.explain(tmp_path).findings[0].message == (
        "ranks 0 and 1 wait in all_reduce and rank 2 is behind the others."
    )


def test_only_a_files_own_ending_makes_it_native(tmp_path):
    dump = nccl_dump([1], "started")
    files = ["/torch/Work.h", "/torch/Ops.cpp", "/home/j.hall/a.so.b/train.py"]
    dump["entries"][0]["frames"] = [{"filename": file, "line": 7, "name": "f"} for file in files]
    save(tmp_path, dump)
    sites = ddplab.explain(tmp_path).findings[0].sites
    assert [frame.file for site in sites for frame in site.stack] == files[2:]


@pytest.mark.parametrize(("content", "said"), [(b"", "is empty"), (b"\x80\x02}", "is damaged")])
def test_a_dump_that_was_not_written_is_reported(tmp_path, content, said):
    save(tmp_path, nccl_dump([1], "started"))
    (tmp_path / "rank_1").write_bytes(content)
    assert f"rank_1 was left out: it {said}" in " ".join(str(ddplab.explain(tmp_path)).split())


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "rank_0").write_bytes(pickle.dumps({"entries": [Trap()]}))
    with pytest.raises(ValueError, match="runs no code"):
        ddplab.explain(tmp_path / "rank_0")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "end", "said"), [("r0", 99, "not a whole"), ("x", None, "which rank")]
)
def test_a_cut_or_nameless_dump(real, tmp_path, name, end, said):
    (tmp_path / name).write_bytes((real / "pickle" / "trace_0").read_bytes()[:end])
    with pytest.raises(ValueError, match=said):
        ddplab.explain(tmp_path / name)
