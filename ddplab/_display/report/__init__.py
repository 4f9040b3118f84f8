"""A run's report. contents.py decides what it says, and text.py and html.py format that."""
