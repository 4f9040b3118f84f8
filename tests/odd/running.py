"""Runs a program under ddplab, and reads the result."""

import contextlib
import importlib.util
import io
import tempfile
from pathlib import Path

import ddplab


@contextlib.contextmanager
def imported(program):
    """The module stays out of sys.modules, so its functions reach the ranks by value."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.py")
        path.write_text(program.source)
        spec = importlib.util.spec_from_file_location("program", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        yield module


def run(program):
    """Discard what launch prints, since the returned run holds the same information."""
    with (
        imported(program) as module,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        return ddplab.launch(module.main, program.size, check=False, timeout=20)


def alarm(run):
    return run.status != "ok" or bool(run.findings)


def parted_line(run):
    """The line at which the ranks diverged according to the first finding, if it names one."""
    if run.findings and run.findings[0].parted:
        return run.findings[0].parted.line
    return None
