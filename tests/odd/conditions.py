"""Conditions on which the ranks agree, and conditions on which they do not.

The data of a training loop holds one outlier on each of the `ranks`, at `step`. It is 500 where
all else is about 1, so a test of the batch or of the loss picks out just those ranks.
"""

from dataclasses import dataclass


@dataclass
class Condition:
    test: str  # An expression that does not communicate, and has no `or`.
    ranks: list  # If the ranks disagree, the ranks on which the test is true.
    lead: str = ""  # A statement that must come first.


def rank_test(dice, ranks):
    if len(ranks) == 1:
        return dice.pick(f"rank == {ranks[0]}", f"dist.get_rank() == {ranks[0]}")
    if len(ranks) == dice.size - 1:
        (other,) = set(range(dice.size)) - set(ranks)
        return f"rank != {other}"
    return f"rank in {ranks}"


def data_test(dice, after_loss):
    if after_loss:
        return dice.pick("x.max() > 100", "loss.item() > 20")
    return "x.max() > 100"


def by_rank(dice):
    ranks = dice.some_ranks()
    return Condition(rank_test(dice, ranks), ranks)


def divided(dice, ranks, step, after_loss):
    test = dice.pick(
        rank_test(dice, ranks),
        f"step == {step} and {rank_test(dice, ranks)}",
        f"{rank_test(dice, ranks)} and step >= {step}",
        data_test(dice, after_loss),
        data_test(dice, after_loss),
    )
    if dice.chance(0.25):
        return Condition("flag", ranks, lead=f"flag = {test}")
    return Condition(test, ranks)


def agreed(dice, ranks, step, after_loss):
    if dice.chance(0.5):
        return Condition("flag", ranks, lead=f"flag = on_any_rank({data_test(dice, after_loss)})")
    return Condition(dice.pick(f"step == {step}", "step % 2 == 1"), ranks)
