"""`ddplab record` puts this folder on PYTHONPATH, so that every new interpreter finds it."""
