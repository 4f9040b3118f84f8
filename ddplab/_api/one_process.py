"""Compares what rank 0 returned with what the same function returns on one process.

`sweep` and the course's playground use this quick check. It looks only at the return value. In
contrast, `compare` follows a whole training run step by step.
"""

from typing import NamedTuple

from ddplab._api.run import Run


class ResultComparison(NamedTuple):
    """Both fields are empty if the results agree."""

    difference: str = ""  # For example, "result['acc'] is 0.7, not 0.9".
    why_not_compared: str = ""  # This text completes the sentence "not compared, because ...".


def compare_results(run: Run, reference: Run) -> ResultComparison:
    """Find the first difference that rounding cannot explain. `run` must have finished."""
    # This import loads NumPy, which `import ddplab` should not have to wait for.
    from ddplab._compare.differences import ROUNDING, differences

    if reference.status != "ok":
        return ResultComparison(why_not_compared="one process did not finish")
    result, expected = run.results[0], reference.results[0]
    if result is None and expected is None:
        return ResultComparison(why_not_compared="the function returns nothing")
    try:
        return ResultComparison(difference=next(differences(result, expected, ROUNDING), ""))
    except Exception as error:  # The result's class can define an == that raises anything.
        return ResultComparison(why_not_compared=f"== on the results raises {type(error).__name__}")
