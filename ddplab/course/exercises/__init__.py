"""The inputs, right results and hints of every exercise. The tasks themselves are in the lessons.

A right result is worked out in one process, from all the ranks' inputs.
"""

from ddplab.course.exercises import (
    collectives,
    gathering,
    metrics,
    modules,
    puzzles,
    rings,
    sharding,
    training,
)
from ddplab.course.exercises.kinds import Break, Solve

EXERCISES: dict[str, Solve | Break] = {
    **collectives.EXERCISES,
    **rings.EXERCISES,
    **sharding.EXERCISES,
    **gathering.EXERCISES,
    **metrics.EXERCISES,
    **modules.EXERCISES,
    **training.EXERCISES,
    **puzzles.EXERCISES,
}
