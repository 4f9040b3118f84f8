import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ddplab import broken
from ddplab.testing import assert_picklable, assert_same_on_any_world_size
from tests.compare.test_differences import gradient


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


def test_a_large_element_hides_no_difference_and_a_count_is_exact():
    def program(rank):
        size = dist.get_world_size()
        count = 50_000.0 + (size > 1)
        return {
            "stats": torch.tensor([50_000.0, 0.10 if size == 1 else 0.76]),
            "tensor": torch.tensor(count),
            "number": count,
            "array": np.array([count + 5e9]),
            "gradient": gradient(size),
        }

    with pytest.raises(AssertionError) as failure:
        assert_same_on_any_world_size(program, [2])
    assert [line.partition(": ")[2] for line in str(failure.value).splitlines()[1:]] == [
        "result['stats'][1] is 0.76, not 0.1",
        "result['tensor'] is 50001, not 50000",
        "result['number'] is 50001, not 50000",
        "result['array'][0] is 5000050001.0, not 5000050000.0",
    ]


def test_a_function_that_returns_nothing_is_refused():
    with pytest.raises(ValueError, match="nothing to compare"):
        assert_same_on_any_world_size(lambda rank: print(rank), [2])


@pytest.mark.parametrize("sizes", [[], [1]])
def test_one_process_is_not_compared_with_itself(sizes):
    with pytest.raises(ValueError, match="needs a size above 1"):
        assert_same_on_any_world_size(lambda rank: 1, sizes)


def test_a_tolerance_that_is_given_holds_even_if_it_equals_the_default():
    def program(rank):
        return torch.tensor(1.5 + 5e-5 * rank)

    assert_same_on_any_world_size(program, [2])
    with pytest.raises(AssertionError, match=r"is 1\.50005, not 1\.5"):
        assert_same_on_any_world_size(program, [2], rtol=1e-6)


def test_a_tolerance_that_is_given_holds_for_whole_floats_too():
    assert_same_on_any_world_size(lambda rank: 50_000.0 + rank, [2], rtol=1e-3)


@pytest.mark.parametrize("part", [lambda: 0, threading.Lock()])
def test_the_part_that_does_not_pickle_is_named(part):
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(1, 1)})
    assert_picklable(model)
    model.head.metrics = {"mae": part}
    with pytest.raises(AssertionError, match=r"`model.head.metrics\['mae'\]` cannot be pickled"):
        assert_picklable(model, "model")
