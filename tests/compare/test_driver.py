"""Each run costs as much as the user's whole job, so the driver must make no needless ones."""

import pytest

from tests.compare.jobs import Job, compare, network
from tests.compare.test_training import Centring, centred_by_shard

FIRST, AGAIN = "Running one process.", "Running one process again, to test a difference."
ONE_SEED = "Running the ranks again, all with the same seed."
JOBS = {
    "a correct job that prints its process id": (
        Job(epochs=1, evaluate=lambda model: 0.5),
        *(None, [FIRST, "Running the ranks again, with other clocks."]),
    ),
    "data that depends on the world size": (
        Job(loader=centred_by_shard),
        *("data", [FIRST, AGAIN, ONE_SEED, FIRST, AGAIN]),
    ),
    "buffers that change a gradient": (
        Job(model=lambda: network(Centring(is_used=True))),
        *("buffers", [FIRST, AGAIN]),
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_job_runs_again_only_to_test_a_cause(name, capsys):
    job, stage, runs = JOBS[name]
    run, text = compare(job)
    assert next((finding.stage for finding in run.findings), None) == stage, text
    said = capsys.readouterr().err.splitlines()
    assert [line for line in said if line.startswith("Running")] == runs
