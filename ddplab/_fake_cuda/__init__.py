"""Pretend GPUs. Everything runs on the CPU and on gloo, and we track where it would have been.

Your code and its libraries are told that there are GPUs, so they take the branches that they take
on a cluster. torch itself is told the truth, since it has to do the work.
"""

import os

import torch

from ddplab._fake_cuda import mode, nccl, queries, sync_batch_norm, tensors, wrappers
from ddplab._fake_cuda.marks import Marks
from ddplab._fake_cuda.mode import SimulatedGpus
from ddplab._fake_cuda.random_numbers import GpuGenerator
from ddplab._fake_cuda.refusals import Refusals
from ddplab._record.groups import Groups
from ddplab._record.sources import Sources


def simulate(count: int, sources: Sources, groups: Groups, *, refuses: bool) -> Marks:
    """From now on, this process seems to have `count` GPUs."""
    if torch.backends.cuda.is_built():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Real ones stay out of it.
    # Once it sees a GPU, transformers would download CUDA kernels to replace its layers with.
    os.environ["USE_HUB_KERNELS"] = "NO"
    marks = Marks(sources)
    refusals, generator = Refusals(marks, sources, is_on=refuses), GpuGenerator(marks)
    generator.install()
    queries.install(count, marks, generator)
    tensors.install_constructors(marks)
    tensors.install_loading(marks)
    wrappers.install(marks, refusals, nccl.install(marks, refusals, groups))
    mode.install_mixed_precision()
    sync_batch_norm.install()
    SimulatedGpus(marks, refusals, generator).install()
    return marks
