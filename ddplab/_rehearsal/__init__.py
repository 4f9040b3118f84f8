"""Fits a script that was written for a cluster to the ranks of `ddplab run`."""
