"""`steps` ends a long job cleanly, and never passes a hang of its own making off as a bug."""

import itertools

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddplab


def test_optimizers_that_take_turns_share_a_step_and_finally_blocks_run():
    def endless(rank):
        models = [DDP(nn.Linear(2, 1)) for _ in range(2)]
        optimizers = [torch.optim.SGD(model.parameters()) for model in models]
        try:
            for step in itertools.count(1):
                for model, optimizer in zip(models, optimizers, strict=True):
                    model(torch.randn(4, 2)).sum().backward()
                    optimizer.step()
                print(step, end=" ")
        finally:
            print("end")

    run = ddplab.launch(endless, steps=3)
    run.assert_clean()
    assert run.outputs == ["1 2 3 end\n"] * 2 and run.results == [None, None]
    assert "ended the job after 3 steps" in run.notes[0]


def test_a_rank_that_never_reaches_the_limit_makes_the_run_inconclusive():
    def uneven(rank):
        model = DDP(nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters())
        with model.join():
            for _ in range(2 + 6 * rank):
                model(torch.randn(4, 2)).sum().backward()
                optimizer.step()

    run = ddplab.launch(uneven, steps=4, check=False)
    assert not run.findings and str(run).startswith("Inconclusive: the limit on steps ended rank 1")
