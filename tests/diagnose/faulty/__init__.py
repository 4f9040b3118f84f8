"""Faulty programs for real ranks. The line to blame ends in `# blame`."""

import torch
import torch.distributed as dist

CASES = []


def case(kind, status="hung", ranks=2, says=""):
    def note(program):
        CASES.append((program, ranks, kind, status, says))
        return program

    return note


def one(size=1):
    return torch.ones(size)


def average(value):
    dist.all_reduce(value)
    return value / dist.get_world_size()
