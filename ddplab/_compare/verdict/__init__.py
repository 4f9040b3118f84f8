"""From the runs' accounts to a verdict. It needs no torch, and asks its caller for further runs."""

from dataclasses import dataclass

from ddplab._compare.verdict import outputs, samples, training
from ddplab._compare.verdict.runs import Follow, Inconclusive, Pair, Side
from ddplab._trace import words
from ddplab._trace.findings import Comparison, Finding, Verdict


@dataclass
class Conclusion:
    comparison: Comparison
    finding: Finding | None
    checked: str
    notes: list[str]
    blames_the_seed: bool = False  # The ranks may simply have drawn different data.


def conclude(ranks: Side, follow: Follow) -> Conclusion:
    pair, finding, reason = None, None, ""
    try:
        pair = Pair.lined_up(ranks, follow)
        finding = training.first_difference(pair) or outputs.first_difference(pair)
        if not (finding or pair.steps_compared or pair.numbers_compared):
            raise Inconclusive(pair.why_nothing_was_compared())
    except Inconclusive as error:
        reason = str(error)
    if pair is None:
        return Conclusion(Comparison("inconclusive", reason), None, "", [])
    verdict: Verdict = "differs" if finding else "inconclusive" if reason else "agrees"
    comparison = Comparison(verdict, reason, training.points(pair), pair.tolerance.lasting)
    is_unseeded = not any(account.is_seeded for account in ranks.accounts)
    blames_the_seed = verdict != "agrees" and is_unseeded and samples.has_strangers(pair)
    notes = [*_adjustments(pair, is_unseeded), *pair.notes]
    return Conclusion(comparison, finding, _checked(pair), notes, blames_the_seed)


def _checked(pair: Pair) -> str:
    parts, total = [], pair.ranks.first.iterations
    if pair.steps_compared:
        some = "" if pair.steps_compared == total else f"{pair.steps_compared:,} of "
        parts.append(f"the gradients and updates of {some}{words.plural(total, 'step')}")
    if pair.numbers_compared:
        parts.append(f"{words.plural(pair.numbers_compared, 'number')} printed or returned")
    return ", and ".join(parts)


def _adjustments(pair: Pair, is_unseeded: bool) -> list[str]:
    every = (what for a in [*pair.ranks.accounts, pair.alone.first] for what in a.adjusted)
    made = list(dict.fromkeys(every))
    if is_unseeded and pair.alone.first.count:
        made.insert(0, "gave one process rank 0's seed, since the job sets none")
    return [f"to compare, ddplab {'; '.join(made)}."] if made else []
