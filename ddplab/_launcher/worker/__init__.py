"""The part of the launcher that runs in a rank. Start with `main.py`."""
