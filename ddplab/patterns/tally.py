"""Computes ROC and precision-recall curves, and their areas, from counts.

A `Tally` counts the positive and the negative samples at each score, from the lowest score up.
Exact metrics have an entry for each distinct score, and binned metrics have one for each bin.

The conventions are scikit-learn's. A sample is predicted positive if its score is at or above the
threshold. In AUROC, a positive and a negative with equal scores count as half a correct pair.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Curve = tuple[Array, Array, Array]


class Tally(NamedTuple):
    scores: Array
    positives: Array
    negatives: Array

    @classmethod
    def from_scores(cls, scores: Array, labels: Array) -> "Tally":
        distinct, which = np.unique(scores, return_inverse=True)
        positives = np.bincount(which[labels], minlength=len(distinct))
        return cls(distinct, positives, np.bincount(which, minlength=len(distinct)) - positives)

    def roc(self) -> Curve:
        """False positive rate, true positive rate and thresholds, from (0, 0) to (1, 1)."""
        false, true = (
            np.r_[0, counts[::-1].cumsum()] for counts in (self.negatives, self.positives)
        )
        thresholds = np.r_[np.inf, self.scores[::-1].astype(np.float64)]
        return ratio(false, false[-1]), ratio(true, true[-1]), thresholds

    def precision_recall(self) -> Curve:
        """Precision, recall and thresholds. The last point, (1, 0), has no threshold."""
        true, false = at_or_above(self.positives), at_or_above(self.negatives)
        precision = np.where(true + false, ratio(true, true + false), 1.0)
        recall = ratio(np.r_[true, 0], self.positives.sum())
        return np.r_[precision, 1.0], recall, self.scores.astype(np.float64)

    def auroc(self) -> float:
        """The chance that a positive scores higher than a negative."""
        wins = self.positives * (self.negatives.cumsum() - self.negatives / 2)
        return float(ratio(wins.sum(), float(self.positives.sum()) * self.negatives.sum()))

    def average_precision(self) -> float:
        """The mean, over the positives, of the precision with that score as the threshold."""
        precision = self.precision_recall()[0][:-1]
        return float(ratio((precision * self.positives).sum(), self.positives.sum()))


def at_or_above(counts: Array) -> Array:
    return counts[::-1].cumsum()[::-1]


def ratio(top: Any, bottom: Any) -> Array:
    """Divide, giving NaN for 0 / 0 without NumPy's warning. The metric gives a clearer warning."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.divide(top, bottom, dtype=np.float64))
