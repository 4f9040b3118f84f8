"""`ddplab record` and `course.shell` put this folder on the PYTHONPATH of what they start."""
