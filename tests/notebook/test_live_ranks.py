"""Ranks that stay alive between cells, in a real kernel."""

import contextlib
import signal

import psutil
import pytest

from tests.helpers import is_alive, wait_until
from tests.notebook.kernel import Kernel

BUILD = """
    %%ranks
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    opt = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(opt, 2, 0.5)
"""
TRAIN = """
    %%ranks
    for _ in range(3):
        opt.zero_grad()
        model(torch.randn(4, 2)).square().mean().backward()
        opt.step()
    schedule.step()
"""
HANG = "%%ranks\nif rank == 0:\n    dist.barrier()"


class Live:
    def __init__(self, kernel):
        self.kernel = kernel

    def __call__(self, source):
        """All the text that a cell shows, on one line."""
        shown = self.kernel.run(source)
        return " ".join(" ".join(shown.get(k, "") for k in ("text/plain", "stream")).split())

    def values(self, expression):
        said = self(f"%%ranks --as run\n{expression}")
        assert said.startswith("OK"), said
        return eval(self.kernel.value("run.results"))


@pytest.fixture(scope="module")
def own_kernel():
    with contextlib.closing(Kernel()) as kernel:
        yield kernel


@pytest.fixture
def live(own_kernel):
    own_kernel.run("%reset -f\nimport os, time, torch, torch.distributed as dist\n%ranks start 2")
    return Live(own_kernel)


def test_each_rank_keeps_its_variables_and_each_cell_has_its_own_report(live):
    pids = live.values("mine = [rank]; os.getpid()")
    live(BUILD)
    for _ in range(2):
        assert "1 DDP model, 3 steps; the ranks' weights were compared at 3" in live(TRAIN)
    assert live.values("mine, os.getpid()") == [([0], pids[0]), ([1], pids[1])]
    assert live.values("schedule.get_last_lr()") == [[0.05], [0.05]]


def test_a_replay_after_a_hang_brings_back_even_unseeded_weights(live):
    live("size = 2")
    live(BUILD.replace("(2, 1)", "(size, 1)"))
    live("size = 5")
    assert "still running" in live("%%ranks\ntorch.rand(3)\n1 / 0")
    live(TRAIN)
    state = "model.module.weight.tolist(), torch.get_rng_state().sum().item()"
    before, said = live.values(state), live(HANG)
    assert "took the branch on line 2" in said and "%ranks restart --replay" in said
    assert "live ranks have ended" in live("%%ranks\n1")
    assert "reran 3 cells" in live("%ranks restart --replay")
    assert live.values(state) == before
    live("%ranks restart")
    assert "name 'model' is not defined" in live("%%ranks\nmodel")


def test_a_replay_that_fails_leaves_no_half_built_ranks(live, tmp_path):
    live(f"%%ranks\nif rank: os.mkdir({str(tmp_path / 'once')!r})")
    assert "The replay failed" in live("%ranks restart --replay")
    assert "live ranks have ended" in live("%%ranks\n1")
    (tmp_path / "once").rmdir()
    assert "reran 1 cell" in live("%ranks restart --replay")


@pytest.mark.parametrize(
    ("cell", "survive"),
    [
        ("%%ranks\ndist.barrier(); 1 / rank", True),
        ("%%ranks\n1 / rank; time.sleep(3.5)", True),
        ("%%ranks\nraise SystemExit", True),
        ("%%ranks --steps 1\nfor _ in 'ab': torch.optim.SGD([torch.ones(1)]).step()", True),
        ("%%ranks\n1 / rank; dist.barrier()", False),
        ("%%ranks\nif rank: work = dist.all_reduce(torch.ones(1), async_op=True)", False),
        ("%%ranks --kill 1\ndist.barrier()", False),
        ("%%ranks --timeout 0.3\ntime.sleep(60 * rank); dist.barrier()", False),
    ],
)
def test_the_ranks_survive_only_while_they_are_in_step(live, cell, survive):
    live("%%ranks\ntotal = torch.ones(1)")
    assert ("had to be ended" not in live(cell)) == survive
    if not survive:
        live("%ranks restart --replay")
    assert live.values("dist.all_reduce(total); total.item()") == [2, 2]


def test_an_interrupt_and_a_death_between_cells_can_both_be_replayed(live):
    live("%%ranks\nx = 7")
    live.kernel.start("%%ranks\ntime.sleep(100)")
    live.kernel.live_until("running")
    live.kernel.manager.interrupt_kernel()
    assert "--replay" in live.kernel.finish()["text/plain"]
    live("%ranks restart --replay")
    victim = psutil.Process(live.values("os.getpid()")[1])
    victim.kill()
    wait_until(lambda: not victim.is_running())
    assert "Rank 1 died between cells" in live("%%ranks\nx")
    live("%ranks restart --replay")
    assert live.values("x") == [7, 7]


