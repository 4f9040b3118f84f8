"""Checks a learner's answer to an exercise, by running it on real ranks.

checking.py   `check` itself: finds the simplest input that fails, and says what went wrong
trial.py      runs in the ranks, and calls the answer there
hints.py      chooses the hint that fits a failure
"""
