"""A finding shows what a debugger would have shown, and a silent finding needs evidence of harm."""

import argparse
import contextlib
import copy
import importlib
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddplab
from tests.helpers import write

DATA = TensorDataset(torch.randn(48, 4, generator=torch.Generator().manual_seed(0)))


def evidence_of(program, **options):
    run = ddplab.launch(program, check=False, **options)
    assert run.findings, str(run)
    return " ".join(run.findings[0].evidence)


# Values


def test_each_ranks_values_at_the_branch_are_those_of_the_pass_in_which_they_diverged():
    def program(rank):
        args, metrics = argparse.Namespace(limit=0.5), {}
        for step in range(30):
            metrics["loss"] = torch.tensor(0.875 if (rank, step) == (1, 11) else step / 100)
            if metrics["loss"] > args.limit:
                continue
            dist.all_reduce(torch.ones(1))

    said = evidence_of(program)
    assert "rank 0 had `metrics['loss'] = 0.11, args.limit = 0.5`" in said
    assert "rank 1 had `metrics['loss'] = 0.875, args.limit = 0.5`" in said


def test_no_code_runs_a_second_time_and_no_secret_or_large_tensor_is_shown():
    class Trainer:
        reads = 0

        @property
        def is_ready(self):
            self.reads += 1
            return True

    def program(rank):
        trainer, token, batch = Trainer(), "hunter2" * (1 - rank), torch.ones(100, 3)
        if trainer.is_ready and len(batch) and token:
            assert trainer.reads == 1
            dist.barrier()

    said = evidence_of(program)
    assert "batch = a tensor of shape [100, 3], token = a string of length 7" in said
    assert "hunter2" not in said and "is_ready" not in said


def test_reading_a_condition_neither_keeps_a_tensor_alive_nor_loses_a_variable():
    def program(rank):
        tensor, count = torch.ones(3), 0

        def add():
            nonlocal count
            count += 1

        alive = weakref.ref(tensor)
        if count == 0:
            del tensor
            add()
        return alive() is None, count

    assert ddplab.launch(program).results == [(True, 1)] * 2


# Frameworks

FRAMEWORK = """
    import torch, torch.distributed as dist

    def rank_zero_only(hook):
        return hook if dist.get_rank() == 0 else lambda *_: None

    class Trainer:
        def __init__(self):
            self.callbacks = []

        def sync(self, items):
            for _ in items:
                self.reduce()

        def fit(self):
            for callback in self.callbacks:
                callback.on_start(self)
            self.count_tokens()
            self.should_stop()
            dist.barrier()

        def count_tokens(self):
            self.reduce()

        def should_stop(self):
            self.reduce()

        def reduce(self):
            dist.all_reduce(torch.ones(1))
"""


