"""The reaper is the parent of agents. It handles the two signals that an agent cannot catch.

If an agent gets SIGSTOP, the reaper wakes it. If an agent gets SIGKILL, the reaper inherits the
ranks and every process that they started, and ends them all. For warm launches, the fork server is
the reaper. A fresh launch has a reaper of its own.
"""

import contextlib
import os
import select
import signal
from typing import NoReturn

import psutil

from ddplab._launcher import system
from ddplab._launcher.agent.main import run_agent


class Reaper:
    def __init__(self) -> None:
        # Each agent's pipe to the client, by the agent's process id. We hold the pipe open until
        # the ranks are gone too. So when the pipe closes, the client knows that no process is left.
        self._outputs: dict[int, int] = {}
        system.adopt_orphans()
        self._news, self._wake_up = os.pipe()  # A byte arrives whenever a child stops or exits.
        os.set_blocking(self._wake_up, False)
        signal.set_wakeup_fd(self._wake_up, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])  # Our parent may block it.

    def start_agent(self, reading: int, writing: int) -> None:
        """Fork an agent that talks through these two pipes."""
        pid = os.fork()
        if pid == 0:
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)
            for pipe in (self._news, self._wake_up, *self._outputs.values()):
                os.close(pipe)
            _replace_with_devnull(0)  # The fork server takes its requests there.
            run_agent(reading, writing)
        os.close(reading)
        self._outputs[pid] = writing

    def watch(self, *inputs: int) -> bool:
        """Look after the agents for a moment. True if one of these descriptors can be read."""
        ready = select.select([self._news, *inputs], [], [], 0.5)[0]
        if self._news in ready:
            os.read(self._news, 1 << 16)
            self._check_on_children()
        return any(one in ready for one in inputs)

    def exit_after_agents(self) -> NoReturn:
        while self._outputs:
            self.watch()
        os._exit(0)

    def _check_on_children(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
                if pid == 0:
                    return
                if pid in self._outputs:
                    self._check_on_agent(pid, status)

    def _check_on_agent(self, pid: int, status: int) -> None:
        if os.WIFSTOPPED(status):
            os.kill(pid, signal.SIGCONT)
            return
        output = self._outputs.pop(pid)
        if status != 0:
            system.kill_group(pid)  # All ranks die at once, so none runs its error handlers.
            system.end_all(self._orphans)
        os.close(output)

    def _orphans(self) -> list[psutil.Process]:
        """A living agent adopts its ranks' orphans, so any that we have come from a dead agent."""
        found = []
        for child in psutil.Process().children():
            if child.pid not in self._outputs:
                with contextlib.suppress(psutil.NoSuchProcess):
                    found += [child, *child.children(recursive=True)]
        return found


def _replace_with_devnull(standard: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, standard)
    os.close(nothing)


def main() -> None:
    """Look after one fresh launch, whose agent talks through our standard input and output."""
    if not system.IS_LINUX:  # Nobody can adopt orphans there, so the agent has no reaper.
        run_agent(0, 1)
    system.wake_when_orphaned()
    reading, writing = os.dup(0), os.dup(1)
    _replace_with_devnull(0)
    _replace_with_devnull(1)
    reaper = Reaper()
    reaper.start_agent(reading, writing)
    reaper.exit_after_agents()
