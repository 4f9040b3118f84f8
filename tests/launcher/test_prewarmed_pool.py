"""Interpreters that are started between launches, on a system that cannot fork."""

import contextlib
import os
import signal
import sys

import psutil
import pytest

import ddplab
from ddplab._launcher import system
from ddplab._launcher.client import connection, prepare
from ddplab._launcher.client.connection import Connection
from ddplab._launcher.job import Options
from tests.helpers import is_alive, wait_until, write

pytestmark = pytest.mark.slow


def family(process):
    return process.children(recursive=True)


def is_prewarmed(process):
    try:
        return "_launcher.worker.fresh" in " ".join(process.cmdline())
    except psutil.Error:  # It has exited. An earlier test's child can stay a zombie for good.
        return False


def await_standbys(owner, count):
    def found():
        mine = list(filter(is_prewarmed, family(owner)))
        return len(mine) == count and mine

    return wait_until(found)


@pytest.fixture
def start(no_ghosts, monkeypatch):
    """Starts two, and returns their processes."""
    monkeypatch.setattr(system, "CAN_FORK", False)
    monkeypatch.setattr(connection, "_POOL_SIZE", 2)
    monkeypatch.delenv("DDPLAB_STANDBY", raising=False)

    def start():
        connection.warm_up_pool()
        return await_standbys(psutil.Process(), 2)

    yield start
    connection.drop_pool()


def pids(size, fn=lambda rank: os.getpid()):
    return ddplab.launch(fn, size, fresh=True).results


@pytest.mark.parametrize(
    ("can_fork", "variables"),
    [(True, {}), (True, {"DDPLAB_FRESH": "1"}), (False, {"DDPLAB_STANDBY": "0"})],
    ids=["where we can fork", "with DDPLAB_FRESH", "when switched off"],
)
def test_a_fresh_launch_leaves_no_process(no_ghosts, monkeypatch, can_fork, variables):
    monkeypatch.setattr(system, "CAN_FORK", can_fork)
    monkeypatch.delenv("DDPLAB_STANDBY", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    before = set(family(psutil.Process()))
    try:
        pids(1)
        assert [p for p in set(family(psutil.Process())) - before if is_alive(p.pid)] == []
    finally:
        connection.drop_pool()


def test_a_launch_takes_them_adds_what_is_missing_and_is_followed_by_new_ones(start):
    killed, stopped = start()
    killed.kill()
    stopped.suspend()
    wait_until(lambda: not is_alive(killed.pid))
    ranks = pids(2)
    assert stopped.pid in ranks and killed.pid not in ranks

    following = {process.pid for process in await_standbys(psutil.Process(), 2)}
    assert pids(1)[0] in following and not any(map(is_alive, following))


def test_they_see_an_edit_that_was_made_while_they_stood_by(start, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    waiting = start()
    write(tmp_path / "made_later.py", "VALUE = 3")
    ((pid, value),) = pids(1, lambda rank: (os.getpid(), __import__("made_later").VALUE))
    assert value == 3 and pid in [process.pid for process in waiting]


@pytest.mark.parametrize("change", ["setenv", "syspath_prepend", "chdir"])
def test_they_are_dropped_when_the_environment_changes(start, change, tmp_path, monkeypatch):
    waiting = start()
    getattr(monkeypatch, change)(*(["ANYTHING", "1"] if change == "setenv" else [tmp_path]))
    connection.warm_up_pool()
    assert not any(is_alive(process.pid) for process in waiting)


def test_they_end_when_they_have_been_idle_for_long(start, monkeypatch):
    monkeypatch.setattr(connection, "_POOL_IDLE", 3)
    waiting = start()
    wait_until(lambda: not any(is_alive(process.pid) for process in waiting))
    assert len(pids(1)) == 1


@pytest.mark.parametrize("victim", ["owner", "agent", "nobody"])
def test_they_do_not_outlive_their_owner_or_their_agent(no_ghosts, victim):
    code = (
        "from ddplab._launcher import system; from ddplab._launcher.client import connection; "
        "system.CAN_FORK = False; connection.warm_up_pool(); input()"
    )
    with psutil.Popen([sys.executable, "-c", code], stdin=-1) as owner:
        agent = await_standbys(owner, 4)[0].parent()
        everyone = [process.pid for process in family(owner)]
        if victim == "nobody":
            owner.communicate(b"\n")
        else:
            (owner if victim == "owner" else agent).send_signal(signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, everyone)))
        if victim == "agent":
            owner.communicate(b"\n")


def test_no_folder_is_left_if_the_agent_is_killed_after_an_early_interrupt():
    job, _ = prepare.function_job(lambda rank: None, (), Options(2, fresh=True))
    channel = Connection(fresh=True)
    channel.send(job)
    made = channel.receive(timeout=120)
    folder, agent = made.folder, made.agent
    channel.close(0)  # as a launch does that has not yet heard of the folder
    with contextlib.suppress(ProcessLookupError):
        os.kill(agent, signal.SIGKILL)
    assert wait_until(lambda: not folder.path.exists())
