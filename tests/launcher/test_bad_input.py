import threading

import pytest
import torch
from torch import nn

import ddplab

pytestmark = pytest.mark.usefixtures("no_ghosts")
SHARED = {"locks": [threading.Lock()]}


@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({"world_size": 0}, ValueError, "from 1 to 64, not 0"),
        ({"world_size": 65}, ValueError, "from 1 to 64, not 65"),
        ({"world_size": 2.5}, TypeError, "whole number"),
        ({"timeout": 0}, ValueError, "timeout must be a positive"),
        ({"deadline": "soon"}, TypeError, "deadline must be a number"),
        ({"ignore": ["hang"]}, ValueError, "Cannot ignore 'hang'. The kinds are .*only-some-ranks"),
        ({"backend": "mpi"}, ValueError, '"gloo" or "nccl"'),
        ({"device": "tpu"}, ValueError, '"cpu" or "cuda"'),
        ({"args": torch.ones(2)}, TypeError, r"args=\(value,\)"),
        ({"args": (1,)}, TypeError, r"rank, args\[0\]"),
    ],
)
def test_bad_options(options, error, said):
    with pytest.raises(error, match=said):
        ddplab.launch(lambda rank: None, **options)


def test_functions_that_could_not_run():
    def no_rank():
        pass

    async def never_awaited(rank):
        pass

    with pytest.raises(TypeError, match=r"Each rank calls no_rank\(rank\)"):
        ddplab.launch(no_rank)
    with pytest.raises(TypeError, match="async or a generator"):
        ddplab.launch(never_awaited)
    with pytest.raises(TypeError, match="not NoneType"):
        ddplab.launch(None)


def test_an_unpicklable_argument_is_named_with_its_attribute():
    model = nn.Sequential()
    model.head = nn.Linear(1, 1)
    model.head.guard = threading.Lock()
    with pytest.raises(TypeError, match=r"^`net.head.guard` cannot be pickled: .*lock"):
        ddplab.launch(lambda rank, net: None, args=(model,))


def test_an_unpicklable_global_or_closure_is_named_with_its_user():
    def helper():
        return SHARED

    rows = (row for row in range(3))
    with pytest.raises(TypeError, match=r"`SHARED\['locks'\]\[0\]`, used by helper\(\), cannot"):
        ddplab.launch(lambda rank: helper())
    with pytest.raises(TypeError, match=r"`rows`, used by"):
        ddplab.launch(lambda rank: rows)


def test_an_unpicklable_return_value_is_named(launch):
    def program(rank):
        model = nn.Linear(1, 1)
        model.guard = threading.Lock()
        return {"model": model}

    with pytest.raises(ddplab.RunError, match=r"return value `result\['model'\].guard` cannot"):
        launch(program, 1)
