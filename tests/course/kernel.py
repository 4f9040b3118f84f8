"""Runs a lesson in a real Jupyter kernel, so that a test can run its cells in any order."""

import contextlib
import copy
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from notebooks import build
from tests.helpers import wait_until


class Lesson:
    def __init__(self, client):
        self._client = client
        self.cells = [cell for cell in client.nb.cells if cell.cell_type == "code"]

    @property
    def process(self):
        return psutil.Process(self._client.km.provisioner.pid)

    def cell_with(self, text):
        (cell,) = (cell for cell in self.cells if text in cell.source)
        return cell

    def run(self, cell):
        """What the cell shows, as text. Raises if the cell does."""
        cell = nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else copy.deepcopy(cell)
        self._client.nb.cells = [cell]
        self._client.execute_cell(cell, 0)
        # A run's live status line leaves an output that has no data.
        return "".join(o.get("text") or o.data.get("text/plain", "") for o in cell.outputs)

    def run_up_to(self, last):
        for cell in self.cells[: self.cells.index(last)]:
            self.run(cell)

    def interrupt(self, cell, when):
        """Interrupt the cell as soon as `when()` returns a true value, and return that value."""

        def press_stop():
            seen = wait_until(when)
            os.killpg(self.process.pid, signal.SIGINT)  # as Jupyter does
            return seen

        with ThreadPoolExecutor() as pool:
            pressed = pool.submit(press_stop)
            with pytest.raises(CellExecutionError, match="KeyboardInterrupt"):
                self.run(cell)
            return pressed.result()


@contextlib.contextmanager
def lesson(name, folder):
    notebook = nbformat.read(build.HERE / f"{name}.ipynb", 4)
    client = NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}})
    with client.setup_kernel():
        yield Lesson(client)
