"""The inputs, right results and hints of every exercise. The tasks are in the lessons.

Each right result is computed in one process, from the inputs of all the ranks.
"""

from ddplab.course.exercises import (
    agreeing,
    collectives,
    curves,
    gathering,
    logs,
    metrics,
    modules,
    mysteries,
    processes,
    puzzles,
    rings,
    sharding,
    split_models,
    steps,
    training,
    wrappers,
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
    **agreeing.EXERCISES,
    **curves.EXERCISES,
    **logs.EXERCISES,
    **processes.EXERCISES,
    **steps.EXERCISES,
    **wrappers.EXERCISES,
    **split_models.EXERCISES,
    **mysteries.EXERCISES,
}
