"""Code that Python runs before the user's program, starting with sitecustomize.py.

`ddplab record` and `course.shell` put this folder on the PYTHONPATH of the commands that they
start. Every Python process that those commands start inherits the setting, even one from an
environment without ddplab. So these modules import only the standard library.
"""
