"""`%%ranks` and `launch` in real Jupyter kernels."""

import contextlib
import signal

import psutil
import pytest

from tests.helpers import is_alive, leftovers, wait_until
from tests.notebook.kernel import Kernel


def test_the_body_sees_the_notebook_and_its_values_come_back(kernel, flag):
    kernel.run("""
        scale = 10
        class Box:
            def __init__(self, value): self.value = value * scale
    """)
    shown = kernel.run(f"""
        %%ranks 2 --as run {flag}
        boxes = [None] * world_size
        dist.all_gather_object(boxes, Box(rank))
        print("<b>hello</b>", rank)
        boxes[1 - rank]
    """)
    assert "[rank 1] <b>hello</b> 1" in shown["text/plain"]
    assert "&lt;b&gt;hello&lt;/b&gt; 1" in shown["text/html"]
    assert (
        kernel.value("[(type(b) is Box, b.value) for b in run.results]")
        == "[(True, 10), (True, 0)]"
    )


def test_a_hang_is_shown_with_the_cells_lines_and_does_not_raise(kernel):
    shown = kernel.run("""
        %%ranks 3
        if rank == 0:
            dist.all_gather([torch.ones(4)] * 3, torch.ones(4))
        dist.barrier()
    """)
    assert "Hung: rank 0 took the branch on line 2 and called all_gather" in shown["text/html"]
    assert "line 3  dist.all_gather(" in shown["text/plain"]
    assert shown["image/png"] and not shown["error"]


def test_launch_raises_and_the_traceback_has_the_cells_source(kernel, fresh):
    kernel.run("def program(rank):\n    return {}['missing']")
    shown = kernel.run(f"ddplab.launch(program, 1, fresh={fresh})")
    assert "RunError: Failed: rank 0 raised KeyError (line 2 in program())" in shown["error"]
    assert "line 2, in program\n[rank 0]     return {}['missing']" in shown["text/plain"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("%%ranks 0\npass", "from 1 to 64, not 0"),
        ("%%ranks many\npass", "invalid int value"),
        ("%%ranks 2 --as 1x\npass", "name of a variable"),
        ("%%ranks 2 --keep model.weight\npass", "name of a variable"),
        ("%%ranks 2 --delay 5:1\npass", "rank 5"),
        ("%%ranks 2\npass\n%cd /", "line 3: %cd needs the notebook's own process"),
        ("%%ranks 2\npass\ndef (", "line 3: SyntaxError"),
        ("%%ranks 2\nprint(logger)", "`logger.lock` cannot be pickled"),
    ],
)
def test_bad_input_gets_one_short_message(kernel, source, said):
    kernel.run("import threading, types; logger = types.SimpleNamespace(lock=threading.Lock())")
    shown = kernel.run(source)
    assert shown["stream"].startswith("UsageError") and said in shown["stream"]
    assert not shown["error"]


SLOW = """
    %%ranks 2 --as slow {flag}
    loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
    dist.barrier()
    if rank == 0:
        print("<i>asleep</i>")
        time.sleep(600)
    dist.all_reduce(torch.ones(1))
"""


def test_a_long_cell_streams_and_can_be_interrupted(kernel, flag):
    kernel.start(SLOW.format(flag=flag))
    kernel.live_until("rank 1: waiting in all_reduce (line 7)")
    kernel.live_until("&lt;i&gt;asleep")
    kernel.manager.interrupt_kernel()
    shown = kernel.finish()
    assert "Interrupted:" in shown["text/html"] and "time.sleep(600)" in shown["text/html"]
    assert shown["error"].startswith("KeyboardInterrupt")
    assert kernel.value("slow.outputs[0]") == repr("<i>asleep</i>\n")
    assert kernel.value("ddplab.launch(lambda rank: rank).results") == "[0, 1]"


@pytest.mark.slow
def test_two_kernels_launch_side_by_side_and_a_killed_one_leaves_nothing(kernel, flag, scratch):
    with contextlib.closing(Kernel(TMPDIR=str(scratch))) as doomed:
        process = psutil.Process(int(doomed.value("os.getpid()")))
        doomed.start(SLOW.format(flag=flag))
        doomed.live_until("asleep")
        assert kernel.value("ddplab.launch(lambda rank: rank).results") == "[0, 1]"
        family = [child.pid for child in process.children(recursive=True)]
        assert len(family) >= 6 and leftovers(scratch)
        process.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, family)))
        assert leftovers(scratch) == []


def test_a_rank_on_the_closing_expression_is_shown_there(kernel):
    shown = kernel.run("""
        %%ranks 2
        if rank == 0:
            dist.all_reduce(torch.ones(1))
        dist.barrier()
    """)
    assert "▶     4 │ dist.barrier()" in shown["text/plain"]
    assert "later pass" not in shown["text/plain"]


def test_a_cell_is_compared_with_one_process(kernel):
    shown = kernel.run(
        "%%ranks 2 --compare --as compared\ntorch.arange(4.0)[rank::world_size].mean()"
    )
    assert (
        "Differs: on 2 ranks, the result is 1, not 1.5 as on one process (line 2)"
        in shown["text/plain"]
    )
    assert "Comparing: the job runs on 2 ranks" in shown["stream"]
    assert kernel.value("compared.comparison") == "'differs'"


@pytest.mark.slow
def test_a_number_that_a_cell_displays_is_compared(kernel):
    kernel.run("from IPython.display import HTML")
    kernel.run("""
        %%ranks 2 --compare --as compared
        mean = torch.arange(4.0)[rank::world_size].mean()
        display(HTML(f"<b>mean</b> {mean:.3f}"));
    """)
    assert "`mean` is 1.000 on 2 ranks and 1.500" in kernel.value("compared.findings[0].message")
