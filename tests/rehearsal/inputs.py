"""Moves an exercise's inputs to the simulated GPU. Ranks import this, so it needs only torch."""

import pickle

import torch
from torch.nn.modules import module
from torch.utils._pytree import tree_map_only


class OnTheGpu:
    """Unpickling this gives the arguments that it holds, with their tensors on the GPU."""

    def __init__(self, data, with_models):
        self.args = data, with_models

    def __reduce__(self):
        return moved, self.args


def moved(data, with_models):
    if with_models:  # Put every model that the exercise makes on the GPU, as `.cuda()` would.
        module.register_module_buffer_registration_hook(lambda _, name, buffer: buffer.cuda())
        module.register_module_parameter_registration_hook(_to_the_gpu)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cuda(), pickle.loads(data))


def _to_the_gpu(owner, name, parameter):
    parameter.data = parameter.data.cuda()
