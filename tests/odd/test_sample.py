"""Generated programs with fixed seeds. `python -m tests.odd` tries other seeds."""

import re

import pytest

from tests.helpers import sampled
from tests.odd import alarm, correct, faulty, parted_line, run

# These seeds together use every correct fragment. Adding a fragment changes what each seed gives.
CORRECT_SEEDS = [0, 1, 2, 3, 4, 9, 15, 64, 118, 220, 451, 490]


@pytest.mark.parametrize("seed", sampled(range(500), CORRECT_SEEDS[:3], CORRECT_SEEDS))
def test_a_correct_program_raises_no_alarm(seed):
    result = run(correct(seed))
    assert not alarm(result), str(result)


@pytest.mark.parametrize("seed", sampled(range(260), range(3), range(13)))
def test_a_fault_is_traced_to_its_line(seed):
    program = faulty(seed)
    result = run(program)
    assert parted_line(result) == program.line, str(result)


@pytest.mark.parametrize("make", [correct, faulty])
def test_programs_repeat_compile_and_hold_no_comment(make):
    for seed in range(200):
        program = make(seed)
        assert program == make(seed)
        assert "#" not in program.source
        compile(program.source, "program.py", "exec")


def test_the_line_of_a_fault_is_a_branch():
    for program in map(faulty, range(200)):
        text = program.source.splitlines()[program.line - 1]
        assert re.search(r"\b(if|elif|for|while)\b", text)
