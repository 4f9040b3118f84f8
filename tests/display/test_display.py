"""Reports as text and HTML: escaping, the text timeline, the status line and tracebacks."""

import io

import pytest
import torch
import torch.distributed as dist
from rich.console import Console

import ddplab
from ddplab import course
from ddplab._display import live
from ddplab._display.report import html, text
from ddplab._display.report.contents import condensed, plain
from ddplab._display.timeline import layout
from tests.display.looking import labels

NASTY = "<img src=x onerror=alert(1)> $\\frac{ [bold] \x1b[31m{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def long_hang():
    def program(rank):
        for _ in range(500 + (rank == 0)):
            dist.all_reduce(torch.ones(1))
        dist.barrier()

    return ddplab.launch(program, 3, check=False)


def test_users_text_stays_text():
    def program(rank):
        print(NASTY)
        raise ValueError(NASTY)  # <u>

    run = ddplab.launch(program, 1, check=False)
    page = html.fragment(run._report)
    assert "<img" not in page and "<u>" not in page and "\x1b" not in page + str(run)
    assert page.count("&lt;img src=x onerror=alert(1)&gt; $\\frac{ [bold] {{ 7 * 7 }}") == 3


def test_a_source_line_with_dollar_signs_is_drawn_as_it_is():
    def program(rank):
        dist.barrier()  # $\frac{ $

    figure = course.timeline_figure(ddplab.launch(program, 2), 0)
    assert any(label.endswith("# $\\frac{ $") for label in labels(figure))
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_long_run_is_folded_and_no_call_is_lost(long_hang):
    columns = layout.columns(long_hang._report.trace, most=10)
    (fold,) = [column for column in columns if isinstance(column, layout.Fold)]
    assert len(columns) <= 10 and fold.count + len(columns) - 1 == 500


def test_the_text_timeline_has_a_lane_a_rank(long_hang):
    *_, first, second, third = text.timeline(long_hang._report).splitlines()
    assert first.startswith("rank 0") and "▒ waiting in all_reduce" in first and "⋯" in first
    assert all("▒ waiting in barrier" in lane and "●" in lane for lane in (second, third))


def test_a_terminal_gets_a_live_line_that_is_cleared_again(long_hang):
    progress, screen = live.InTerminal(), io.StringIO()
    progress._console = Console(file=screen, force_terminal=True, force_interactive=True, width=200)
    progress._next = 0
    progress.tick(long_hang._report.trace)
    progress.close()
    assert "ranks 1, 2: waiting in barrier" in screen.getvalue()
    assert screen.getvalue().endswith("\r\x1b[K")


def test_a_progress_bar_is_shown_in_its_last_state():
    assert plain("10%\r\x1b[32m100%\x1b[0m\r\ndone\x07") == "100%\ndone\N{REPLACEMENT CHARACTER}"


def test_a_notebook_shows_the_users_frames_of_a_traceback():
    def program(rank):
        torch.nn.Linear(1, 1)(torch.ones(2))

    run = ddplab.launch(program, 1, check=False)
    lines = condensed(run._report).outputs[0].splitlines()
    assert lines[1].startswith('  File "test_display.py", line')
    assert lines[2:4] == ["    torch.nn.Linear(1, 1)(torch.ones(2))", "  ... inside torch ..."]
    assert lines[4].startswith("RuntimeError: mat1") and "linear.py" in run.outputs[0]


def test_a_headline_keeps_an_errors_name_and_ends_a_long_message_after_a_word():
    class UnwashedError(Exception):
        pass

    def program(rank):
        raise UnwashedError("laundry " * 99)

    message = ddplab.launch(program, check=False).findings[0].message
    assert message.startswith("ranks 0 and 1 raised UnwashedError")
    assert message.endswith(" laundry ...") and len(message) < 400
