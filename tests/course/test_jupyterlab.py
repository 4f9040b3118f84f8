"""`ddplab lab` in a real browser."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest
from playwright.sync_api import expect

from tests.course.answering import SOLUTIONS, solution
from tests.helpers import free_port, wait_until, write

expect.set_options(timeout=180_000)
TOKEN = "for-the-test"
SETTINGS = Path("settings", "@jupyterlab", "notebook-extension", "tracker.jupyterlab-settings")
THE_USERS_OWN = json.dumps({"windowingMode": "none"})  # Draw every cell, on the screen or not.


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("jupyter")
    write(home / SETTINGS, THE_USERS_OWN)
    return home


@pytest.fixture(scope="module")
def lab(home):
    """The address of a JupyterLab in a new copy of the course."""
    folders = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_RUNTIME_DIR": "runtime",
    }
    port = free_port()
    options = [
        f"--port={port}",
        f"--IdentityProvider.token={TOKEN}",
        "--no-browser",
        "--allow-root",
        "--expose-app-in-browser",
        "--LabApp.extension_manager=readonly",  # or it would ask PyPI for its list
    ]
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
        yield f"http://127.0.0.1:{listening.laddr.port}"
    finally:
        server.terminate()
        server.wait()


def open_notebook(page, lab, name):
    page.goto(f"{lab}/lab/workspaces/{name[:2]}/tree/{name}.ipynb?token={TOKEN}")
    wait_for_the_kernel(page)


def open_cells(page, lab, home, name, cells):
    notebook = nbformat.read(home / "course" / "01_first_hang.ipynb", 4)
    notebook.cells = list(map(nbformat.v4.new_code_cell, cells))
    nbformat.write(notebook, home / "course" / f"{name}.ipynb")
    open_notebook(page, lab, name)


def wait_for_the_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'",
        timeout=180_000,
    )


def command(page, name):
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)


def test_the_start_page_leads_to_a_hang_and_then_shows_the_progress(page, lab, home):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{lab}/?token={TOKEN}")
    wait_for_the_kernel(page)
    expect(page.locator(".jp-OutputArea h3").nth(1)).to_contain_text("Electives")
    page.get_by_role("link", name="1 · Ranks, and your first hang").click()
    expect(page.locator(".jp-Notebook h1:visible")).to_contain_text(
        "1 · Ranks, and your first hang"
    )
    wait_for_the_kernel(page)
    expect(page.locator(".jp-OutputArea-output:visible")).to_have_count(0)
    answer = page.locator("p", has_text="Rank 0 cannot fetch the scores")
    expect(answer).to_be_hidden()
    page.locator("summary", has_text="Answer").nth(1).click()
    expect(answer).to_be_visible()

    command(page, "notebook:run-all-cells")
    expect(page.locator(".jp-OutputArea-output", has_text="Not solved yet")).to_be_visible()
    hung = page.locator(".jp-CodeCell", has_text='print("done")')
    for text in (
        "Hung: rank 0 took the branch on line 4 and called all_gather",
        "line 5",
        "Fix: call all_gather on every rank",
    ):
        expect(hung.locator(".ddplab-run")).to_contain_text(text)
    expect(hung.locator(".cm-lineNumbers").get_by_text("5", exact=True)).to_be_visible()
    expect(hung.locator(".cm-line").nth(4)).to_contain_text("dist.all_gather")

    prediction = page.locator(".jp-CodeCell", has_text="gather-on-one-rank")
    prediction.get_by_label("No rank").click()
    prediction.get_by_role("button", name="Submit").click()
    reason = prediction.get_by_text("nothing to wait for")
    expect(prediction.get_by_role("radio").first).to_be_disabled()
    expect(reason).to_be_hidden()
    prediction.locator("summary").click()
    expect(reason).to_be_visible()

    exercise = page.locator(".jp-CodeCell", has_text='course.check("')
    expect(exercise.locator(".ddplab-verdict")).to_contain_text("Not solved yet")
    exercise.locator(".cm-content").fill(SOLUTIONS["scoreboard"].source)
    page.keyboard.press("Control+Enter")
    expect(exercise.locator(".ddplab-verdict")).to_contain_text("Passed")
    page.get_by_role("link", name="start page").click()
    expect(page.locator(".jp-Notebook h1:visible")).to_contain_text("on a laptop")
    command(page, "notebook:run-all-cells")
    progress = page.locator("tr", has_text="1 · Ranks, and your first hang")
    expect(progress).to_contain_text(re.compile(r"1 of 2\s*1 of 1 ✓"))

    listed = page.locator(".jp-DirListing-itemText").all_inner_texts()
    assert {name for name in listed if not name.endswith(".ipynb")} == {
        "README.md",
        "solutions",
        "template",
    }
    assert page.locator(".Toastify__toast").count() == 0
    assert [url for url in requests if re.search("/api/(news|update)", url)] == []
    assert (home / SETTINGS).read_text() == THE_USERS_OWN
    assert not (home / "config" / "lab").exists() and not (home / "config" / "labconfig").exists()


def test_an_exercise_is_failed_and_then_passed(page, lab):
    open_notebook(page, lab, "03_collectives")
    command(page, "notebook:run-all-cells")
    expect(page.locator(".ddplab-verdict")).to_have_count(3)
    cell = page.locator(".jp-CodeCell", has_text='course.check("share_seed"')
    verdict = cell.locator(".ddplab-verdict")
    expect(verdict).to_contain_text("Not solved yet")

    def answer(source):
        cell.locator(".cm-content").fill(f'{source}\n\ncourse.check("share_seed", share_seed)')
        page.keyboard.press("Control+Enter")

    answer("def share_seed(seed):\n    print('I have', seed)\n    return 41")
    expect(verdict).to_contain_text(re.compile(r"Not yet.*\[rank 1\] I have.*Hint", re.S))
    for fold, hint in [("Another hint", "share no variables"), ("Show how", "One way")]:
        expect(verdict.get_by_text(hint)).to_be_hidden()
        verdict.get_by_text(fold).click()
        expect(verdict.get_by_text(hint)).to_be_visible()
    answer(solution("share_seed"))
    expect(verdict).to_contain_text("Passed")


@pytest.mark.parametrize(
    ("lesson", "control", "exercises"),
    [("04_ring_all_reduce", "step", 5), ("08_gathering", "rank 1", 3)],
)
def test_a_lesson_runs_and_its_widget_moves(page, lab, lesson, control, exercises):
    open_notebook(page, lab, lesson)
    command(page, "notebook:run-all-cells")
    expect(page.locator(".ddplab-verdict")).to_have_count(exercises)
    expect(page.locator("[data-mime-type='application/vnd.jupyter.error']")).to_have_count(0)

    image = page.locator("img.widget-image").first
    read = "async img => (await (await fetch(img.src)).bytes()).join()"
    source, before = image.get_attribute("src"), image.evaluate(read)
    page.locator(".widget-slider", has_text=control).locator(".noUi-handle").press("ArrowRight")
    expect(image).not_to_have_attribute("src", source)
    assert image.evaluate(read) != before and image.evaluate("img => img.width") > 500


def test_a_reopened_lesson_has_readable_notes_in_place_of_its_widgets(page, lab, home):
    predict = 'from ddplab import course\ncourse.predict("shared-list")'
    open_cells(page, lab, home, "reopened", [predict, "course.padding_widget()"])
    command(page, "notebook:run-all-cells")
    expect(page.locator("img.widget-image")).to_be_visible()
    expect(page.locator(".ddplab-note")).to_have_count(2)
    expect(page.locator(".ddplab-note:visible")).to_have_count(0)
    page.evaluate("""async () => {
        const notebook = window.jupyterapp.shell.currentWidget;
        await notebook.context.save();
        await notebook.sessionContext.shutdown();
    }""")
    open_notebook(page, lab, "reopened")
    expect(page.locator(".ddplab-note:visible")).to_have_count(2)
    expect(page.locator(".ddplab-note").first).to_contain_text("○ 30Run this cell")
    expect(page.locator("[data-mime-type*='widget-view']:visible")).to_have_count(0)

    page.locator(".cm-content").first.click()
    command(page, "notebook:run-cell")
    expect(page.get_by_role("button", name="Submit")).to_be_visible()
    expect(page.locator(".ddplab-note:visible")).to_have_text(re.compile("padding widget"))


def test_a_hanging_cell_is_interrupted_and_the_next_one_runs(page, lab, home):
    cells = [
        "%load_ext ddplab\nimport torch.distributed as dist",
        "%%ranks 2 --let-hang --timeout 600\nif rank == 0:\n    dist.barrier()",
        "%%ranks 2\nprint('<u>' + 'alive')",
    ]
    open_cells(page, lab, home, "hang", cells)
    for _ in range(2):
        command(page, "notebook:run-cell-and-select-next")
    expect(page.locator(".ddplab-live")).to_contain_text("rank 0: waiting in barrier (line 3)")
    command(page, "notebook:interrupt-kernel")
    expect(page.locator(".jp-OutputArea", has_text="KeyboardInterrupt")).to_contain_text(
        "Interrupted: rank 0 took the branch on line 2 and called barrier"
    )
    wait_for_the_kernel(page)  # The kernel drops any cell that is queued behind an error.
    command(page, "notebook:run-cell-and-select-next")
    expect(page.locator(".ddplab-run").last).to_contain_text(
        re.compile("OK: 2 ranks.*<u>alive", re.S)
    )


def test_a_rank_at_a_breakpoint_takes_commands(page, lab, home):
    cell = "%%ranks 2\nx = 10 + rank\nif rank == 1:\n    breakpoint()\ndist.barrier()\nx"
    open_cells(
        page, lab, home, "debug", ["%load_ext ddplab\nimport torch.distributed as dist", cell]
    )
    command(page, "notebook:run-all-cells")
    output = page.locator(".jp-OutputArea").nth(1)
    # JupyterLab hides an answered prompt for a moment before it removes it.
    asking = output.locator(".jp-OutputArea-stdin-item:not(.jp-OutputArea-stdin-hiding)")
    for line, shown in [("x *= 3; x", "33"), ("continue", "OK: 2 ranks")]:
        expect(asking.locator(".jp-Stdin-prompt")).to_have_text("(Pdb rank 1) ")
        asking.locator(".jp-Stdin-input").fill(line)
        page.keyboard.press("Enter")
        expect(output).to_contain_text(shown)
    expect(output).to_contain_text(re.compile(r"value on rank 1\s*33"))


def test_a_model_is_defined_trained_evaluated_and_plotted_over_several_cells(page, lab, home):
    define = """\
