"""Counts false alarms on correct programs, and the right lines on faulty ones."""

import argparse
import sys
from collections import defaultdict

from tests.odd import alarm, correct, faulty, parted_line, run

MAKERS = {"correct": correct, "faulty": faulty}
LEAST_SHARE = 0.95


def first_line(result):
    return str(result).strip().partition("\n")[0]


def count_alarms(seeds):
    alarms = 0
    for seed in seeds:
        result = run(correct(seed))
        if alarm(result):
            alarms += 1
            print(f"correct {seed}: {first_line(result)}", flush=True)
    return alarms


def judge_lines(seeds):
    """For each sort of fault, whether ddplab blamed the right line in each program."""
    verdicts = defaultdict(list)
    for seed in seeds:
        program = faulty(seed)
        result = run(program)
        line = parted_line(result)
        verdicts[program.sort].append(line == program.line)
        if line != program.line:
            miss = f"faulty {seed} ({program.sort}): line {line}, not {program.line}"
            print(f"{miss}: {first_line(result)}", flush=True)
    return verdicts


def share(verdicts):
    return f"{sum(verdicts)} of {len(verdicts)} ({sum(verdicts) / len(verdicts):.1%})"


def measure(correct_seeds, faulty_seeds):
    alarms = count_alarms(correct_seeds)
    by_sort = judge_lines(faulty_seeds)
    verdicts = [verdict for of_sort in by_sort.values() for verdict in of_sort]
    print(f"Correct programs with an alarm: {alarms} of {len(correct_seeds)}")
    if verdicts:
        print(f"Faulty programs with the right line: {share(verdicts)}")
    for sort in sorted(by_sort):
        print(f"  {sort:<20}{share(by_sort[sort])}")
    return alarms == 0 and sum(verdicts) >= LEAST_SHARE * len(verdicts)


def check_plainly(correct_seeds, faulty_seeds):
    from tests.odd.plain import finishes  # It imports torch, which --show does not need.

    broken = [seed for seed in correct_seeds if not finishes(correct(seed))]
    unharmed = [seed for seed in faulty_seeds if finishes(faulty(seed))]
    print(f"Correct programs that do not finish: {broken}")
    print(f"Faulty programs that finish: {unharmed}")
    return not broken and not unharmed


def show(program):
    for number, text in enumerate(program.source.splitlines(), start=1):
        print(f"{number:4}  {text}".rstrip())
    print(f"\nWorld size {program.size}.")
    if program.sort:
        print(f"The ranks diverge at line {program.line} ({program.sort}).")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.odd", description=__doc__)
    parser.add_argument("--correct", type=int, default=500, metavar="N")
    parser.add_argument("--faulty", type=int, default=260, metavar="N")
    parser.add_argument("--start", type=int, default=0, metavar="SEED")
    parser.add_argument("--show", nargs=2, metavar=("correct|faulty", "SEED"))
    parser.add_argument("--plain", action="store_true", help="check the programs without ddplab")
    options = parser.parse_args()
    if options.show:
        kind, seed = options.show
        if kind not in MAKERS or not seed.isdecimal():
            parser.error("--show takes 'correct' or 'faulty', and then a seed")
        show(MAKERS[kind](int(seed)))
        return 0
    correct_seeds = range(options.start, options.start + options.correct)
    faulty_seeds = range(options.start, options.start + options.faulty)
    check = check_plainly if options.plain else measure
    return 0 if check(correct_seeds, faulty_seeds) else 1


if __name__ == "__main__":
    sys.exit(main())
