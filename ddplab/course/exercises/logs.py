"""An exercise on the watchdog's lines. They are samples in PyTorch's format, not a real job's."""

from collections.abc import Iterator

from ddplab.course.exercises.kinds import Case, Draw, Mistake, Solve, everywhere, otherwise

_LINE = (
    "[Rank {}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={}, OpType={}, "
    "NumelIn={}, NumelOut={}, Timeout(ms)=600000) ran for {} milliseconds before timing out."
)
_USUAL = (41, "ALLREDUCE", 2410)


def _logs(draw: Draw) -> Iterator[Case]:
    def case(size: int, odd: dict[int, tuple[int, str, int] | None], is_messy: bool) -> Case:
        calls = {rank: call for rank in range(size) if (call := odd.get(rank, _USUAL))}
        lines = [
            _LINE.format(rank, number, op, numel, numel, 600_000 + draw.randrange(99))
            for rank, (number, op, numel) in calls.items()
        ]
        if is_messy:
            chatter = [f"[Rank {rank}] step 40, loss 0.3" for rank in range(size)]
            lines = draw.shuffled(
                [f"[E ProcessGroupNCCL.cpp:629] {one}" for one in lines] + chatter
            )
        return everywhere(sorted(odd), log=["\n".join(lines)], world_size=[size])

    others = [(41, "BROADCAST", 2410), (40, "ALLREDUCE", 2410), (41, "ALLREDUCE", 1), None]
    for is_messy in (False, True):
        for rank, call in zip((2, 0, 1, 2), others, strict=True):
            yield case(3, {rank: call}, is_messy)
        yield case(2, {}, is_messy)
        yield case(4, {0: None, 1: None, 2: None}, is_messy)
        yield case(4, {1: (42, "_ALLGATHER_BASE", 2410)}, is_messy)
        yield case(40, dict(zip((33, 8, 0, 17), others, strict=True)), is_messy)


EXERCISES = {
    "odd_ranks": Solve(
        _logs,
        "find each watchdog line's rank and its three fields with `re.findall`, take the most "
        "common three with `collections.Counter`, and list the ranks that have others or none.",
        [
            Mistake(
                lambda one: set(one.results[0]) < set(one.case.expected[0]),
                "a suspect is missing from your list. What does the log say of it, if anything?",
            ),
            otherwise(
                "print the log, and what you have read from it for each rank. Is that right?"
            ),
        ],
        sizes=(1,),
        is_local=True,
    ),
}
