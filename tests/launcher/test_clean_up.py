"""Signals from outside and a full disk: nothing stays, and the launch says what happened."""

import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import ddplab
from tests.helpers import is_alive, is_fork_server, leftovers, python, wait_until, write

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="adopting orphans needs Linux")

# A rank with a child in a session of its own, and with an orphan in another.
SLEEPER = """
    import os, pathlib, subprocess, time

    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    orphan = subprocess.check_output("sleep 600 >&- & echo $!", shell=True, start_new_session=True)
    note = pathlib.Path(os.environ["NOTE"])
    note.with_suffix(".part").write_text(f"{os.getppid()} {os.getpid()} {child.pid} {int(orphan)}")
    note.with_suffix(".part").rename(note)
    time.sleep(600)
"""


class Sleeper:
    """The script above, and the processes that it names once a rank runs it."""

    def __init__(self, folder):
        self.script = write(folder / "sleeper.py", SLEEPER)
        self.note = folder / "pids"
        self.family = []

    def wait(self):
        wait_until(self.note.exists)
        self.family = [psutil.Process(int(pid)) for pid in self.note.read_text().split()]
        self.agent = self.family[0]

    def function(self):
        source = self.script.read_text()
        return lambda rank: exec(source, {})

    def survivors(self):
        return [process for process in self.family if is_alive(process.pid)]


@pytest.fixture
def sleeper(tmp_path, monkeypatch, no_ghosts):
    sleeper = Sleeper(tmp_path)
    monkeypatch.setenv("NOTE", str(sleeper.note))
    yield sleeper
    send(signal.SIGKILL, sleeper.family)  # Only a failed test leaves any.


def send(number, processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def in_background(function, *args, **options):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **options)
    pool.shutdown(wait=False)
    return future


def start_job(sleeper, door):
    """A launching process of its own. Afterwards `sleeper.family` is the whole job."""
    if door == "run":
        arguments = ["-m", "ddplab", "run", "-n", "1", sleeper.script]
    else:
        function = f"lambda rank: exec({sleeper.script.read_text()!r}, {{}})"
        arguments = ["-c", f"import ddplab; ddplab.launch({function}, 1, fresh=False)"]

    def ordinary_signals():  # The tests may themselves be running under nohup.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    job = psutil.Popen([sys.executable, *arguments], preexec_fn=ordinary_signals)
    sleeper.family = [job]
    sleeper.wait()
    sleeper.family = [job, *job.children(recursive=True)]
    return job


@pytest.mark.slow
@pytest.mark.parametrize(
    ("door", "number", "is_for_all"),
    [
        ("launch", signal.SIGTERM, True),
        ("launch", signal.SIGHUP, False),
        ("run", signal.SIGHUP, True),
        ("run", signal.SIGTERM, False),
    ],
)
def test_a_job_that_is_ended_by_a_signal_leaves_nothing(sleeper, scratch, door, number, is_for_all):
    job = start_job(sleeper, door)
    targets = [job, sleeper.agent]
    if is_for_all:  # as by name: the detached children are left out
        targets = [process for process in sleeper.family if process.name() != "sleep"]
    send(signal.SIGSTOP, [job])  # Or it might clear away in the agent's place.
    send(number, targets)
    send(signal.SIGCONT, [job])
    assert job.wait(60) == -number
    wait_until(lambda: not sleeper.survivors())
    assert leftovers(scratch) == []


@pytest.mark.slow
def test_stopped_helpers_leave_nothing_when_the_launching_process_dies(sleeper, scratch):
    job = start_job(sleeper, "run")
    send(signal.SIGSTOP, [job, sleeper.agent.parent(), sleeper.agent])
    job.kill()
    job.wait(60)
    wait_until(lambda: not sleeper.survivors())
    assert leftovers(scratch) == []


@pytest.mark.parametrize(
    ("fresh", "number"), [(False, signal.SIGTERM), (False, signal.SIGKILL), (True, signal.SIGKILL)]
)
def test_an_agent_that_is_ended_alone_takes_all_along(sleeper, scratch, fresh, number):
    run = in_background(ddplab.launch, sleeper.function(), 1, fresh=fresh)
    sleeper.wait()
    sleeper.agent.send_signal(number)
    with pytest.raises(RuntimeError, match="helper process was killed"):
        run.result(120)
    assert sleeper.survivors() == [] and leftovers(scratch) == []


