"""The part of the launcher that runs in the user's own process. Start with `supervisor.py`."""
