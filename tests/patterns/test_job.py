"""A resumed run equals an unbroken one."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ddplab import patterns as p
from tests.patterns.helpers import errors_on_ranks, on_ranks
from tests.patterns.models import network, parallel, train, whole

RUN_AGAIN = ["same-shuffle"]  # One launch here reads an epoch several times, on purpose.


class Augmented:
    """Draws from all three global generators."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.rand(3).double() + index / 9 + random.random() + np.random.rand()


def seed_everything(seed):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)


def job(rank, kind, folder, save_at=(), resume_from=None):
    """Two epochs of four steps or so. Returns the losses by step, and all that it ends with."""
    torch.manual_seed(1 if resume_from else 0)
    layers = [nn.Linear(3, 8), nn.BatchNorm1d(8, affine=False), nn.Dropout(), nn.Linear(8, 4)]
    model = parallel(nn.Sequential(*layers).double(), kind)
    seed_everything(rank + (100 if resume_from else 0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    loader = p.ResumableLoader(DataLoader(Augmented(), 3, sampler=DistributedSampler(Augmented())))
    parts = {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 3),
        "loader": loader,
        "mean": p.Mean(),
        "noise": torch.Generator().manual_seed(torch.initial_seed()),
    }
    losses = p.resume_job(parts, folder / resume_from)["losses"] if resume_from else []

    def save():
        if len(losses) in save_at:
            p.save_job(parts | {"losses": losses}, folder / str(len(losses)))

    save()
    for _ in range(loader.epoch, 2):
        for batch in loader:
            noise = torch.rand(1, generator=parts["noise"]) + random.random() + np.random.rand()
            loss = (model(batch) - noise).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step(), parts["schedule"].step(), parts["mean"].update(loss)
            losses.append(loss.item())
            save()
    return losses, whole(model), parts["mean"].compute(), torch.rand(1)


@pytest.mark.slow
@pytest.mark.parametrize(("kinds", "size"), [(["ddp", "fsdp"], 2), (["hsdp", "fsdp and tp"], 4)])
def test_a_resumed_run_equals_an_unbroken_one(kinds, size, tmp_path):
    epoch = 8 // size
    steps = [0, 1, epoch, epoch + 1]  # before any; within an epoch; at its end; within the next

    def each_kind(rank, **options):
        return [job(rank, kind, tmp_path / kind, **options) for kind in kinds]

    def first(rank):
        unbroken = each_kind(rank)
        assert_close(each_kind(rank, save_at=steps), unbroken, rtol=0, atol=0)
        return unbroken

    def second(rank):
        return [each_kind(rank, resume_from=str(step)) for step in steps]

    unbroken = on_ranks(first, size)
    resumed = on_ranks(second, size, ignore=RUN_AGAIN)
    assert_close(resumed, [[mine] * len(steps) for mine in unbroken], rtol=0, atol=0)
    assert unbroken[0][0][0] != unbroken[1][0][0]


def test_another_number_of_ranks_gets_the_model_and_the_optimizer(tmp_path):
    def first(rank):
        model, optimizer = network("fsdp")
        train(model, optimizer)
        p.save_job({"model": model, "optimizer": optimizer}, tmp_path)
        train(model, optimizer)
        return whole(model)

    def second(rank, kind):
        model, optimizer = network(kind, seed=1)
        with pytest.warns(UserWarning, match="saved by 2 ranks"):
            p.resume_job({"model": model, "optimizer": optimizer}, tmp_path)
        train(model, optimizer)
        return whole(model)

    expected = on_ranks(first, 2)[0]
    assert_close([*on_ranks(second, 3, "fsdp"), second(0, "alone")], [expected] * 4)


def test_ranks_with_different_models_each_get_their_own_and_copies_are_written_once(tmp_path):
    def program(rank):
        torch.manual_seed(rank // 2)
        stage, again = nn.Linear(500, 500), nn.Linear(500, 500)
        p.save_job({"stage": stage}, tmp_path)
        p.resume_job({"stage": again}, tmp_path)
        assert_close(whole(again), whole(stage), rtol=0, atol=0)

    on_ranks(program, 3)
    assert round(sum(path.stat().st_size for path in tmp_path.rglob("*.distcp")) / 1e6) == 2


def test_only_the_last_whole_save_is_kept(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")

    def program(rank):
        for step in range(3):
            p.save_job({"step": step}, tmp_path)
        with pytest.raises(ValueError, match=r"On rank 1.*local object"):
            p.save_job({"step": (lambda: 3) if rank else 3, "x": torch.ones(1)}, tmp_path)
        return p.resume_job({}, tmp_path)

    assert on_ranks(program, 2) == [{"step": 2}] * 2
    assert sorted(path.name[:5] for path in tmp_path.iterdir()) == ["lates", "notes", "save-"]


def test_what_is_missing_is_told_on_every_rank(tmp_path):
    def program(rank):
        with pytest.raises(FileNotFoundError):
            p.resume_job({}, tmp_path)
        p.save_job({"model": nn.Linear(1, 1)}, tmp_path)
        with pytest.raises(ValueError, match=r"\['typo'\] were not saved"):
            p.resume_job({"typo": nn.Linear(1, 1)}, tmp_path)
        with pytest.raises(ValueError, match=r"On rank 1.*(.|\n)*size mismatch"):
            p.resume_job({"model": nn.Linear(1, 1 + rank)}, tmp_path)
        with pytest.raises(ValueError, match="disagree on the last save"):
            p.resume_job({}, tmp_path / "not mounted" if rank else tmp_path)
        with pytest.raises(ValueError, match="had a different type"):
            p.resume_job({"model": 1}, tmp_path)
        with pytest.warns(UserWarning, match=r"\['model'\] were saved, but are not resumed"):
            p.resume_job({}, tmp_path)
        for part in (DataLoader([1]), [nn.Linear(1, 1)]):
            with pytest.raises(ValueError, match="cannot be resumed this way"):
                p.save_job({"part": part}, tmp_path)
        with pytest.raises(ValueError, match="disagree on the folder"):
            p.save_job({}, tmp_path / str(rank))
        p.on_rank_zero(lambda: [path.unlink() for path in tmp_path.rglob("*.distcp")])
        p.resume_job({"model": nn.Linear(1, 1)}, tmp_path)

    for said in errors_on_ranks(program, 2):  # Not FileNotFoundError, which means a first run.
        assert said.startswith("ValueError: The save in") and ".distcp" in said


class Shuffled(IterableDataset):
    def __iter__(self):
        items = list(range(9))
        while items:
            yield torch.tensor(items.pop(random.randrange(len(items))))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Augmented(), 8, shuffle=True),
        lambda: DataLoader(Augmented(), 8, shuffle=True, num_workers=2),
        lambda: DataLoader(range(9), 3, shuffle=True, generator=torch.Generator()),
        lambda: DataLoader(
            range(9), batch_sampler=BatchSampler(DistributedSampler(range(9), 1, 0), 3, False)
        ),
        lambda: DataLoader(Shuffled(), 3),
    ],
    ids=["shuffled", "workers", "generator", "batch sampler", "stream"],
)
def test_a_loader_goes_on_from_any_batch(make):
    def read(loader):
        for _ in range(loader.epoch, 2):
            for batch in loader:
                random.random(), torch.rand(1)  # as a model would
                yield batch, loader.state_dict()

    def program(rank):
        batches, states = zip(*read(p.ResumableLoader(make())), strict=True)
        assert len(batches) == 6 and not torch.cat(batches[:3]).equal(torch.cat(batches[3:]))
        for done, state in enumerate(states, 1):
            (loader := p.ResumableLoader(make())).load_state_dict(state)
            assert_close([batch for batch, _ in read(loader)], batches[done:], rtol=0, atol=0)

    on_ranks(program, 1, ignore=RUN_AGAIN)


def test_persistent_workers_are_refused():
    with pytest.raises(ValueError, match="persistent_workers=False"):
        p.ResumableLoader(DataLoader([1], num_workers=1, persistent_workers=True))


def test_the_loader_leaves_the_models_randomness_alone():
    torch.manual_seed(0)
    drawn = [torch.rand(1) for _ in p.ResumableLoader(DataLoader(Augmented(), 8))]
    torch.manual_seed(0)
    assert drawn == [torch.rand(1) for _ in range(3)]
