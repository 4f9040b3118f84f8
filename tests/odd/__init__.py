"""Seeded programs that are odd but correct, and the same with one control-flow fault.

They measure the false-positive rate, and how often a finding names the line at which the ranks
diverge. They were written without seeing the rules that judge them. If a correct program raises an
alarm, run it with `python -m tests.odd --plain` before you change it: that leaves ddplab out.
"""

from tests.odd.programs import Program, correct, faulty
from tests.odd.running import alarm, parted_line, run

__all__ = ["Program", "alarm", "correct", "faulty", "parted_line", "run"]