%load_ext ddplab
import matplotlib.pyplot as plt
import torch
import torch.distributed as dist

x = torch.linspace(-1, 1, 20).view(-1, 1)
model = torch.nn.Linear(1, 1)"""
    train = """
ddp = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.5)
for _ in range(40):
    optimizer.zero_grad()
    (ddp(x[rank::2]) - 3 * x[rank::2]).square().mean().backward()
    optimizer.step()"""
    evaluate = "%%ranks 2\nround(model.weight.item(), 2)"
    plot = "%%ranks 2\nif rank == 1:\n    plt.plot(x, model(x).detach())\n    plt.show()"
    cells = [define, f"%%ranks 2{train}", f"%%ranks 2 --keep model{train}", evaluate, plot]
    open_cells(page, lab, home, "train", cells)
    command(page, "notebook:run-all-cells")

    _, lost, kept, evaluated, plotted = (page.locator(".jp-OutputArea").nth(n) for n in range(5))
    expect(plotted.locator("img")).to_be_visible()
    expect(plotted).to_contain_text("rank 1")
    expect(lost).to_contain_text("--keep model")
    expect(kept).to_contain_text("OK: 2 ranks")
    expect(kept).not_to_contain_text("--keep")
    expect(kept.locator("img")).to_have_count(0)
    expect(evaluated).to_contain_text(re.compile(r"value on all ranks\s*3\.0\s*$"))


def test_live_ranks_train_over_three_cells_and_recover_from_a_hang(page, lab, home):
    define = """\
