"""Shows where a wrong result came from.

Each rank records what it put into its collectives. Suppose that a job prints 16.1636, and that just
before, three ranks put 6.2319, 4.9105 and 5.0212 into an all_reduce. Their sum is the printed
number, so we can name that all_reduce. If one process prints 6.2319, the largest of the three, then
the arithmetic also shows the mistake: the ranks took a sum where they needed a maximum.

We state only what such arithmetic shows. If no formula fits, the finding has the facts and no fix.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from ddplab._compare.records import Reduction
from ddplab._compare.verdict.evaluations import Coverage
from ddplab._compare.verdict.numbers import RETURNED, Number
from ddplab._compare.verdict.runs import RunPair
from ddplab._trace import words
from ddplab._trace.findings import KIND, Finding, Site

_RECENT = 24  # A number is traced to one of this many collectives before it.
_COMBINE: dict[str, Callable[[Sequence[float]], float]] = {
    "SUM": math.fsum,
    "AVG": fmean,
    "MAX": max,
    "MIN": min,
}
_MOST_SITES = 4


class _Element(NamedTuple):
    """One element of the tensor of one collective."""

    reduction: Reduction
    inputs: list[float]  # Each rank of the group put in one of these.
    own: float  # The rank that reported the number put this in.

    @property
    def op(self) -> str:
        return self.reduction.op or "SUM"  # After a gather, the job most often adds the parts up.

    @property
    def result(self) -> float:
        return _COMBINE[self.op](self.inputs)

    def __str__(self) -> str:
        return f"{_call(self.reduction)}{words.at_line(self.reduction.stack)}"

    @property
    def listed(self) -> str:
        return words.first_few([f"{value:.6g}" for value in self.inputs], 8)


class Source(NamedTuple):
    """A formula that gives a number: `scale * element.result / divisor`."""

    element: _Element
    scale: int  # This is 100 for a percentage, and otherwise 1.
    divisor: "float | _Element"

    @property
    def is_direct(self) -> bool:
        return not isinstance(self.divisor, _Element)

    @property
    def is_plausible(self) -> bool:
        """A divisor is a count, or covers the same forward passes as the sum that it divides.

        Among the losses of 24 steps, the ratio of some two would match many a number by chance.
        """
        if not isinstance(self.divisor, _Element) or float(self.divisor.result).is_integer():
            return True
        return self.divisor.reduction.forwards == self.element.reduction.forwards

    def apply(self, value: float) -> float:
        divisor = self.divisor.result if isinstance(self.divisor, _Element) else self.divisor
        return self.scale * value / divisor if divisor else math.nan


def source_of(pair: RunPair, number: Number, totals: Sequence[int] = ()) -> Source | None:
    """The collective whose result gives this number. `totals` are further divisors to try."""
    elements = _elements(pair, number)
    # A number with few digits could match a formula by chance, so it must match a simple one.
    divisors: list[list[float | _Element]] = [[1]]
    if number.digits >= 3:
        divisors.append([pair.world_size])
    if number.digits >= 3.5:
        divisors.append([*elements, *totals])
    for some in divisors:
        for element in elements:
            scales = (1,) if some == [1] and number.digits < 3 else (1, 100)
            for source in (Source(element, scale, divisor) for divisor in some for scale in scales):
                value = source.apply(element.result)
                is_exact = value == number.scalar and value > 1
                if number.shows(value) and (number.digits >= 3 or is_exact) and source.is_plausible:
                    return source
    return None


def comes_from_a_collective(pair: RunPair, number: Number) -> bool:
    """Whether the number follows from a collective's result, or is a broadcast value."""
    source = source_of(pair, number)
    recent = (one for one in _recent_reductions(pair, number) if one.name == "broadcast")
    sent = (v for one in recent for ids in pair.reductions for v in ids.get(one.id, one).values)
    return bool(source) or (number.digits >= 3 and any(map(number.shows, sent)))


def _recent_reductions(pair: RunPair, number: Number) -> list[Reduction]:
    """The collectives before a number, the latest first."""
    end = number.output.reductions
    return pair.distributed.records[number.rank].reductions[max(end - _RECENT, 0) : end][::-1]


def _elements(pair: RunPair, number: Number) -> list[_Element]:
    found = []
    for reduction in _recent_reductions(pair, number):
        every = [by_id[reduction.id].values for by_id in pair.reductions if reduction.id in by_id]
        is_combined = reduction.op in (*_COMBINE, "") and reduction.name != "broadcast"
        if is_combined and len(every) > 1 and len(set(map(len, every))) == 1:
            columns = zip(zip(*every, strict=True), reduction.values, strict=True)
            finite = (pair for pair in columns if math.isfinite(sum(pair[0])))
            found += [_Element(reduction, list(inputs), own) for inputs, own in finite]
    return found


