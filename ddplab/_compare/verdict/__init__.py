"""Turns the records of finished runs into a verdict: "agrees", "differs" or "inconclusive".

Nothing in this package imports torch or starts a process. `driver.py` makes the runs, and calls
these modules between them:

    runs.py        the two runs under comparison, and how far they may differ by rounding
    batches.py     joins the ranks' batches into the batches for the reference run
    training.py    finds the first optimizer step that differs, and the reason
    samples.py     decides what it means if the two runs trained on different samples
    order.py       decides whether it was fair to give one process the ranks' order of samples
    randomness.py  decides whether random numbers can explain a step that differs
    schedules.py   checks a learning rate schedule against the job as it is written
    messages.py    the text of the findings about training
    numbers.py     finds the numbers in the job's outputs, and matches them between two runs
    evaluations.py what the runs evaluated, and whether the ranks missed or repeated samples
    expected.py    recognises numbers that have to differ, such as the length of a loader
    results.py     decides which of those numbers are results, and whether the results agree
    evidence.py    shows where a wrong result came from

This file holds the last step, which sums up what those modules found.
"""

from dataclasses import dataclass

from ddplab._compare.verdict import order, randomness, samples, training
from ddplab._compare.verdict.runs import RunPair
from ddplab._trace import words
from ddplab._trace.findings import Comparison, Finding, Verdict


@dataclass
class Conclusion:
    comparison: Comparison
    finding: Finding | None
    checked: str  # This text completes the sentence "2 ranks agree with one process in ...".
    notes: list[str]
    # The job sets no seed, so the runs may differ only because each rank generated other data.
    may_need_one_seed: bool = False


def inconclusive(reason: str) -> Conclusion:
    """The conclusion for a comparison that ended before there were two runs to compare."""
    return Conclusion(Comparison("inconclusive", reason), None, "", [])


def conclude(pair: RunPair, finding: Finding | None, why_inconclusive: str = "") -> Conclusion:
    """Sum up the checks. The runs agree only if some step or result was really compared."""
    # Each of these looks for a mistake that one of our own adjustments would hide.
    doubts = (
        *(randomness.repeated_draws, _other_start, _unchecked_samples, _other_mode),
        *(randomness.unseen_generator, order.why_unfair),
    )
    why_inconclusive = why_inconclusive or next(filter(None, (ask(pair) for ask in doubts)), "")
    reason = "" if finding else why_inconclusive
    if not (finding or reason or pair.steps_compared or pair.results_compared):
        reason = _why_nothing_was_compared(pair)
    if not (finding or reason) and pair.has_trained_differently:
        reason = _only_our_own_doing(pair)
    verdict: Verdict = "differs" if finding else "inconclusive" if reason else "agrees"
    points = training.chart_points(pair)
    comparison = Comparison(verdict, reason, points, pair.thresholds.lasting_gap)
    is_unseeded = not any(record.is_seeded for record in pair.distributed.records)
    may_need_one_seed = verdict != "agrees" and is_unseeded and samples.may_have_other_data(pair)
    notes = [*_adjustment_notes(pair, is_unseeded), *randomness.dropout_notes(pair), *pair.notes]
    if finding and why_inconclusive:
        notes.append(f"the training could not be compared in full: {why_inconclusive}")
    return Conclusion(comparison, finding, _what_was_compared(pair), notes, may_need_one_seed)


def _only_our_own_doing(pair: RunPair) -> str:
    """One rank's evaluation of weights that we copied is bound to agree, and so proves nothing."""
    if sum(bool(record.evaluations) for record in pair.distributed.records) > 1:
        return ""
    return (
        "some training steps use random numbers that ddplab cannot repeat on one process, and the "
        "ranks share no evaluation that could be checked instead. Switch that randomness off, or "
        "check that the ranks are meant to draw different numbers there."
    )


def _other_start(pair: RunPair) -> str:
    """Copying the ranks' starting weights is fair only if chance made those weights different."""
    if not (start := pair.reference.rank0.unexplained_start):
        return ""
    return (
        f"when the optimizer is created{words.at_line(start[1])}, a parameter of shape "
        f"{list(start[0])} has other values {pair.on_ranks} than on one process, although the "
        "default random generators are in the same state. ddplab copied the ranks' values in order "
        "to compare the rest. If they come from data, initialise them from all ranks' data. If "
        "they come from a generator of your own, give it a fixed seed."
    )


def _unchecked_samples(pair: RunPair) -> str:
    reference = pair.reference.rank0
    if not reference.unchecked_loaders:
        return ""
    stack, _ = reference.loaders[min(reference.unchecked_loaders)]
    return (
        f"the DataLoader{words.at_line(stack)} gives random samples, so ddplab gave the "
        "one-process run the ranks' batches. But it could not confirm that the ranks together read "
        "the same data as one process: no part of the samples, such as the labels, had the same "
        "values in both runs. Switch the loader's randomness off, and compare again."
    )


def _other_mode(pair: RunPair) -> str:
    """Switching dropout off is fair only if both runs would have used it in the same places."""
    if not any(record.has_dropout for record in pair.all_records):
        return ""
    for rank, record in enumerate(pair.distributed.records):
        for site, modes in record.modes.items():
            if (expected := pair.reference.rank0.modes.get(site, modes)) != modes:
                return (
                    f"rank {rank} calls the model{words.at_line(site.stack)} {_in_modes(modes)}, "
                    f"but one process calls it {_in_modes(expected)}. The mode decides whether "
                    "dropout is on. ddplab switched dropout off in both runs, so it could not "
                    "measure the effect. Call `model.train()` and `model.eval()` on every rank."
                )
    return ""


def _in_modes(modes: set[bool]) -> str:
    if len(modes) > 1:
        return "in training mode at some times and in evaluation mode at others"
    return "in training mode" if True in modes else "in evaluation mode"


def _why_nothing_was_compared(pair: RunPair) -> str:
    has_stepped = pair.distributed.rank0.step_calls > 0
    steps = "no step could be compared" if has_stepped else "no optimizer stepped"
    return (
        f"{steps}, and the job reported no result to compare. Print the number that you care "
        "about, after an evaluation or a reduction."
    )


def _what_was_compared(pair: RunPair) -> str:
    parts, total = [], pair.distributed.rank0.last_step_number
    if pair.steps_compared:
        some = "" if pair.steps_compared == total else f"{pair.steps_compared:,} of "
        parts.append(f"the gradients and updates of {some}{words.plural(total, 'step')}")
    if pair.results_compared:
        parts.append(words.first_few(pair.results_compared, 3))
        if total and not pair.steps_compared:
            parts[-1] += ". The training itself was not compared"
        elif pair.has_trained_differently:
            parts[-1] += ". The other steps could not be compared"
    return ", and in ".join(parts)


def _adjustment_notes(pair: RunPair, is_unseeded: bool) -> list[str]:
    made = list(dict.fromkeys(what for record in pair.all_records for what in record.adjustments))
    if is_unseeded and pair.reference.rank0.step_calls:
        made.insert(0, "gave the one-process run rank 0's seed, since the job sets none")
    if any(step.randomness.was_replayed for step in pair.reference.rank0.steps):
        made.append("gave the one-process run the random numbers that the ranks drew in training")
    if pair.alignment.takes_schedule:
        made.append(
            "gave the one-process run the ranks' learning rate schedule, which matches the "
            "schedule of one process after the same number of samples"
        )
    if pair.alignment.copies_buffers:
        made.append("gave the one-process run rank 0's buffers after each step")
    return [f"to make the runs comparable, ddplab {'; '.join(made)}."] if made else []