%load_ext ddplab
import matplotlib.pyplot as plt
import torch
import torch.distributed as dist

x = torch.linspace(-1, 1, 20).view(-1, 1)"""
    build = """
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)"""
    train = """
for _ in range(10):
    optimizer.zero_grad()
    (model(x[rank::2]) - 3 * x[rank::2]).square().mean().backward()
    optimizer.step()
scheduler.step()"""
    weights = "\n[p.item() for p in model.parameters()]"
    cells = [
        define,
        "%ranks start 2",
        f"%%ranks{build}",
        *[f"%%ranks{train}"] * 3,
        "%%ranks\nif rank == 0:\n    dist.barrier()",
        "%ranks restart --replay",
        f"%%ranks --as live{weights}",
        "%%ranks\nif rank == 1:\n    plt.plot(x, model.module(x).detach())",
        f"%%ranks 2 --as whole{build}{train * 3}{weights}",
        "print('equal:', live.results == whole.results)",
    ]
    open_cells(page, lab, home, "live", cells)
    command(page, "notebook:run-all-cells")

    outputs = page.locator(".jp-OutputArea")
    expect(outputs.nth(11)).to_contain_text("equal: True")
    expect(outputs.nth(5)).to_contain_text("OK: 2 ranks, 10 collectives, 1 DDP model, 10 steps")
    expect(outputs.nth(6)).to_contain_text(re.compile("Hung: rank 0.*restart --replay", re.S))
    expect(outputs.nth(7)).to_contain_text("reran 4 cells")
    expect(outputs.nth(9).locator("img")).to_be_visible()


def test_a_square_of_a_sweep_opens_its_run(page, lab, home):
    define = """\
import torch
import torch.distributed as dist

import ddplab

def count(rank, length):
    for _ in range(rank, length, dist.get_world_size()):
        dist.all_reduce(torch.ones(1))
    return length"""
    cells = [define, "swept = ddplab.sweep(count, (1, 2), length=[2, 3])\nswept", "swept.widget()"]
    open_cells(page, lab, home, "sweep", cells)
    command(page, "notebook:run-all-cells")

    _, drawn, widget = (page.locator(".jp-OutputArea").nth(n) for n in range(3))
    expect(widget).to_contain_text("4 runs: ok 3, hung 1")
    expect(drawn.locator("img")).to_be_visible()
    widget.locator("button").last.click()
    expect(widget).to_contain_text(re.compile("2 ranks, length=3.*Hung: rank 0", re.S))
    widget.locator("button").first.click()
    expect(widget).to_contain_text(re.compile("1 rank, length=2.*OK", re.S))
    expect(widget).not_to_contain_text("Hung:")
