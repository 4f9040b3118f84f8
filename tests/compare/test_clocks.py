"""A printed duration is never a finding, and a job that watches the time hides none."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.compare.jobs import Job, compare, data

CLOCKS = {
    "time": lambda: time.time(),
    "perf_counter_ns": lambda: time.perf_counter_ns() / 1e9,
    "datetime": lambda: datetime.datetime.now().timestamp(),
}


@pytest.mark.parametrize("clock", CLOCKS.values(), ids=CLOCKS)
def test_a_duration_that_is_always_zero_on_one_process_is_not_judged(clock):
    def wait_for_peers(model, optimizer):
        Job().evaluate(model)
        start = clock()
        if dist.get_world_size() > 1:
            time.sleep(0.3)
        print(f"barrier {clock() - start:.1f}")

    run, text = compare(Job(epochs=1, after_epoch=wait_for_peers))
    assert run.comparison == "agrees" and "`barrier`" in text, text


def test_a_library_keeps_the_real_datetime_class():
    """Compiled libraries such as pandas build on that class, and crash if it is replaced."""

    def report(model, optimizer):
        library = compile("import datetime; found = datetime.datetime", torch.__file__, "exec")
        exec(library, names := {})
        assert names["found"].__module__ == "datetime"

    run, text = compare(Job(epochs=1, after_epoch=report))
    assert run.comparison == "agrees", text


def test_a_duration_that_is_three_times_as_long_in_the_first_run_is_not_judged(tmp_path):
    def load(model, optimizer):
        Job().evaluate(model)
        start, cache = time.time(), tmp_path / "cache"
        time.sleep(0.6 if dist.get_world_size() > 1 else 0.1 if cache.exists() else 0.3)
        if dist.get_world_size() == 1:
            cache.mkdir(exist_ok=True)
        print(f"loading {time.time() - start:.1f}")

    run, text = compare(Job(epochs=1, after_epoch=load))
    assert run.comparison == "agrees" and "`loading`" in text, text


@pytest.mark.parametrize("gives_up", ["on the rest", "on all"])
def test_a_time_budget_does_not_hide_a_wrong_metric(gives_up):
    @torch.no_grad()
    def of_own_shard(model):
        start, losses = time.time(), []
        x, y = data(2400, seed=1)[dist.get_rank() :: dist.get_world_size()]
        for one, label in zip(x.split(8), y.split(8), strict=True):
            losses.append(F.cross_entropy(model(one), label))
            if time.time() - start > 20:
                if gives_up == "on all":
                    raise TimeoutError
                break
        return sum(losses) / len(losses)

    run, text = compare(Job(epochs=1, evaluate=of_own_shard))
    assert run.comparison == "differs" and "`val_loss`" in run.findings[0].message, text
