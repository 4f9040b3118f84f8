"""Rules for a mistake in a single operation, which is wrong whatever the other ranks do.

The operation was given a tensor that is not contiguous, or a tensor on the wrong device. Or the
operation was asynchronous, and the program never waited for it.
"""

import math

from ddplab._diagnose.evidence import (
    Evidence,
    Explanation,
    SiteTable,
    TimedFindings,
    first_on_each_line,
)
from ddplab._trace import words
from ddplab._trace.events import Frame, Misplaced
from ddplab._trace.findings import WRONG_DEVICE, Finding, Onset


def not_contiguous(evidence: Evidence) -> TimedFindings:
    """An in-place collective was given a view that skips memory, such as a column of a matrix."""
    trace = evidence.trace
    for time, call, calls in first_on_each_line(trace, lambda c: c.has_gaps, lambda *_: True):
        finding = Finding(
            "not-contiguous",
            f"{words.ranks(calls)} gave {call.name} a tensor with gaps{words.at_line(call.stack)}.",
            "pass `tensor.contiguous()`, and copy the result back if the original needs it.",
            SiteTable(trace).calls(calls).rows(),
            "A column or a strided slice skips memory. Gloo ignores that, and works on the "
            "elements that follow the first one: the wrong ones.",
            onset=Onset(*min(calls.items())),
        )
        yield time, finding


def unwaited(evidence: Evidence) -> TimedFindings:
    """The program never called `wait()` on the handle of an asynchronous call."""
    trace = evidence.trace

    def is_forgotten(rank: int, index: int) -> bool:
        if not (trace.ranks[rank].succeeded and math.isnan(trace.ranks[rank].waited[index])):
            return False
        where = trace.locate(rank, index)
        # Ignore a call that has no partner. A program may post an irecv for a message that turns
        # out not to be needed.
        return where is not None and len(trace.meeting(*where)) > 1

    for time, call, calls in first_on_each_line(trace, lambda c: c.needs_wait, is_forgotten):
        finding = Finding(
            "unwaited",
            f"{words.ranks(calls)} never waited for the asynchronous {call.name}"
            f"{words.at_line(call.stack)}.",
            "keep the handle, and call `.wait()` on it before you read or change the tensor.",
            SiteTable(trace).calls(calls).rows(),
            "Until then the tensor may hold the old values, the new ones, or a mixture.",
            onset=Onset(*min(calls.items())),
        )
        yield time, finding


# Tensors on the wrong device


_SIMULATED = "The GPUs were pretended: ddplab tracked where each tensor would be."


def wrong_device(evidence: Evidence) -> TimedFindings:
    """A rank on simulated GPUs used a tensor on a device that real CUDA or NCCL would reject."""
    trace = evidence.trace
    facts = {r: fact for r, state in enumerate(trace.ranks) for fact in state.all(Misplaced)}
    for ranks in words.group_by(facts, lambda r: (facts[r].stack, facts[r].made)).values():
        fact = facts[ranks[0]]
        what, why, fix = _wrong_device_text(fact)
        message = f"{words.ranks(ranks)} {what}{words.at_line(fact.stack)}."
        sites = SiteTable(trace).place(ranks, fact.stack, f"refused in {fact.op}")
        if fact.made:
            thing = "model" if fact.op == "DistributedDataParallel" else "CPU tensor"
            message += f" The {thing} comes from {_origin(fact.made[0])}."
            sites.place(ranks, fact.made, "made it on the CPU")
        time = min(trace.ranks[rank].failed_at or 0.0 for rank in ranks)
        yield time, Finding(WRONG_DEVICE, message, fix, sites.rows(), f"{why} {_SIMULATED}")


def _origin(made: Frame) -> str:
    return f"line {made.line}" + (f", in {made.function}()" if made.function.isidentifier() else "")


def _wrong_device_text(fact: Misplaced) -> Explanation:
    if fact.op == "DistributedDataParallel":
        return (
            "wrapped a model in DDP with a parameter still on the CPU",
            "DDP moves a batch to the GPU, but never the model.",
            "call `model.to(device)` before you wrap it, and after you add its last layer.",
        )
    if fact.how == "nccl":
        return (
            f"gave a CPU tensor to NCCL's {fact.op}",
            "NCCL takes GPU tensors only. Older versions of PyTorch say "
            '"Tensors must be CUDA and dense" here. gloo takes both kinds, and so hides this.',
            "move the tensor with `.to(device)` first, or send it through a gloo group.",
        )
    if fact.how == "two GPUs":
        return (
            f"mixed tensors of two GPUs in {fact.op}",
            '"cuda" means GPU 0 until `set_device` is called, and a tensor that was saved or '
            "gathered as an object comes back on the GPU that it left.",
            "call `torch.cuda.set_device(local_rank)` first, and write no GPU's number by hand. "
            "Load with `map_location`, and move tensors to the CPU before you gather objects.",
        )
    if fact.how == "lengths":
        return (
            "gave pack_padded_sequence its lengths on the GPU",
            "The CPU lays out the packed batch, so it needs the lengths itself.",
            "pass `lengths.cpu()`.",
        )
    if fact.how == "generator":
        return (
            f"gave {fact.op} a generator of another device",
            "A generator draws numbers only on the device for which it was made.",
            "make it with `torch.Generator(device)`, or draw on its device and move the result.",
        )
    if fact.how == "numpy":
        return (
            "handed a GPU tensor to NumPy",
            "NumPy, and what is built on it such as scikit-learn, reads only the CPU's memory.",
            "write `tensor.detach().cpu().numpy()`.",
        )
    if fact.how == "indices":
        return (
            "indexed a CPU tensor with a GPU tensor",
            "A GPU tensor may have its indices on the CPU, but not the other way round.",
            "move the tensor to the GPU, or the indices to the CPU with `.cpu()`.",
        )
    return (
        f"mixed CPU and GPU tensors in {fact.op}",
        "An operation runs on one device, and PyTorch moves no tensor by itself.",
        "make that tensor with `device=`, or move it with `x = x.to(device)`. A tensor that a "
        "module keeps follows the module only as a parameter or through `register_buffer`.",
    )
