"""`ddplab lab` in a real browser."""

import json
import os
import re
import subprocess
import sys

import nbformat
import psutil
import pytest
from playwright.sync_api import expect

from tests.helpers import free_port, wait_until

expect.set_options(timeout=180_000)
TOKEN = "for-the-test"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home = tmp_path_factory.mktemp("jupyter")
    settings = home / "settings" / "@jupyterlab" / "notebook-extension"
    settings.mkdir(parents=True)  # Draw every cell, not only those on the screen.
    (settings / "tracker.jupyterlab-settings").write_text(json.dumps({"windowingMode": "none"}))
    folders = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_RUNTIME_DIR": "runtime",
    }
    port = free_port()
    options = [
        f"--port={port}",
        f"--IdentityProvider.token={TOKEN}",
        "--no-browser",
        "--allow-root",
    ]
    options += [
        "--expose-app-in-browser",
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
    ]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    server = psutil.Popen(
        [sys.executable, "-m", "ddplab", "lab", home / "course", *options],
        env=os.environ | {name: str(home / folder) for name, folder in folders.items()},
        stderr=subprocess.DEVNULL,
    )
    try:
        (listening,) = wait_until(
            lambda: [c for c in server.net_connections() if c.status == "LISTEN"]
        )
        assert listening.laddr.ip == "127.0.0.1"
        yield home / "course", f"http://127.0.0.1:{listening.laddr.port}"
    finally:
        server.terminate()
        server.wait()


def open_notebook(page, lab, name):
    page.goto(f"{lab[1]}/lab/workspaces/{name[:2]}/tree/{name}.ipynb?token={TOKEN}")
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'",
        timeout=180_000,
    )


def command(page, name):
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)


@pytest.mark.parametrize(
    ("lesson", "control"), [("02_ring_all_reduce", "step"), ("06_padding", "rank 1")]
)
def test_a_lesson_runs_and_its_widget_moves(page, lab, lesson, control):
    open_notebook(page, lab, lesson)
    command(page, "notebook:clear-all-cell-outputs")
    expect(page.locator(".ddplab-verdict")).to_have_count(0)
    command(page, "notebook:run-all-cells")
    expect(page.locator(".ddplab-verdict")).to_have_count(2)
    expect(page.locator("[data-mime-type='application/vnd.jupyter.error']")).to_have_count(0)

    image = page.locator("img.widget-image").first
    read = "async img => (await (await fetch(img.src)).bytes()).join()"
    source, before = image.get_attribute("src"), image.evaluate(read)
    page.locator(".widget-slider", has_text=control).locator(".noUi-handle").press("ArrowRight")
    expect(image).not_to_have_attribute("src", source)
    assert image.evaluate(read) != before and image.evaluate("img => img.width") > 500


def test_a_hanging_cell_is_interrupted_and_the_next_one_runs(page, lab):
    cells = [
        "%load_ext ddplab\nimport torch.distributed as dist",
        "%%ranks 2 --let-hang --timeout 600\nif rank == 0:\n    dist.barrier()",
        "%%ranks 2\nprint('<u>' + 'alive')",
    ]
    notebook = nbformat.read(lab[0] / "00_start_here.ipynb", 4)
    notebook.cells = list(map(nbformat.v4.new_code_cell, cells))
    nbformat.write(notebook, lab[0] / "hang.ipynb")
    open_notebook(page, lab, "hang")
    for _ in range(2):
        command(page, "notebook:run-cell-and-select-next")
    expect(page.locator(".ddplab-live")).to_contain_text("rank 0: waiting in barrier (line 3)")
    command(page, "notebook:interrupt-kernel")
    expect(page.locator(".jp-OutputArea", has_text="KeyboardInterrupt")).to_contain_text(
        "Interrupted: rank 0 waits"
    )
    command(page, "notebook:run-cell-and-select-next")
    expect(page.locator(".ddplab-run").last).to_contain_text(
        re.compile("OK: 2 ranks.*<u>alive", re.S)
    )
