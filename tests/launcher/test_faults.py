"""Faults and the emulated link. Times are checked only from below: a sleep is never short."""

import json
import socket
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddplab
from ddplab import Delay, Kill, Link, patterns
from ddplab._api import flags
from ddplab._launcher.worker.faults import Post, Timetable
from tests.helpers import line_of, python, write


def three_calls(rank):
    times = [time.time()]
    for call in (dist.barrier, lambda: dist.all_reduce(torch.ones(1)), dist.barrier):
        call()
        times.append(time.time())
    return times


def test_a_kill_comes_before_its_call_and_is_not_taken_for_lack_of_memory(no_ghosts, tmp_path):
    run = ddplab.launch(three_calls, 3, faults=[Kill(1, at=2)], check=False)
    (finding,) = run.findings
    line = line_of(three_calls, "all_reduce")
    assert (
        finding.message
        == f"rank 1 was killed by SIGKILL (line {line} of test_faults.py), by an injected fault."
    )
    assert "memory" not in finding.fix and len(run._report.trace.ranks[1].ids) == 1
    assert run.notes == [
        f"the kill of rank 1 was injected before its call 2, all_reduce (line {line} of "
        "test_faults.py)."
    ]
    run.save(tmp_path / "run.json")
    assert str(ddplab.load(tmp_path / "run.json")) == str(run)


@pytest.mark.parametrize("calls", [0, 1])
def test_losing_the_store_with_its_rank_has_secondary_error(calls):
    """As when rank 0 dies while a peer is still starting."""

    def program(rank):
        for _ in range(calls):
            dist.barrier()
        store = dist.distributed_c10d._get_default_store()
        if rank == 1:
            store.set("ready", "")
            store.wait(["never"])
        store.wait(["ready"])
        dist.barrier()

    run = ddplab.launch(program, faults=[Kill(0, at=calls + 1)], check=False)
    assert "DistNetworkError" in run.outputs[1]
    (finding,) = run.findings
    assert finding.message.startswith("rank 0 was killed") and "gave up" not in str(run)


def test_losing_a_store_is_the_finding_if_no_rank_has_died():
    def program(rank):
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        server = dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
        client = dist.TCPStore(*address)
        del server
        if rank == 1:
            client.get("never")
        dist.barrier()

    (finding,) = ddplab.launch(program, check=False).findings
    assert finding.message.startswith("rank 1 raised DistNetworkError")


def test_a_delay_holds_one_call_or_each():
    run = ddplab.launch(three_calls, faults=[Delay(0, 0.1), Delay(1, 0.3, at=3)])
    first, second = run.results
    assert all(first[n + 1] - first[n] >= 0.1 for n in range(3)) and second[3] - second[2] >= 0.3
    assert run.notes[0].endswith("on rank 0 was injected before each of its calls, three times.")


def test_a_long_delay_is_a_timeout_that_names_it():
    run = ddplab.launch(three_calls, faults=[Delay(1, 600, at=2)], timeout=0.5, check=False)
    assert run.status == "timeout" and "An injected delay was holding rank 1" in run.findings[0].why


def test_a_delay_that_is_over_is_not_blamed():
    def program(rank):
        dist.barrier()
        time.sleep(600 * rank)
        dist.barrier()

    run = ddplab.launch(program, faults=[Delay(1, 0.01, at=1)], timeout=1, check=False)
    assert run.status == "timeout" and "delay" not in run.findings[0].why + run.findings[0].fix


def test_what_did_nothing_says_so():
    run = ddplab.launch(three_calls, faults=[Kill(0, at=4)], link=Link(1e6))
    assert "never injected: it was due before call 4, and the rank made 3 calls" in run.notes[0]
    assert "1 MB/s slowed nothing" in run.notes[1]


def test_ddps_own_calls_can_be_hit():
    def program(rank):
        model = DDP(nn.Linear(1, 1))
        for _ in range(3):
            model(torch.ones(1)).backward()

    calls = ddplab.course.calls(ddplab.launch(program))
    run = ddplab.launch(program, faults=[Kill(1, at=len(calls))], check=False)
    (finding,) = run.findings
    assert "backward()" in finding.sites[0].stack[0].source


