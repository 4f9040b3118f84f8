"""A tensor that would have been on the wrong device. Only a run with pretend GPUs can tell."""

from ddplab._diagnose.evidence import Dated, Evidence, Text
from ddplab._diagnose.sites import Sites
from ddplab._trace import words
from ddplab._trace.events import Frame, Misplaced
from ddplab._trace.findings import Finding

NAME, LESSON, IS_SILENT = "wrong-device", "08", False

_PRETENCE = "The GPUs were pretended: ddplab tracked where each tensor would be."


def find(evidence: Evidence) -> Dated:
    trace = evidence.trace
    facts = {r: fact for r, state in enumerate(trace.ranks) for fact in state.all(Misplaced)}
    for ranks in words.group_by(facts, lambda r: (facts[r].stack, facts[r].made)).values():
        fact = facts[ranks[0]]
        what, why, fix = _text(fact)
        message = f"{words.ranks(ranks)} {what}{words.at_line(fact.stack)}."
        sites = Sites(trace).place(ranks, fact.stack, f"refused in {fact.op}")
        if fact.made:
            thing = "model" if fact.op == "DistributedDataParallel" else "CPU tensor"
            message += f" The {thing} comes from {_origin(fact.made[0])}."
            sites.place(ranks, fact.made, "made it on the CPU")
        time = min(trace.ranks[rank].failed_at or 0.0 for rank in ranks)
        yield time, Finding(NAME, message, fix, sites.rows(), f"{why} {_PRETENCE}")


def _origin(made: Frame) -> str:
    return f"line {made.line}" + (f", in {made.function}()" if made.function.isidentifier() else "")


def _text(fact: Misplaced) -> Text:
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