def test_a_variable_is_sent_again_when_the_notebook_redefines_or_changes_it(live):
    live("rate = 1; config = {'a': 1}\ndef scaled(): return rate * config['a'] * offset")
    live("%%ranks\noffset = rank + 1")
    assert live.values("scaled()") == [1, 2]
    live("rate = 10")
    assert live.values("scaled()") == [10, 20]
    live("config['a'] = 2")
    assert live.values("scaled()") == [20, 40]


@pytest.mark.parametrize(("made", "change"), [("x = 0", "x += 1"), ("x = []", "x.append(1)")])
def test_a_value_of_the_ranks_is_overwritten_only_by_push(live, made, change):
    live(made)
    live(f"%%ranks\n{change}")
    live(made)
    assert "`%ranks push x`" in live("%%ranks\nx")
    assert live.values("bool(x)") == [True, True]
    live("%ranks push x")
    assert live.values("bool(x)") == [False, False]


def test_an_optimizer_that_is_sent_later_trains_the_model_that_the_ranks_have(live):
    live("class Net(torch.nn.Linear): pass\nnet = Net(1, 1)")
    live("%%ranks\nnet = torch.nn.parallel.DistributedDataParallel(net)")
    live("sgd = torch.optim.SGD(net.parameters())")
    assert live.values("sgd.param_groups[0]['params'][0] is net.module.weight") == [True, True]
    assert "only be pushed together" in live("%ranks push net")
    live("%ranks pull net")
    assert live.kernel.value("type(net) is Net") == "True"
    live("adam = torch.optim.Adam(net.parameters())")
    for _ in range(2):
        assert "the ranks have their own `net`" in live("%%ranks\nadam.step()")
    live("%ranks push net adam")
    assert live.values("adam.param_groups[0]['params'][0] is net.weight") == [True, True]


@pytest.mark.parametrize(
    ("made", "change", "read"),
    [
        ("class C: v = 1", "C.v = 2", "C.v"),
        ("class C:\n    def v(self): return 1\nc = C()", "C.v = lambda self: 2", "c.v()"),
        ("class C: __slots__ = 'v'\nc = C(); c.v = 1", "c.v = 2", "c.v"),
        ("x = torch.ones(1); d = torch.utils.data.TensorDataset(x)", "x *= 2", "d[0][0].item()"),
        ("import functools\n@functools.cache\ndef f(v): return v\nv = 1", "v = 2", "f(v)"),
    ],
)
def test_a_change_in_the_notebook_never_leaves_a_stale_value(live, made, change, read):
    live(made)
    assert live.values(read) == [1, 1]
    live(change)
    assert live.values(read) == [2, 2]


def test_a_class_keeps_the_attributes_that_the_ranks_gave_it(live):
    live("class C: steps = 0")
    live("%%ranks\nC.steps = 5 + rank")
    live("c = C()")
    assert live.values("c.steps") == [5, 6]
    live("C.steps = 1")
    assert "`%ranks push C`" in live("%%ranks\nC") and live.values("c.steps") == [5, 6]
    assert "own class" in live("%ranks pull C")


def test_a_new_optimizer_in_the_notebook_does_not_lock_the_trained_model_away(live):
    live("net = torch.nn.Linear(1, 1); sgd = torch.optim.SGD(net.parameters(), 1)")
    live("%%ranks\nnet.bias.grad = torch.ones(1); sgd.step()")
    live("sgd = torch.optim.SGD(net.parameters(), 2)")
    assert "`%ranks push sgd`" in live("%%ranks\nnet")
    live("%ranks push sgd")
    assert live.values("sgd.param_groups[0]['params'][1] is net.bias") == [True, True]
    live("%ranks pull net")
    assert live.kernel.value("sgd.param_groups[0]['params'][1] is net.bias") == "True"
    live("%%ranks\nnet = torch.nn.parallel.DistributedDataParallel(net)")
    assert "no longer wrapped in DDP" in live("%ranks push net sgd")


def test_a_replay_includes_a_failed_cell_if_a_later_one_needs_it(live):
    live("%%ranks\nx = 1\ntypo")
    live("%%ranks\ny = 2 * x")
    assert "ran again too" in live("%ranks restart --replay") and live.values("y") == [2, 2]


def test_push_names_what_still_uses_the_old_value(live):
    live("net = torch.nn.Linear(1, 1)")
    live("%%ranks\nsgd = torch.optim.SGD(net.parameters())")
    live("net.bias.data += 1")
    assert "`%ranks push net`" in live("%%ranks\nnet")
    assert "`sgd` still uses the old `net`" in live("%ranks push net")


def test_pull_leaves_each_rank_its_own_value(live):
    live("%%ranks\npreds = [rank]")
    assert "`%ranks pull preds`" in live("preds")
    assert "differs between the ranks" in live("%ranks pull preds")
    assert live.kernel.value("preds") == "[0]" and live.values("preds") == [[0], [1]]
    assert "only rank 0's value" in live("%%ranks 2\npreds")
    live("%ranks pull preds --all")
    assert live.kernel.value("preds") == "[[0], [1]]" and live.values("preds") == [[0], [1]]


