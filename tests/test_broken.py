import pytest

import ddplab
from ddplab import broken
from ddplab.testing import differences

# The first finding's kind, and words of the real error, for each twin that does not finish.
SYMPTOMS = {
    "backward_at_test_time": ("uneven-steps", ""),
    "barrier_on_rank_zero": ("only-some-ranks", ""),
    "decorated_metric": ("rank-failed", "local object"),
    "early_stop_on_one_rank": ("uneven-steps", ""),
    "everyone_sends_first": ("wait-cycle", ""),
    "gather_on_rank_zero": ("only-some-ranks", ""),
    "metric_on_rank_zero_only": ("rank-failed", "KeyError: 'val_map'"),
    "numpy_result_on_the_cpu": ("rank-failed", "No backend type associated with device type cpu"),
    "rank_without_data": ("only-some-ranks", ""),
    "reduce_inside_eval_loop": ("uneven-steps", ""),
    "short_last_batch": ("different-arguments", "op.preamble.length <= op.nbytes"),
    "state_left_on_the_cpu": ("rank-failed", "device"),
    "streams_of_different_lengths": ("uneven-steps", ""),
}


@pytest.mark.parametrize("name", broken.names())
def test_the_symptom_is_real_and_the_fix_cures_it(name):
    twin = broken.get(name)
    assert all(f"{word}: " in twin.__doc__ for word in ("Symptom", "Cause", "Cure"))
    run = ddplab.launch(twin, twin.world_size, check=False)
    fixed = ddplab.launch(twin.fixed, twin.world_size)
    fixed.assert_clean()
    if twin.symptom == "wrong number":
        (truth,) = ddplab.launch(twin.broken, 1).results  # Alone, the mistake does no harm.
        assert any(differences(run.results[0], truth, rtol=1e-3, atol=0))
        assert not any(differences(fixed.results, [truth] * twin.world_size, 1e-5, 0))
        return
    kind, error = SYMPTOMS[name]
    assert run.status == ("hung" if twin.symptom == "hang" else "failed")
    assert run.findings[0].kind == kind and error in "".join(run.outputs)
    assert run.findings[0].sites[0].stack[0].function == name
    assert ("SIGABRT" in str(run)) == (twin.symptom == "abort")


def test_a_diff_holds_only_the_lines_that_matter():
    changed = [
        line for line in broken.diff("early_stop_on_one_rank").splitlines()[2:] if line[0] != " "
    ]
    assert changed == ["-        if should_stop:", "+        if any_rank(should_stop):"]
    assert all("Symptom" not in broken.diff(name) for name in broken.names())


def test_a_wrong_name_gets_a_suggestion():
    with pytest.raises(KeyError, match="Did you mean 'padded_sampler'"):
        broken.get("paded_sampler")
