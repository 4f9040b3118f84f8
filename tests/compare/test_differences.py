"""The tolerance that sweep, compare, the test helper and the course's checker share."""

import numpy as np
import pytest
import torch
from torch import tensor

from ddplab._compare.differences import AFTER_TRAINING, ROUNDING, Tolerance, differences
from ddplab.course.exercises.kinds import difference

DEFAULTS = [ROUNDING, AFTER_TRAINING, Tolerance(1e-6, 1e-9, follows_dtype=True)]


def gradient(world_size, scale=30.0, dtype=torch.float32):
    """A sum over 240 samples, added up rank by rank. In every other element, the terms cancel."""
    terms = scale * torch.randn(240, 1000, generator=torch.Generator().manual_seed(0))
    terms[:, ::2] -= terms[:, ::2].mean(0)
    return sum(terms[rank::world_size].to(dtype).sum(0) for rank in range(world_size))


DIFFERENT = {
    "beside a count": (tensor([50000.0, 0.76]), tensor([50000.0, 0.10])),
    "beside a huge count": (tensor([1e12, 0.101]), tensor([1e12, 0.100])),
    "beside a total": (tensor([5000000.5, 0.101]), tensor([5000000.5, 0.100])),
    "beside many counts": (tensor([5e6] * 99 + [0.101]), tensor([5e6] * 99 + [0.100])),
    "beside many totals": (tensor([50000.5] * 99 + [0.76]), tensor([50000.5] * 99 + [0.10])),
    "among many": (tensor([5e6 + 0.5] + [0.101] * 99), tensor([5e6 + 0.5] + [0.100] * 99)),
    "small beside smaller": (tensor([0.9, 9e-6]), tensor([0.9, 1e-6])),
    "bfloat16": (tensor([50000, 0.12]).bfloat16(), tensor([50000, 0.10]).bfloat16()),
    "array": (np.float32([50000, 0.76]), np.float32([50000, 0.10])),
    "count in a tensor": (tensor(50001.0), tensor(50000.0)),
    "count beside a total": (tensor([5e6 + 0.5, 50001]), tensor([5e6 + 0.5, 50000])),
    "count in a number": (50001.0, 50000.0),
    "count in an integer and a float": (500001, 500000.0),
    "highest count in float32": (tensor(2.0**24 - 1), tensor(2.0**24)),
    "count in float64": (np.array([1e9 + 1]), np.array([1e9])),
    "infinity": (tensor([np.inf, 1.0]), tensor([1e30, 1.0])),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_a_real_difference_is_found(case):
    assert all(any(differences(*DIFFERENT[case], tolerance)) for tolerance in DEFAULTS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 30.0, 1e3, 1e5, 1e7])
def test_a_sum_in_another_order_is_no_difference(scale, dtype):
    if dtype == torch.float64:
        scale = min(scale, 1e3)  # The test helper's atol of 1e-9 allows for no more.
    got, expected = gradient(3, scale, dtype), gradient(1, scale, dtype)
    assert [found for t in DEFAULTS for found in differences(got, expected, t)] == []


@pytest.mark.parametrize(
    "value",
    [tensor([]), tensor([np.nan, np.inf, 0]), tensor([1 + 2j]), np.float16([3, 0.1]), 1e300],
)
def test_an_unusual_value_equals_its_copy(value):
    assert not any(found for t in DEFAULTS for found in differences(value * 1, value, t))


def test_the_checker_of_exercises_takes_a_count_exactly():
    assert difference(tensor([500001.0]), tensor([500000.0])) == "result[0] is 500001, not 500000"
