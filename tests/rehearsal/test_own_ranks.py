"""Scripts that start their own ranks. ddplab runs such a script once, and follows its children."""

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
    import os, signal, sys, torch, torch.distributed as dist, torch.multiprocessing as mp
    HAS_GPU = torch.cuda.is_available()

    def work(rank, size, fault=""):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        dist.init_process_group("nccl" if HAS_GPU else "gloo", rank=rank, world_size=size)
        print("hello from", rank, os.environ.get("LOCAL_RANK"))
        total = torch.ones(1, device=rank if HAS_GPU else "cpu")
        if fault == "kill" and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raise" and rank == 1:
            raise KeyError("mine")
        if fault == "forget":
            dist.all_reduce(total, async_op=True)
        if fault != "skip" or rank == 0:
            dist.all_reduce(total)

    def start(size, fault=""):
        children = [mp.Process(target=work, args=(r, size, fault)) for r in range(size)]
        [child.start() for child in children], [child.join() for child in children]

    def fork(size, fault=""):
        mp.start_processes(work, (size, fault), size, start_method="fork")

    if __name__ == "__main__":
        print("preparing")
        START
        print("all done")
"""


def script(start):
    return SCRIPT.replace("START", start)


def test_it_runs_once_and_its_new_interpreters_have_the_gpus_too(run):
    done, report = run(script("n = torch.cuda.device_count(); mp.spawn(work, (n,), n)"), "--cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert report["checked"] == "2 ranks on simulated GPUs, 1 collective"
    assert done.stdout.count("preparing") == done.stdout.count("all done") == 1
    assert "[rank 1] hello from 1 None" in done.stdout
    assert "started these ranks itself (line 27 of train.py)" in report["notes"][0]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("start", "status", "said"),
    [
        ("start(2, 'skip')", "hung", "rank 0"),
        ("fork(2, 'raise')", "failed", "rank 1 raised KeyError (line 12 of train.py)"),
        ("fork(2, 'kill')", "failed", "rank 1 was killed by SIGKILL"),
        ("start(2, 'kill')", "failed", "rank 1 was killed by SIGKILL"),
        ("fork(3); fork(2, 'forget'); fork(1)", "ok", "ranks 0 and 1 never waited"),
        ("fork(2); 1 / 0", "failed", "rank 0 raised ZeroDivisionError (line 27 of train.py)"),
    ],
)
def test_a_fault_is_found_whenever_it_comes(run, start, status, said):
    done, report = run(script(start))
    (finding,) = report["findings"]
    assert (report["status"], done.returncode) == (status, 1) and said in finding["message"]


@pytest.mark.parametrize(
    ("start", "said"),
    [
        ("start(3)", "Pass -n 3"),
        ("mp.start_processes(work, (4,), 2, start_method='fork')", "other machines"),
        (
            "import subprocess; sys.argv[1:] or subprocess.run([sys.executable, __file__, '1'])",
            "record",
        ),
    ],
)
def test_what_cannot_be_followed_gets_a_clear_error(run, start, said):
    done, report = run(script(start))
    assert (done.returncode, report) == (2, None) and said in done.stderr, done.stderr


LEAVING = """
    import multiprocessing, os, signal, time, torch, torch.distributed as dist

    def work(rank):
        dist.init_process_group("gloo", "tcp://127.0.0.1:1", rank=rank, world_size=2)
        dist.all_reduce(torch.ones(1))
        both_are_done.wait()
        if rank == 1:
            {ending}
        os._exit(0)

    def join_and_close():
        for rank in ranks:
            rank.join()
            rank.close()

    context = multiprocessing.get_context("fork")
    both_are_done = context.Barrier(2)
    ranks = [context.Process(target=work, args=(rank,)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    {afterwards}
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.mark.parametrize(
    ("ending", "afterwards", "said"),
    [
        ("pass", "join_and_close()", "OK"),
        ("pass", "join_and_close(); os._exit(0)", "OK"),
        ("os._exit(3)", "join_and_close()", "rank 1 exited with status 3"),
        (KILL, "join_and_close()", "rank 1 was killed by SIGKILL"),
        (f"os.fork() or time.sleep(600); {KILL}", "ranks.clear()", "rank 1 was killed by SIGKILL"),
        ("pass", "os.wait(); os.wait()", "could not learn its exit code"),
    ],
    ids=["closed", "script exits", "code 3", "killed", "leaves a child", "os.wait"],
)
def test_the_run_ends_however_the_ranks_exit(run, ending, afterwards, said):
    # The deadline only keeps a broken launcher from hanging the test.
    done, _ = run(LEAVING.format(ending=ending, afterwards=afterwards), "--deadline", "60")
    assert said in done.stdout + done.stderr and (done.returncode == 0) == (said == "OK")


def test_ranks_may_form_two_worlds_on_two_ports(run):
    source = """
        import torch, torch.distributed as dist

        def work(rank):
            address = f"tcp://127.0.0.1:{1 + rank // 2}"
            dist.init_process_group("gloo", address, rank=rank % 2, world_size=2)
            dist.all_reduce(total := torch.tensor(rank))
            assert total == [1, 5][rank // 2]

        torch.multiprocessing.start_processes(work, nprocs=4, start_method="fork")
    """
    done, _ = run(source, "--deadline", "60")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_torchrun_script_with_a_helper_process_keeps_all_its_ranks(run):
    done, report = run(
        script("p = mp.Process(target=print); p.start(); work(int(os.environ['RANK']), 2)")
    )
    assert (done.returncode, report["notes"], done.stdout.count("all done")) == (0, [], 2)


def test_ranks_that_never_meet_are_not_called_ok(run):
    done, report = run("import torch\nif torch.cuda.is_available():\n    1 / 0")
    assert done.returncode == 3 and "Inconclusive: no rank created a process group" in done.stdout
    assert "add --cpu" in report["reason"]


def test_a_rehearsal_that_trains_without_a_collective_is_not_called_ok(run):
    source = """
        import torch
        torch.distributed.init_process_group("nccl")
        torch.nn.Linear(1, 1).cuda()(torch.ones(1).cuda()).backward()
    """
    done, report = run(source, "--cpu")
    assert done.returncode == 3 and "never called a collective" in report["reason"]


def test_later_ranks_without_a_process_group_do_not_hide_those_that_were_checked(run):
    done, report = run(script("fork(2); mp.start_processes(print, (), 2, start_method='fork')"))
    assert (done.returncode, report["checked"]) == (0, "2 ranks, 1 collective")
    assert "This report is about group 1" in report["notes"][0]
