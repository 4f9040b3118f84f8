"""Correct code for gathers, agreement, data loading, metrics and checkpoints, for real jobs.

To learn an idea, start in `plain/`, where each takes about twenty lines. The modules here are the
versions to use, because they check their input and handle the edge cases. `source(pattern)` shows
the code of either version.

Everything that communicates takes `group=`. It also works without a process group, as a single
rank. Unless its docstring says otherwise, every rank of the group must make the call. Bad input on
one rank raises an error on all ranks, so that no rank is left waiting.

The folder imports only torch and NumPy: copy it into your own project if you like.
"""

from . import plain
from .agreement import (
    all_ranks,
    any_rank,
    on_rank_zero,
    rank_zero_first,
    reduce_dict,
)
from .binned import (
    BinnedAUROC,
    BinnedAveragePrecision,
    BinnedPrecisionRecallCurve,
    BinnedROC,
)
from .checkpoint import load_checkpoint, save_checkpoint
from .curves import ROC, PrecisionRecallCurve
from .data import EvalSampler, ShardedStream, in_step
from .gather import (
    all_gather_in_order,
    all_gather_padded,
    all_gather_ragged,
    all_gather_with_grad,
    gather_ragged,
)
from .job import resume_job, save_job
from .metric_base import Metric
from .metrics import Accuracy, FunctionMetric, Mean, MeanAbsoluteError
from .ranking import AUROC, AveragePrecision
from .reading import source
from .resumable import ResumableLoader
from .ring import naive_all_reduce, ring_all_reduce, tree_all_reduce
from .training import run_even_if_empty, should_skip, token_weight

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
    "ResumableLoader",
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
    "plain",
    "rank_zero_first",
    "reduce_dict",
    "resume_job",
    "ring_all_reduce",
    "run_even_if_empty",
    "save_checkpoint",
    "save_job",
    "should_skip",
    "source",
    "token_weight",
    "tree_all_reduce",
]
