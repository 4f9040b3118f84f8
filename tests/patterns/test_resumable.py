"""However a loop over a ResumableLoader is left, no sample is skipped unless you ask for it."""

import pytest
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ddplab import patterns as p


def resumed(state, loader):
    loader = p.ResumableLoader(loader)
    loader.load_state_dict(state)
    return loader


def state_after(steps, loader):
    for step, _ in enumerate(loader := p.ResumableLoader(loader), 1):
        if step == steps:
            return loader.state_dict()


def test_a_peek_changes_nothing():
    loader = p.ResumableLoader(DataLoader(range(9), shuffle=True))
    first, seen = next(iter(loader)), []
    assert (loader.epoch, loader.position) == (0, 0)
    for batch in loader:
        assert next(iter(loader)) == batch
        seen.append(batch.item())
        assert loader.position == len(seen)
    assert seen[0] == first and sorted(seen) == list(range(9)) and loader.epoch == 1


@pytest.mark.parametrize("keeps_the_iterator", [False, True])
def test_a_save_after_ctrl_c_repeats_the_interrupted_batch(keeps_the_iterator):
    loader = p.ResumableLoader("abcd")
    batches = iter(loader) if keeps_the_iterator else loader
    try:
        for batch in batches:
            if batch == "c":
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        again = resumed(loader.state_dict(), "abcd")
    assert (again.epoch, "".join(again), "".join(again)) == (0, "cd", "abcd")


def test_training_inside_an_except_block_is_not_an_interruption():
    try:
        raise FileNotFoundError
    except FileNotFoundError:
        assert "".join(resumed(state_after(3, "abcd"), "abcd")) == "d"


def test_after_a_break_the_rest_of_the_epoch_is_dropped_only_on_request():
    loader = p.ResumableLoader("abcd")
    for batch in loader:
        if batch == "c":
            break
    assert "".join(resumed(loader.state_dict(), "abcd")) == "cd"
    with pytest.raises(RuntimeError, match="end_epoch"):
        list(loader)
    loader.end_epoch(), loader.end_epoch()
    assert (loader.epoch, len(loader), "".join(loader), loader.epoch) == (1, 4, "abcd", 2)


def test_a_second_loop_cannot_silently_use_up_the_first_loops_batches():
    loader = p.ResumableLoader("abcd")
    with pytest.raises(RuntimeError, match="another loop"):
        for _ in loader:
            list(loader)


def sampled(data=range(12), size=2, **options):
    return DataLoader(data, size, sampler=DistributedSampler(data, 1, 0, **options))


@pytest.mark.parametrize(
    "changed",
    [
        sampled(size=4),
        sampled(range(11)),
        sampled(seed=1),
        DataLoader(range(12), 2),
        DataLoader(range(12), batch_sampler=BatchSampler(sampled().sampler, 3, False)),
    ],
    ids=["batch size", "dataset", "seed", "sampler", "batch sampler"],
)
def test_a_changed_loader_is_refused_in_the_middle_of_an_epoch(changed):
    with pytest.raises(ValueError, match="it has changed"):
        resumed(state_after(2, sampled()), changed)
    again = resumed(state_after(6, sampled()), changed)
    assert again.epoch == 1 and len(list(again)) == len(changed)


def test_a_stream_that_has_become_too_short_is_refused():
    with pytest.raises(ValueError, match="fewer than that"):
        list(resumed(state_after(3, "abcd"), "ab"))
