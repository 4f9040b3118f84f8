"""Judges a learner's answer.

`trial` runs in the ranks, and `attempts` collects what happened there. `checking` looks for the
simplest input that fails, `account` says what went wrong on it, and `hints` picks the advice.
"""
