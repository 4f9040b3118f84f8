"""The ranks' copies of a DDP model have drifted apart."""

from ddplab._diagnose.evidence import Dated, Evidence
from ddplab._diagnose.sites import Sites
from ddplab._diagnose.steps import aligned_steps
from ddplab._trace import words
from ddplab._trace.events import Step
from ddplab._trace.findings import Finding

NAME, LESSON, IS_SILENT = "replicas-diverged", "11", True


def find(evidence: Evidence) -> Dated:
    trace = evidence.trace
    for aligned in aligned_steps(trace):
        equal_at = 0
        for steps in aligned:
            first = next(iter(steps.values()))
            odd = [rank for rank, step in steps.items() if step.parameters != first.parameters]
            if not odd:
                equal_at = first.number
                continue
            theirs = steps[odd[0]].parameters
            names = [name for name, value in first.parameters.items() if theirs.get(name) != value]
            which = f"`{names[0]}`" if names else "the parameters"
            which += f" and {len(names) - 1} more" * (len(names) > 1)
            message = f"the replicas differ after optimizer step {first.number}"
            message += f"{words.at_line(first.stack)}, in {which}."
            if 0 < equal_at < first.number - 1:
                message += f" At step {equal_at}, the last one checked, they were equal."
            sites = Sites(trace)
            for rank, step in steps.items():
                sites.place([rank], step.stack, "has other weights" if rank in odd else "stepped")
            why, fix = _reason(list(steps.values()))
            time = min(step.time for step in steps.values())
            yield time, Finding(NAME, message, fix, sites.rows(), why)
            break


def _reason(steps: list[Step]) -> tuple[str, str]:
    if any(not step.forwards for step in steps):
        return (
            "No forward pass went through the DDP wrapper, so the gradients were not averaged.",
            "train with `model(...)`, not `model.module(...)` or a method of the inner module.",
        )
    if any(not step.synced for step in steps):
        return (
            "Each backward pass of that step ran under no_sync(), so nothing was averaged.",
            "run the last forward and backward before each step outside `no_sync()`.",
        )
    if len({step.settings for step in steps}) > 1:
        return (
            "The optimizers' settings, such as the learning rate, differ between ranks.",
            "step the scheduler on every rank, and with the same metric: all_reduce it first.",
        )
    return (
        "Gradients were averaged, so something else differs: weights or optimizer state loaded on "
        "one rank, gradients changed after backward(), or a parameter added after wrapping.",
        "make every change to the model and the optimizer on every rank, and wrap the model last.",
    )
