import threading

import pytest
import torch
import torch.distributed as dist

from ddplab import broken
from ddplab.testing import assert_picklable, assert_same_on_any_world_size


def test_sizes_ranks_and_keys_are_named():
    def program(rank):
        is_wrong = dist.get_world_size() == 3 and rank > 0
        return {"fine": torch.nan, "curve": [torch.tensor([1.0, 2 + is_wrong])]}

    with pytest.raises(AssertionError) as failure:
        assert_same_on_any_world_size(program)
    assert str(failure.value).splitlines()[1:] == [
        "world size 3, ranks 1 and 2: result['curve'][0][1] is 3, not 2",
        "These world sizes agree: 2, 4.",
    ]


@pytest.mark.parametrize(
    ("program", "said"),
    [
        (broken.get("reduce_inside_eval_loop"), "world size 2: Hung: rank 0 began pass"),
        (lambda rank: 1 / 0, "does not even run as one process"),
        (lambda rank: None if rank else 1, "rank 1: result is None, not 1"),
        (lambda rank: {rank: 1}, r"result\[0\] is missing"),
        (lambda rank: torch.ones(1 + rank), r"has shape \[2\], not \[1\]"),
        (lambda rank: 10**12 + rank, "is 1000000000001, not"),
    ],
)
def test_other_ways_to_disagree(program, said):
    with pytest.raises(AssertionError, match=said):
        assert_same_on_any_world_size(program, [2])


@pytest.mark.parametrize("part", [lambda: 0, threading.Lock()])
def test_the_part_that_does_not_pickle_is_named(part):
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(1, 1)})
    assert_picklable(model)
    model.head.metrics = {"mae": part}
    with pytest.raises(AssertionError, match=r"`model.head.metrics\['mae'\]` cannot be pickled"):
        assert_picklable(model, "model")
