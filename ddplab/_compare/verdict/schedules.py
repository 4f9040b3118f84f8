"""Checks the learning rate schedule of a job whose one-process batch ddplab has enlarged.

Take 96 samples and a batch size of 8. An epoch has 6 steps on two ranks, and 12 on one process. We
give the reference run batches of 16, so that it takes 6 steps too. But a job may compute the length
of its schedule from its own batch size, and that number does not know about our change:

    steps in an epoch                     ranks   reference   the ranks are
    96 // (batch_size * world_size)       6       12          right, but the rates differ
    96 // batch_size                      12      12          wrong, but the rates agree

So in both cases the driver runs the job on one process as it is written, with batches of 8. The
functions here compare the ranks' rates with the rates of that run.
"""

import math

from ddplab._compare.records import RankRecord
from ddplab._compare.verdict import messages
from ddplab._compare.verdict.runs import RunPair
from ddplab._trace.findings import Finding


def may_go_by_samples(pair: RunPair) -> bool:
    """Whether the rates differ, and our larger batch may be the reason.

    Another setting that differs from the first step on, such as the weight decay, is no schedule.
    """
    reference = pair.reference.rank0
    differing = [step.difference.settings for step in reference.steps if step.difference]
    has_other_rates = any(name.startswith("lr") for names in differing for name in names)
    is_set_up_alike = all(name.startswith("lr") for names in differing[:1] for name in names)
    return reference.batch_scale > 1 and has_other_rates and is_set_up_alike


def goes_by_samples(pair: RunPair, as_written: RankRecord) -> bool:
    """Whether the ranks have the same rate as one process, after the same share of the training.

    The runs round the lengths of their schedules differently, so a rate may be one step off.
    """
    rates, own = _rates(pair.distributed.rank0), _rates(as_written)
    pace, scale = len(own) / len(rates), pair.reference.rank0.batch_scale

    def fits(step: int, factor: float) -> bool:
        near = own[max(int((step - 1) * pace), 0) : math.ceil((step + 2) * pace)]
        return 0.99 * min(near) <= rates[step] / factor <= 1.01 * max(near)

    factors = 1, scale, math.sqrt(scale)
    return pace > 1 and any(all(fits(n, factor) for n in range(len(rates))) for factor in factors)


def may_outlast_the_job(pair: RunPair) -> bool:
    """Whether the learning rate is still falling, step by step, when the job ends.

    Only a run with the job's own batch size can show that the schedule was meant to end.
    """
    rates = _rates(pair.distributed.rank0)
    is_falling = len(rates) > 2 and rates[-3] > rates[-2] > rates[-1]
    return is_falling and not _has_ended(rates) and pair.reference.rank0.batch_scale > 1


def check_schedule(pair: RunPair, as_written: RankRecord) -> Finding | None:
    rates, own = _rates(pair.distributed.rank0), _rates(as_written)
    if len(own) <= len(rates) or not _has_ended(own):
        return None
    # The rates may be scaled with the world size, so we compare the shapes of the schedules.
    factor = rates[-1] / own[len(rates) - 1] if own[len(rates) - 1] else math.nan
    pairs = zip(rates, own, strict=False)
    is_same = all(math.isclose(a, factor * b, rel_tol=1e-6) for a, b in pairs)
    return messages.schedule(pair, as_written) if is_same else None


def _rates(record: RankRecord) -> list[float]:
    return list({step.number: step.rate for step in record.steps}.values())


def _has_ended(rates: list[float]) -> bool:
    """Whether a falling schedule is within two steps of its end.

    A linear schedule is then about to reach zero. A cosine levels off: its last drop is a third or
    three fifths of the drop before, whereas an exponential decay's drops shrink only slowly.
    """
    before, last = rates[-3] - rates[-2], rates[-2] - rates[-1]
    return before > 0 and (rates[-1] <= 2.01 * last or last <= 0.72 * before)
