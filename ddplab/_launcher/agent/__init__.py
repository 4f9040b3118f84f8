"""The helper processes between the user's process and the ranks. Start with `main.py`."""