@pytest.mark.slow
def test_a_script_counts_calls_as_a_function_does(tmp_path):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        dist.all_reduce(torch.ones(1))
    """
    options = ["--kill", "1@2", "--delay", "0:0.01", "--link", "2e7,0.002", "--json", "out.json"]
    script = write(tmp_path / "job.py", source)
    done = python("-m", "ddplab", "run", "-n", 2, *options, script, cwd=tmp_path)
    report = json.loads((tmp_path / "out.json").read_text())
    assert done.returncode == 1 and len(report["notes"]) == 3
    assert report["findings"][0]["message"].endswith("(line 4 of job.py), by an injected fault.")


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Kill(0, at=0), "counts from 1"),
        (lambda: Delay(-1, 1), "counts from 0"),
        (lambda: Delay(0, float("nan")), "finite"),
        (lambda: Link(0), "more than 0"),
        (lambda: Link("20 MB/s"), "must be a number"),
        (lambda: ddplab.launch(three_calls, faults=[Kill(2)]), "no rank 2 among 2"),
        (lambda: ddplab.launch(three_calls, faults=[(1, 2)]), "list of ddplab.Delay"),
        (lambda: ddplab.launch(three_calls, link=1e6), "must be a ddplab.Link"),
        (lambda: flags.to_options(2, ["1"], [], None), "such as 1:0.5@3"),
        (lambda: flags.to_options(2, [], [], "20MB"), "such as 20e6"),
    ],
)
def test_bad_input(make, said):
    with pytest.raises((TypeError, ValueError), match=said):
        make()


def arrivals(*posts):
    """Each post is a rank, "to" or "from", a peer, and a time. A message takes 1 + 0.25 s."""
    table = Timetable(Link(100, 0.25))
    for call, (rank, way, peer, when) in enumerate(posts):
        table.add(Post(rank, call, way == "to", peer, "", 100, when))
    return [table.arrivals.get((post[0], call)) for call, post in enumerate(posts)]


def test_the_timetable():
    assert arrivals((0, "to", 1, 0), (1, "from", 0, 5), (2, "to", 1, 6)) == [6.25, 6.25, None]
    both_ways = (0, "to", 1, 0), (0, "from", 1, 0), (1, "to", 0, 0), (1, "from", None, 0)
    assert arrivals(*both_ways) == [1.25] * 4
    fan_out = (0, "to", 1, 0), (0, "to", 2, 0), (1, "from", 0, 0), (2, "from", 0, 0)
    fan_in = (0, "from", 1, 0), (0, "from", 2, 0), (1, "to", 0, 0), (2, "to", 0, 0)
    assert arrivals(*fan_out) == arrivals(*fan_in) == [1.25, 2.25, 1.25, 2.25]


def test_plain_and_batched_messages_are_held_and_arrive_whole():
    def program(rank):
        spans = []
        for reduce in (patterns.naive_all_reduce, patterns.ring_all_reduce):
            start, tensor = time.time(), torch.ones(3000)
            dist.barrier()
            assert reduce(tensor, check=False).eq(3).all()
            spans.append(time.time() - start)
        return spans

    run = ddplab.launch(program, 3, link=Link(240_000, 0.01))
    naive, ring = run.results[0]
    assert naive >= 4 * (0.01 + 0.05) - 1e-3 and ring >= 4 * (0.01 + 0.05 / 3) - 1e-3
    assert run.notes[0].startswith("sends and receives went over an emulated link of 240 kB/s")


def test_a_batch_over_the_link_keeps_its_name_and_is_never_early():
    def program(rank):
        calls = [(dist.isend, torch.ones(250)), (dist.irecv, torch.empty(250))]
        start = time.time()
        for transfer in dist.batch_isend_irecv([dist.P2POp(*call, 1 - rank) for call in calls]):
            transfer.wait()
        return time.time() - start

    run = ddplab.launch(program, link=Link(20_000, 0.05))
    run.assert_clean()
    assert min(run.results) >= 0.05 + 1000 / 20_000 - 1e-3
    assert ddplab.course.calls(run) == ddplab.course.calls(ddplab.launch(program))
