"""Accelerate chooses its device from the environment."""

ON_THE_CPU = {"ACCELERATE_USE_CPU": "true"}