@dataclass
class _Explanation:
    evidence: list[str] = field(default_factory=list)
    calls: list[Reduction] = field(default_factory=list)
    fix: str = ""

    def add(self, fact: str, fix: str = "") -> None:
        self.evidence.append(fact)
        self.fix = self.fix or fix


def wrong_result(
    pair: RunPair,
    on_all_ranks: list[Number],
    number: Number,
    reference: Number,
    difference: str,
    latest: list[Coverage],
) -> Finding:
    """The finding for a result that differs. `latest` holds the evaluations just before it."""
    output, found = number.output, _Explanation()
    where = f"on rank {number.rank} of {pair.world_size}" if number.rank else pair.on_ranks
    if number.is_words:
        values = f"{number} is not the same {where} as on one process"
        found.add(_upper_first(contrast(number, reference)))
    elif number.text:
        values = f"{number} is {_short(number)} {where} and {_short(reference)} on one process"
        found.add(_upper_first(contrast(number, reference)))
    else:
        values = f"{where}, the {difference} as on one process"
    if len({_short(one) for one in on_all_ranks}) > 1:
        listed = words.first_few([f"{_short(one)} on rank {one.rank}" for one in on_all_ranks], 8)
        found.add(f"The ranks report different values: {listed}.")

    _trace_the_number(pair, number, reference, latest, found)
    # If rank 0 had all the samples of one evaluation but not of another, only the latter matters.
    shared = [one for one in latest if one.by_rank[0] != one.expected] or latest
    for coverage in [one for one in shared if one.is_wrong][-2:]:
        found.add(str(coverage))

    is_replayed = output.steps <= pair.replayed_steps
    agrees = pair.steps_compared and is_replayed and not pair.has_trained_differently
    lead = "training agrees, but " if agrees else ""
    why = "The gradients before this point were not compared, so the training may differ too."
    verb = {"": "printed", RETURNED: "returned"}.get(output.destination, "reported")
    sites = [Site([number.rank], None, list(output.stack), verb)]
    calls = list({call.stack: call for call in found.calls}.values())[:_MOST_SITES]
    every_rank = list(range(pair.world_size))
    sites += [Site(every_rank, one.name, list(one.stack), f"called {one.name}") for one in calls]
    return Finding(
        KIND,
        f"{lead}{values}{words.at_line(output.stack) if number.name else ''}.",
        found.fix,
        sites,
        "" if is_replayed else why,
        stage="output",
        step=pair.step_number(output.steps),
        evidence=found.evidence,
    )


def _trace_the_number(
    pair: RunPair, number: Number, reference: Number, latest: list[Coverage], found: _Explanation
) -> None:
    """Add the facts about the collective that produced the number, or about the lack of one."""
    start = min((one.evaluation.first_forward for one in latest), default=0)
    since = [one for one in _recent_reductions(pair, number) if one.forwards >= start]
    if shared := next((one for one in since if one.has_one_output), None):
        found.calls.append(shared)
        found.add(
            f"In {shared.name}{words.at_line(shared.stack)}, every entry of the output list is the "
            "same tensor. So all entries end up with the data of one rank.",
            "make a new tensor for each rank: `[torch.empty_like(x) for _ in range(world_size)]`.",
        )
        return
    totals = [total for one in latest for total in (one.expected, sum(one.by_rank))]
    if source := source_of(pair, number, totals):
        found.calls.append(source.element.reduction)
        found.add(_describe(source))
        for fact, fix in _mistakes(pair, source, number, reference, latest):
            found.add(fact, fix)
            break
        return
    if number.digits >= 3:
        for element in _elements(pair, number):
            if any(number.shows(scale * element.own) for scale in (1, 100)):
                found.calls.append(element.reduction)
                found.add(
                    f"It is rank {number.rank}'s own input to {element}, and not the result of "
                    f"that call. The ranks put in {element.listed}.",
                    "report the result of that call, once the call has finished.",
                )
                return
    if since:
        found.calls += reversed(since)
        # One line may make several calls, as all_gather_object does. The last one has the data.
        by_line = {call.stack: call for call in found.calls}.values()
        names = list({f"{_call(call)}{words.at_line(call.stack)}": None for call in by_line})
        found.add(
            f"Before reporting it, the ranks called {words.first_few(names, _MOST_SITES)}. ddplab "
            "could not tell whether the result comes from there."
        )
    elif pair.exchanges_by_file:
        where = words.at_line(min(pair.exchanges_by_file, key=str).stack)
        found.add(
            f"Every rank wrote a file{where}, and the job read such files again. ddplab could not "
            "tell whether the result comes from there."
        )
    elif latest and 0 < latest[-1].by_rank[number.rank] < latest[-1].expected:
        fix = (
            "all_reduce the sums and the counts, and divide afterwards. For a metric that is no "
            "mean, such as AUROC, gather the scores and the labels instead."
        )
        if not all(latest[-1].by_rank):  # A collective at that place would hang.
            fix = (
                "not every rank evaluates, so give this rank all the samples. For example, use no "
                "`DistributedSampler` for the evaluation."
            )
        found.add(
            f"It is rank {number.rank}'s own value. That rank evaluated "
            f"{latest[-1].by_rank[number.rank]:,} of the {latest[-1].expected:,} samples, and "
            "called no reduction or gather between the evaluation and this line.",
            fix,
        )
    elif not number.output.reductions:
        found.add(f"Rank {number.rank} called no reduction or gather before this line.")