@pytest.fixture
def framework(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(
        write(tmp_path / "site-packages" / "framework.py", FRAMEWORK).parent
    )


def test_a_hook_that_a_framework_runs_on_one_rank_is_named_and_gets_no_guessed_fix(framework):
    def program(rank):
        library = importlib.import_module("framework")

        class LogSamples:
            @library.rank_zero_only
            def on_start(self, trainer):
                trainer.reduce()

        trainer = library.Trainer()
        trainer.callbacks.append(LogSamples())
        trainer.fit()

    (finding,) = ddplab.launch(program, check=False).findings
    assert "only rank 0 ever ran `on_start()`" in finding.evidence[0] and not finding.fix


def test_a_library_call_that_gathers_item_by_item_is_counted(framework):
    def program(rank):
        importlib.import_module("framework").Trainer().sync(range(3 + rank))
        dist.barrier()

    assert "So far it has made 3 on rank 0, and 4 on rank 1" in evidence_of(program)


def test_bypassing_ddp_is_no_fix_if_the_branch_communicates_anyway():
    def program(rank):
        model = DDP(nn.BatchNorm1d(1))
        if rank == 0:
            model(torch.rand(4, 1))
            dist.all_reduce(torch.ones(1))
        model(torch.rand(4, 1))
        dist.barrier()

    assert "same path" in ddplab.launch(program, check=False).findings[0].fix


def test_a_wrapper_that_is_dropped_unused_is_found():
    def program(rank):
        model = DDP(nn.Linear(4, 1)).module
        optimizer = torch.optim.SGD(model.parameters())
        for batch in DATA.tensors[0][rank::2].split(4):
            model(batch).sum().backward()
            optimizer.step()

    assert "never called it" in ddplab.launch(program).findings[0].fix


def test_a_callback_that_one_rank_adds_is_found_behind_a_frameworks_calls(framework):
    def program(rank):
        class LogSamples:
            def on_start(self, trainer):
                trainer.reduce()

        trainer, saved = importlib.import_module("framework").Trainer(), []
        if rank == 0:
            trainer.callbacks.append(LogSamples())
        if rank == 0:
            saved.append("config")
        if rank == 0:
            print("starting")
        trainer.fit()

    (finding,) = ddplab.launch(program, check=False).findings
    said = " ".join(finding.evidence)
    assert (finding.kind, finding.fix) == ("only-some-ranks", "")
    assert "LogSamples())" in finding.excerpt.lines[1].source
    assert "down to `Trainer.fit`" in said and "`LogSamples.on_start`" in said, said
    assert "Rank 1 reached all_reduce by way of `Trainer.count_tokens`" in said, said
    assert said.index("append(LogSamples") < said.index("saved.append") and "print" not in said


# Diverged replicas


def train(rank, before_forward=None, before_step=None, context=None, scaler=None):
    torch.manual_seed(0)
    model = DDP(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step, (x,) in enumerate(DataLoader(DATA, 4, sampler=DistributedSampler(DATA))):
        if before_forward and step == 2:
            before_forward(rank, model, optimizer)
        optimizer.zero_grad()
        for number, half in enumerate(x.chunk(2)):
            with context(model, number) if context else contextlib.nullcontext():
                scaler.scale(model(half).square().mean()).backward()
        if before_step:
            before_step(rank, model)
        scaler.step(optimizer)
        scaler.update()


def load_on_rank_zero(rank, model, optimizer):
    if rank == 0:
        model.module.load_state_dict(nn.Linear(4, 2).state_dict())


def reset_momentum_on_rank_zero(rank, model, optimizer):
    if rank == 0:
        optimizer.state.clear()


def skip_steps(rank, *skipped):
    model = DDP(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        model(torch.randn(2, 4)).sum().backward()
        if (rank, step) not in skipped:
            optimizer.step()


def load_between_uneven_epochs(rank):
    model = DDP(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(3):
        with model.join():
            for _ in range(2 + rank):
                optimizer.zero_grad()
                model(torch.randn(2, 4)).sum().backward()
                optimizer.step()
        if epoch == 0:
            load_on_rank_zero(rank, model, optimizer)


def sync_only_the_first(model, number):
    return model.no_sync() if number else contextlib.nullcontext()


DIVERGING = {
    "a load": (
        lambda rank: train(rank, load_on_rank_zero),
        *("differed in the weights.", "something other than the optimizer", "load_state_dict"),
    ),
    "the optimizer's state": (
        lambda rank: train(rank, reset_momentum_on_rank_zero),
        *("differed in the optimizer's state.", "momentum", "optimizer.state.clear()"),
    ),
    "a load, where join() allows uneven steps": (
        load_between_uneven_epochs,
        *("differed in the weights.", "something other than the optimizer", ""),
    ),
    "a skipped step": (
        lambda rank: skip_steps(rank, (0, 1)),
        *("differed in the weights.", "rank 0 has skipped 1 optimizer step that rank 1 took", ""),
    ),
    "each rank skips another step": (
        lambda rank: skip_steps(rank, (0, 0), (1, 1)),
        *("differed in the weights.", "has skipped 1 optimizer step", ""),
    ),
    "an edited gradient": (
        lambda rank: train(rank, before_step=lambda r, m: m.module.bias.grad.add_(r)),
        *("differed in the gradients.", "different gradients", ""),
    ),
    "no_sync": (
        lambda rank: train(rank, context=sync_only_the_first),
        *("differed in the gradients.", "last forward pass of that step ran under no_sync", ""),
    ),
    "the scaler": (
        lambda rank: train(rank, scaler=torch.amp.GradScaler("cpu", 2.0 + 2 * rank)),
        *("differed in the GradScaler's scale", "GradScaler", ""),
    ),
}


@pytest.mark.parametrize(("program", "fact", "why", "line"), DIVERGING.values(), ids=DIVERGING)
def test_diverged_replicas_come_with_what_differed_first(program, fact, why, line):
    (finding,) = ddplab.launch(program).findings
    said = " ".join(finding.evidence)
    assert fact in said and why in finding.why and line in said, finding


def test_a_step_that_one_of_three_ranks_skips_is_named_as_the_cause():
    (finding,) = ddplab.launch(lambda rank: skip_steps(rank, (0, 0)), 3).findings
    assert "rank 0 has skipped 1 optimizer step" in finding.why, finding


# Equal random numbers


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return (DATA[index][0] + torch.randn(4),)


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("workers", [0, 1])
def test_equal_random_numbers_give_a_note(workers, is_shared):
    def program(rank):
        model = DDP(nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(0 if is_shared else rank)
        sampler = DistributedSampler(DATA)
        for (x,) in DataLoader(Noisy(*DATA.tensors), 4, sampler=sampler, num_workers=workers):
            model(x).mean().backward()
            optimizer.step()

    run = ddplab.launch(program)
    run.assert_clean()
    notes = [note for note in run.notes if "the same random numbers" in note]
    assert ["workers" in note for note in notes] == [bool(workers)] * is_shared


# Correct programs that look like silent bugs


def set_up():
    torch.manual_seed(0)
    model, sampler = DDP(nn.Linear(4, 4)), DistributedSampler(DATA)
    return model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(DATA, 4, sampler=sampler)


def an_optimizer_sharded_by_hand(rank):
    model, _, loader = set_up()
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam([parameters[rank]])
    for (x,) in loader:
        model.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        for owner, parameter in enumerate(parameters):
            dist.broadcast(parameter.data, owner)


def local_sgd_with_few_checked_steps(rank):
    """After step 200, few of the steps that are checked are followed by an average."""
    model, optimizer, _ = set_up()
    for step in range(1190):
        with model.no_sync():
            (loss := model(torch.rand(4) + rank).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 7 == 0:
            dist.all_reduce(loss.detach().repeat(2))
        for parameter in model.parameters() if step % 7 == 0 else ():
            dist.all_reduce(parameter.data.div_(2))


def an_adversarial_perturbation(rank):
    model, optimizer, loader = set_up()
    attack = torch.optim.Adam([delta := torch.zeros(4, 4, requires_grad=True)])
    for (x,) in loader:
        delta.data.zero_()
        for _ in range(2):
            (delta.grad,) = torch.autograd.grad(-model.module(x + delta).square().mean(), delta)
            attack.step()
        model(x + delta.detach()).square().mean().backward()
        optimizer.step()


def a_copy_for_an_inner_loop(rank):
    model, optimizer, loader = set_up()
    for (x,) in loader:
        fast = copy.deepcopy(model.module)
        inner = torch.optim.SGD(fast.parameters(), 0.1)
        for _ in range(3):
            fast(x).square().mean().backward()
            inner.step()
        (model(x) - fast(x).detach()).square().mean().backward()
        optimizer.step()


def sharpness_aware_minimisation(rank):
    model, optimizer, loader = set_up()
    ascent = torch.optim.SGD(model.parameters(), 0.01, maximize=True)
    for (x,) in loader:
        saved = copy.deepcopy(model.state_dict())
        with model.no_sync():
            model(x).square().mean().backward()
        ascent.step()
        model.zero_grad()
        model(x).square().mean().backward()
        model.load_state_dict(saved)
        optimizer.step()
        model.zero_grad()


def equal_inputs_with_other_targets(rank):
    model, optimizer, _ = set_up()
    for step, targets in enumerate(DATA.tensors[0][rank::2].split(4)):
        optimizer.zero_grad()
        (model(torch.eye(4).roll(step, 0)) - targets).square().mean().backward()
        optimizer.step()


def an_epoch_that_is_done_again(rank):
    model, optimizer, loader = set_up()
    for epoch in (0, 0, 1):
        loader.sampler.set_epoch(epoch)
        for (x,) in loader:
            model(x).mean().backward()
            optimizer.step()


def padded_inference_with_a_timer(rank):
    start, predictions = time.time(), {}
    with torch.no_grad():
        for index in DistributedSampler(range(47), shuffle=False):
            predictions[index] = DATA[index][0].argmax()
    seconds = torch.tensor(time.time() - start)
    dist.all_reduce(seconds)


@pytest.mark.parametrize(
    "program",
    [
        an_optimizer_sharded_by_hand,
        local_sgd_with_few_checked_steps,
        an_adversarial_perturbation,
        a_copy_for_an_inner_loop,
        sharpness_aware_minimisation,
        equal_inputs_with_other_targets,
        an_epoch_that_is_done_again,
        padded_inference_with_a_timer,
    ],
)
def test_an_unusual_training_method_raises_no_alarm(program):
    ddplab.launch(program).assert_clean()


def test_the_same_data_is_still_found_if_dropout_makes_the_gradients_differ():
    def program(rank):
        model = DDP(nn.Sequential(nn.Dropout(), nn.Linear(4, 4)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for (x,) in DataLoader(DATA, 4):
            model(x).square().mean().backward()
            optimizer.step()

    assert [finding.kind for finding in ddplab.launch(program).findings] == ["same-data"]


def test_a_loop_over_a_set_of_names_is_checked_however_it_uses_the_name():
    class Name(str):  # Forked ranks hash strings alike, so this stands in for another hash seed.
        def __hash__(self):
            return (len(self) + dist.get_rank()) % 2

    def program(rank):
        names, values = {Name("acc"), Name("loss")}, []
        for item in names:
            values.append(total := torch.tensor(float(len(item))))
            dist.all_reduce(total)

    assert [finding.kind for finding in ddplab.launch(program).findings] == ["different-order"]


def test_a_closures_gradients_are_read_after_its_backward_pass():
    def program(rank):
        model = nn.Linear(4, 1)
        model.weight.requires_grad = False
        model = DDP(model).requires_grad_()
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.step(lambda: model(DATA.tensors[0][rank::2]).sum().backward())

    (finding,) = ddplab.launch(program).findings
    assert "differed in the gradients" in finding.evidence[0] and "was frozen" in finding.why


def test_a_missing_name_comes_with_the_line_that_sets_it_on_another_rank():
    def program(rank):
        if rank == 0:
            path = "data"
        dist.barrier()
        return path

    assert "Rank 0 set `path` in `program()`" in evidence_of(program)


def test_with_many_ranks_the_values_of_both_paths_are_shown():
    def program(rank):
        score = rank / 8
        if score > 0.5:
            dist.barrier()

    (said,) = ddplab.launch(program, 6, check=False).findings[0].evidence
    assert "rank 0 had `score = 0`, rank 5 had `score = 0.625`" in said


def test_a_loop_over_a_dict_shows_each_ranks_keys():
    def program(rank):
        losses = {"box": 1.0, "mask": 2.0} if rank else {"box": 1.0}
        for _ in losses.values():
            dist.all_reduce(torch.ones(1))
        dist.barrier()

    assert "rank 1 had `losses = a dict with the keys ['box', 'mask']`" in evidence_of(program)


@pytest.mark.parametrize("is_careless", [False, True])
def test_a_gather_that_overwrites_or_detaches_gives_a_note(is_careless):
    def program(rank):
        x = torch.ones(2, requires_grad=True)
        slots = [torch.zeros(2)] * 2 if is_careless else [torch.zeros(2), torch.zeros(2)]
        dist.all_gather(slots, x * 2 if is_careless else x.detach())
        (x * sum(slots)).sum().backward()

    said = " ".join(ddplab.launch(program).notes)
    assert ("every slot" in said, "cut off from autograd" in said) == (is_careless, is_careless)