def test_a_killed_agent_does_not_disturb_another_launch(sleeper, tmp_path):
    def bystander(rank):
        (tmp_path / "ready").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return "unharmed"

    other = in_background(ddplab.launch, bystander, 1, fresh=False, deadline=120)
    wait_until((tmp_path / "ready").exists)
    run = in_background(ddplab.launch, sleeper.function(), 1, fresh=False, deadline=120)
    sleeper.wait()
    sleeper.agent.kill()
    assert isinstance(run.exception(120), RuntimeError)
    (tmp_path / "go").touch()
    assert other.result(120).results == ["unharmed"]


def test_forked_ranks_have_the_ordinary_signal_handlers(no_ghosts):
    numbers = [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGCHLD]
    # A new interpreter inherits what we ignore, and nothing else.
    code = f"import signal; print([signal.getsignal(n) for n in {list(map(int, numbers))}])"

    def program(rank):
        print([signal.getsignal(number) for number in numbers])
        assert signal.set_wakeup_fd(-1) == -1
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()

    run = ddplab.launch(program, 1, fresh=False, check=False, deadline=120)
    assert run.outputs == [python("-c", code).stdout]
    assert "rank 0 was killed by SIGTERM" in str(run)


def stop_agent_and_reaper():
    def program(rank):
        agent = psutil.Process().parent()
        agent.parent().suspend()
        agent.suspend()
        threading.Event().wait()

    return program


def test_a_stopped_agent_does_not_hold_up_the_deadline(launch, scratch):
    run = in_background(launch, stop_agent_and_reaper(), 1, deadline=1, check=False).result(120)
    assert run.status == "timeout" and leftovers(scratch) == []


def test_a_stopped_fork_server_does_not_hold_up_a_launch(no_ghosts):
    ddplab.launch(lambda rank: rank, 1, fresh=False)
    send(signal.SIGSTOP, filter(is_fork_server, psutil.Process().children()))
    assert in_background(ddplab.launch, lambda rank: rank, 1, fresh=False).result(120).results == [
        0
    ]


def test_an_agent_that_nothing_wakes_is_killed(sleeper, scratch, monkeypatch):
    def program(rank):
        agent = psutil.Process().parent()
        agent.parent().kill()
        wait_until(lambda: agent.ppid() != reaper)
        agent.suspend()
        threading.Event().wait()

    reaper = ddplab.launch(lambda rank: psutil.Process().parent().ppid(), 1, fresh=False).results[0]
    monkeypatch.setattr("ddplab._launcher.client.supervisor._TO_CLEAN_UP", 1.0)
    run = in_background(ddplab.launch, program, 1, fresh=False, deadline=1, check=False)
    assert run.result(120).status == "timeout" and leftovers(scratch) == []


def with_room_for(size, *arguments):
    """Run Python where no file can grow past `size` bytes, which takes no privileges."""
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return python("-B", *arguments, preexec_fn=limit)


@pytest.mark.parametrize("size", [0, 100], ids=["no room", "no room for the job"])
def test_a_full_disk_is_one_error_from_the_command_line(no_ghosts, tmp_path, size):
    script = write(tmp_path / "nothing.py", "pass")
    done = with_room_for(size, "-m", "ddplab", "run", "-n", "2", script)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == (
        f"Error: The ranks cannot write to the temporary folder {no_ghosts}: File too large. "
        "Free some space, or set TMPDIR to another folder.\n"
    )


@pytest.mark.slow
def test_no_room_for_the_port_is_one_error(no_ghosts):
    code = "import ddplab\ntry: ddplab.launch(print, 1, fresh=False)\nexcept OSError as e: print(e)"
    done = with_room_for(4, "-c", code)  # as much as tempfile writes to try a folder out
    assert f"cannot write to the temporary folder {no_ghosts}: " in done.stdout
    assert "Traceback" not in done.stdout + done.stderr


def test_no_room_for_the_result_is_told_from_the_programs_own_error(no_ghosts, tmp_path):
    import resource

    def program(rank, file):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        if file:
            file.write_bytes(bytes(200_000))
        return bytes(200_000)

    with pytest.raises(OSError, match=f"cannot write to the temporary folder {no_ghosts}: "):
        ddplab.launch(program, 1, args=(None,))
    with pytest.raises(ddplab.RunError, match="rank 0 raised OSError"):
        ddplab.launch(program, 1, args=(tmp_path / "mine",))
