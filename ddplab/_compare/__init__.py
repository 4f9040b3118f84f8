"""Checks whether a job computes the same on N ranks as it does on one process.

The job runs at least twice. The *distributed run* uses N ranks. The *reference run* uses one
process, whose batch holds the samples of all N ranks.

Two independent training runs drift apart, because rounding errors grow with every step. So the
distributed run *captures* each step's gradients and weights in files that we call the *tape*. The
reference run then *replays* the tape: at each step, it measures how far its gradients and weights
are from the tape's, and overwrites them with the tape's. Every step thus starts from equal weights
in both runs, and so does every evaluation.

    driver.py       starts every run. Read this file first.
    records.py      what a run is told (`RunConfig`), and what each rank reports (`RankRecord`)
    plugin.py       hands the `RunConfig` to the ranks, through the launcher
    capture/        the hooks that run inside each process, in both runs
    verdict/        turns the records of finished runs into "agrees", "differs" or "inconclusive"
    backups.py      undoes what each run did to the user's files
    differences.py  compares two return values. `sweep`, `testing` and the course use it too.
"""
