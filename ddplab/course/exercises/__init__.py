"""The inputs and right answers of every exercise. The tasks themselves are in the lessons."""

from ddplab.course.exercises import lessons, puzzles, training
from ddplab.course.exercises.kinds import Break, Solve

EXERCISES: dict[str, Solve | Break] = {
    **lessons.EXERCISES,
    **training.EXERCISES,
    **puzzles.EXERCISES,
}
