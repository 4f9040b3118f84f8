"""Pictures of what each rank did during a run.

layout.py chooses the calls to show, drawing.py draws them, and wait_cycle.py draws a deadlock.
"""
