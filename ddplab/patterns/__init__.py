"""Correct gather, barrier, data, metric and ring code, for real jobs.

Everything takes `group=`, and works without a process group too, as one rank. Unless its
docstring says otherwise, every rank of the group must make the call. Bad input on one rank
raises on all of them, so that none is left waiting.

The folder imports only torch and NumPy: copy it into your own project if you like.
"""

from .agreement import all_ranks, any_rank, on_rank_zero, rank_zero_first, reduce_dict
from .binned import BinnedAUROC, BinnedAveragePrecision, BinnedPrecisionRecallCurve, BinnedROC
from .checkpoint import load_checkpoint, save_checkpoint
from .curves import ROC, PrecisionRecallCurve
from .data import EvalSampler, ShardedStream, in_step
from .gather import all_gather_in_order, all_gather_padded, all_gather_with_grad
from .metric import Metric
from .metrics import Accuracy, FunctionMetric, Mean, MeanAbsoluteError
from .ragged import all_gather_ragged, gather_ragged
from .ranking import AUROC, AveragePrecision
from .ring import naive_all_reduce, ring_all_reduce, tree_all_reduce

__all__ = [
    "AUROC",
    "ROC",
    "Accuracy",
    "AveragePrecision",
    "BinnedAUROC",
    "BinnedAveragePrecision",
    "BinnedPrecisionRecallCurve",
    "BinnedROC",
    "EvalSampler",
    "FunctionMetric",
    "Mean",
    "MeanAbsoluteError",
    "Metric",
    "PrecisionRecallCurve",
    "ShardedStream",
    "all_gather_in_order",
    "all_gather_padded",
    "all_gather_ragged",
    "all_gather_with_grad",
    "all_ranks",
    "any_rank",
    "gather_ragged",
    "in_step",
    "load_checkpoint",
    "naive_all_reduce",
    "on_rank_zero",
    "rank_zero_first",
    "reduce_dict",
    "ring_all_reduce",
    "save_checkpoint",
    "tree_all_reduce",
]