def _describe(source: Source) -> str:
    element, divisor = source.element, source.divisor
    result = f"the {'result of' if element.reduction.op else 'sum of the parts from'} {element}"
    if isinstance(divisor, _Element):
        result += f", divided by {divisor.result:.6g}"
    elif divisor != 1:
        result += f", divided by {divisor:,}"
    fact = f"It equals {result}{', as a percentage' if source.scale != 1 else ''}."
    fact += f" The ranks put in {element.listed}."
    if isinstance(divisor, _Element):
        fact += f" For the divisor, they put in {divisor.listed}."
    return fact


def _mistakes(
    pair: RunPair, source: Source, number: Number, reference: Number, latest: list[Coverage]
) -> Iterator[tuple[str, str]]:
    """Each fact that explains how one process's value follows from the ranks' inputs, and a fix."""
    element, size = source.element, len(source.element.inputs)
    if reference.digits < 3 and not reference.is_whole:
        return
    if len(set(element.inputs)) > 1:
        for op, noun in (("MAX", "maximum"), ("MIN", "minimum"), ("SUM", "sum")):
            value = source._replace(divisor=1).apply(_COMBINE[op](element.inputs))
            if op != element.op and reference.shows(value):
                yield (
                    f"The value on one process is the {noun} of those inputs.",
                    f"reduce this value with `dist.ReduceOp.{op}`.",
                )
    if reference.shows(source.apply(element.result) / size):
        yield (
            f"It is {size} times the value on one process, and there are {size} ranks.",
            "divide this sum by the number of ranks.",
        )
    if reference.shows(source.apply(element.result) * size):
        yield f"The value on one process is {size} times as large, and there are {size} ranks.", ""
    is_a_mean = source.is_direct and number.shows(source.scale * fmean(element.inputs))
    for counts in (one.by_rank for one in latest if is_a_mean and len(one.by_rank) == size):
        if len(set(counts)) > 1 and reference.shows(source.scale * fmean(element.inputs, counts)):
            yield (
                "It is a mean of means. The ranks evaluated "
                f"{words.first_few(list(map(str, counts)), 8)} samples, and weighting their inputs "
                "by those counts gives the value on one process.",
                "all_reduce the sum and the count, and divide afterwards.",
            )


def contrast(number: Number, reference: Number | None) -> str:
    """Quote both runs: "rank 0 printed `acc 0.4`, and one process printed `acc 0.5`."."""
    distributed = f"rank {number.rank} {_quote(number)}"
    return (
        f"{distributed}, and one process {_quote(reference)}." if reference else f"{distributed}."
    )


def _quote(number: Number) -> str:
    destination = number.output.destination
    if destination == RETURNED:
        return f"returned {_short(number)} as {number}"
    return (
        f"wrote `{_line(number)}` to {destination}" if destination else f"printed `{_line(number)}`"
    )


def _upper_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def _line(number: Number) -> str:
    """The number's line. A long line is cut down to the part around the number."""
    text = " ".join(number.output.text.replace("`", "'").split())
    start = max(text.find(number.text) - 60, 0) if len(text) > 120 else 0
    return "..." * (start > 0) + text[start : start + 120] + "..." * (start + 120 < len(text))


def _short(number: Number) -> str:
    if number.text and (len(number.text) <= 9 or number.is_whole):
        return number.text
    return "an object" if math.isnan(number.scalar) else f"{number.scalar:.7g}"


def _call(reduction: Reduction) -> str:
    return f"{reduction.name}({reduction.op})" if reduction.op else reduction.name