def test_a_sharded_model_and_a_group_carry_on_but_cannot_be_pulled(live):
    live("""
        %%ranks
        from torch.distributed.fsdp import fully_shard
        model, group = fully_shard(torch.nn.Linear(2, 2)), dist.new_group([0, 1])
        opt = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(opt, 2)
    """)
    assert live(TRAIN).startswith("OK") and live(TRAIN).startswith("OK")
    assert "1 collective" in live("%%ranks\ndist.barrier(group)")
    assert "full_tensor" in live("%ranks pull model")
    assert "cannot be pickled" in live("%ranks pull group")


def test_work_that_spans_two_cells_raises_no_false_alarm_and_gets_no_false_cause(live):
    live(BUILD)
    live("""
        %%ranks
        rows = iter(torch.utils.data.DistributedSampler(range(4)))
        model(torch.randn(4, 2)).sum().backward()
    """)
    said = live("%%ranks\nlist(rows); opt.param_groups[0]['lr'] = 1 + rank; opt.step()")
    assert "settings, such as the learning rate, differ" in said and "could not see" not in said
    assert "already differed before this cell" in live(TRAIN)


@pytest.mark.parametrize("option", ["", "--rehearse"])
def test_a_cell_lasts_until_its_callbacks_have_made_their_calls(live, option):
    live(f"%ranks start 2 {option}")
    said = live(f"""
        %%ranks
        first, second = torch.ones(2, 1, device="{"cuda" if option else "cpu"}")
        def callback(future):
            time.sleep(0.2 * rank)
            dist.all_reduce(second)
        time.sleep(0.1 * (1 - rank))  # Rank 1 adds its callback before the call has finished.
        dist.all_reduce(first, async_op=True).get_future().add_done_callback(callback)
    """)
    assert said.startswith("OK"), said
    assert live.values("second.item()") == [2, 2]


def test_a_rehearsal_knows_that_the_notebooks_tensors_are_on_the_cpu(live):
    live("%ranks start 2 --rehearse  # two GPUs\nx = torch.ones(2)")
    assert live.values("y = x.cuda(); str(y.device)") == ["cuda:0", "cuda:1"]
    assert "mixed CPU and GPU tensors" in live("%%ranks\nx + y")


def test_a_breakpoint_in_a_later_cell_gives_a_prompt(live):
    live("%%ranks\nx = 0")
    live.kernel.start("%%ranks\nif rank:\n    breakpoint()\ndist.barrier()")
    for line in ("x = 7", "continue"):
        live.kernel.client.get_stdin_msg(timeout=120)
        live.kernel.client.input(line)
    live.kernel.finish()
    assert live.values("x") == [0, 7]
    assert "took the branch on line 2" in live(HANG)


def test_the_notebooks_new_surroundings_arrive_and_the_ranks_own_stay(live):
    live("%%ranks\ntorch.set_default_dtype(torch.float64); os.environ['MINE'] = '1'")
    live("os.environ['YOURS'] = '2'")
    seen = live.values("str(torch.get_default_dtype()), os.environ['MINE'], os.environ['YOURS']")
    assert seen[1] == ("torch.float64", "1", "2")


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("%ranks 2", "two percent signs"),
        ("%ranks start", "Give the number of ranks"),
        ("%ranks start 0", "from 1 to 64"),
        ("%ranks push nothing", "no variable `nothing`"),
        ("%ranks pull nothing", "Rank 0 has no `nothing`"),
        ("%%ranks --rehearse\n1", "give --rehearse to `%ranks start`"),
        ("%%ranks --compare\n1", "Give a number"),
        ("%%ranks\nlock", "`lock` cannot be pickled"),
    ],
)
def test_bad_input_gets_a_clear_error_and_costs_no_state(live, cell, said):
    live("import threading; lock = threading.Lock()")
    live("%%ranks\nx = 1")
    assert said in live(cell) and live.values("x") == [1, 1]


@pytest.mark.parametrize("how", ["stop", "shut down", signal.SIGKILL])
def test_no_process_outlives_the_kernel(how, flag):
    with contextlib.closing(Kernel()) as kernel:
        live = Live(kernel)
        assert "Started 2 live ranks" in live(f"%ranks start 2 {flag}")
        live("%%ranks\nimport subprocess; child = subprocess.Popen(['sleep', '600'])")
        pids = live.values("os.getpid(), os.getppid(), child.pid")
        if how == "stop":
            live("%ranks stop")
        elif how == "shut down":
            kernel.client.shutdown()
        else:
            psutil.Process(int(kernel.value("os.getpid()"))).send_signal(how)
        wait_until(lambda: not any(is_alive(pid) for some in pids for pid in some))
