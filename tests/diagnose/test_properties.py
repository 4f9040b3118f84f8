"""Seeded properties of the diagnosis, on traces from the model in simulation.py."""

from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ddplab._diagnose import diagnose
from ddplab._diagnose.deadlock import stuck_ranks
from ddplab._trace.events import Block
from tests.diagnose.simulation import SYMMETRIC, call, correct_programs, simulate

many = settings(max_examples=300)
seeds = st.integers(0, 1000)
FAULT = 5  # a line that no generated statement has


def blamed_lines(finding):
    return {frame.line for site in finding.sites for frame in site.stack}


def insert(data, program, segment):
    program.segments.insert(data.draw(st.integers(0, len(program.segments))), segment)


def some_ranks(data, program):
    ranks = st.integers(0, program.size - 1)
    return data.draw(st.sets(ranks, min_size=1, max_size=program.size - 1))


@many
@given(correct_programs(), seeds)
def test_a_correct_program_is_never_accused_at_any_moment(program, seed):
    def nobody_is_stuck(trace):
        assert stuck_ranks(trace) == {}

    assert diagnose(simulate(program, seed, nobody_is_stuck)) == ("ok", [])


@many
@given(correct_programs(), seeds, st.integers(0, 40))
def test_a_correct_program_that_is_cut_off_is_only_stalled(program, seed, steps):
    trace = simulate(program, seed, most_steps=steps)
    assume(not all(state.is_over for state in trace.ranks))
    trace.cutoff, trace.limit = "deadline", 1
    status, findings = diagnose(trace)
    assert (status, [finding.kind for finding in findings]) == ("timeout", ["stalled"])


@many
@given(correct_programs(), seeds, st.sampled_from(SYMMETRIC), st.data())
def test_an_extra_call_is_blamed_wherever_the_job_gets_stuck(program, seed, op, data):
    guilty = some_ranks(data, program)
    extra = call(op, FAULT, [Block("branch", FAULT - 1, is_lone=True)])
    insert(data, program, [[extra] * (rank in guilty) for rank in range(program.size)])
    status, (finding, *_) = diagnose(simulate(program, seed))
    assert (status, finding.kind) == ("hung", "only-some-ranks")
    assert finding.sites[0].stack[0].line == FAULT
    assert set(finding.sites[0].ranks) <= guilty


@many
@given(correct_programs(), seeds, st.sampled_from(SYMMETRIC), st.integers(1, 3), st.data())
def test_a_loop_that_some_ranks_leave_early_is_blamed(program, seed, op, rounds, data):
    longer, step = some_ranks(data, program), call(op, FAULT, [Block("loop", FAULT - 1)])
    insert(data, program, [[step] * (rounds + (rank in longer)) for rank in range(program.size)])
    status, (finding, *_) = diagnose(simulate(program, seed))
    assert (status, finding.kind) == ("hung", "uneven-steps")
    assert f"made the {op} (line {FAULT} of model.py) " in finding.message


@many
@given(
    correct_programs(),
    seeds,
    st.sampled_from([{"dtype": "int32"}, {"shape": (3,)}, {"reduce": "MAX"}]),
    st.data(),
)
def test_a_differing_argument_is_found_whether_or_not_it_hangs(program, seed, change, data):
    odd, usual = some_ranks(data, program), call("all_reduce", FAULT, reduce="SUM")
    made = [[replace(usual, **change) if r in odd else usual] for r in range(program.size)]
    insert(data, program, made)
    status, (finding,) = diagnose(simulate(program, seed))
    assert (status, finding.kind) == ("hung" if "shape" in change else "ok", "different-arguments")
    assert FAULT in blamed_lines(finding)


@many
@given(correct_programs(), seeds, st.sampled_from(["send", "recv"]), st.data())
def test_a_ring_in_which_all_go_first_is_a_cycle(program, seed, first, data):
    size, second = program.size, "recv" if first == "send" else "send"
    ring = [
        [call(first, FAULT, peer=(r + 1) % size), call(second, FAULT + 1, peer=(r - 1) % size)]
        for r in range(size)
    ]
    insert(data, program, ring)
    status, (finding,) = diagnose(simulate(program, seed))
    assert (status, finding.kind, blamed_lines(finding)) == ("hung", "wait-cycle", {FAULT})


@many
@given(correct_programs(), seeds, st.data())
def test_a_crash_is_the_only_finding(program, seed, data):
    rank = data.draw(st.integers(0, program.size - 1))
    crash = rank, data.draw(st.integers(0, len(program.calls(rank))))
    status, (finding,) = diagnose(simulate(program, seed, crash=crash))
    assert (status, finding.kind, finding.sites[0].ranks) == ("failed", "rank-failed", [rank])
