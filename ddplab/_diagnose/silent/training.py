"""Replicas that drift apart, and ranks that all train on the same batches."""

import bisect

from ddplab._diagnose.silent.calls import Dated
from ddplab._diagnose.sites import Sites
from ddplab._trace import words
from ddplab._trace.events import Step
from ddplab._trace.findings import Finding
from ddplab._trace.trace import Stream, Trace

Aligned = list[dict[int, Step]]  # for each step that several ranks wrote down, theirs


def _models(trace: Trace) -> list[Aligned]:
    """Steps are lined up by the collective before them. Under Join, their numbers differ."""
    models: dict[object, dict[tuple[int, int], dict[int, Step]]] = {}
    for rank, state in enumerate(trace.ranks):
        for step in state.all(Step):
            sequence = trace.sequence(Stream("collectives", step.group), rank)
            when = bisect.bisect_left(sequence, step.calls), step.place
            models.setdefault((step.group, step.model), {}).setdefault(when, {})[rank] = step
    return [[m[when] for when in sorted(m) if len(m[when]) > 1] for m in models.values()]


def replicas_diverged(trace: Trace) -> Dated:
    for aligned in _models(trace):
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
            yield time, Finding("replicas-diverged", message, fix, sites.rows(), why)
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


def same_data(trace: Trace) -> Dated:
    for aligned in _models(trace):
        everywhere = set.intersection(*map(set, aligned)) if aligned else set()

        def batches(rank: int, aligned: Aligned = aligned) -> tuple[int | None, ...]:
            return tuple(steps[rank].batch for steps in aligned)

        for seen, ranks in words.group_by(everywhere, batches).items():
            if len(ranks) < 2 or None in seen:
                continue
            # One fixed input, such as a whole graph, may go with other targets on each rank.
            gradients = {aligned[0][rank].gradient for rank in ranks}
            if len(set(seen)) == 1 and (len(gradients) > 1 or None in gradients):
                continue
            first = aligned[0][ranks[0]]
            finding = Finding(
                "same-data",
                f"{words.ranks(ranks)} trained on identical batches{words.at_line(first.forward)}, "
                f"in each step that was checked ({len(seen)}).",
                "give each rank its own shard, with `DistributedSampler` or a sharded stream. "
                "If the data are random, seed each rank differently.",
                Sites(trace).place(ranks, first.forward, "got the same batch").rows(),
                "The average of equal gradients is that gradient: the other ranks add nothing.",
            )
            yield first.time, finding
            break
