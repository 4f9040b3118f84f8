"""Each run costs as much as the user's whole job, so the driver must make no needless ones."""

import pytest
from torch.utils.data import DataLoader, default_collate

from tests.compare.jobs import Job, compare, data, network, sharded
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


def test_a_report_says_that_a_finding_stopped_the_comparison():
    run, text = compare(Job(loader=lambda: DataLoader(data(), 4)))
    assert run.comparison == "inconclusive" and "pass `--ignore same-data`" in text, text


@pytest.mark.slow
def test_an_error_in_a_worker_of_the_one_process_run_is_shown_with_its_cause():
    def collate(samples):
        assert len(samples) == 4, "a batch must have four samples"
        return default_collate(samples)

    run, text = compare(Job(loader=lambda: sharded(data(), collate_fn=collate, num_workers=1)))
    assert run.comparison == "inconclusive" and "a batch must have four samples" in text, text
