"""Start reading here: each idea in about twenty lines, with its collectives in plain sight.

A file needs only torch, so it can be pasted into a cell. It trusts its input, and uses the default
group. For a real job, take the hardened version from the folder above.

    Read, in this order     Then take
    sum_and_count.py        Mean
    agree_on_a_flag.py      any_rank, all_ranks
    taking_turns.py         rank_zero_first
    pad_and_trim.py         all_gather_padded, all_gather_ragged
    dataset_order.py        all_gather_in_order
    gather_with_grad.py     all_gather_with_grad
    auroc_by_gather.py      AUROC
    auroc_by_bins.py        BinnedAUROC
    ring.py                 ring_all_reduce
"""

from .agree_on_a_flag import all_ranks, any_rank
from .auroc_by_bins import binned_auroc
from .auroc_by_gather import gathered_auroc
from .dataset_order import all_gather_in_order
from .gather_with_grad import all_gather_with_grad
from .pad_and_trim import all_gather_padded
from .ring import ring_all_reduce
from .sum_and_count import mean
from .taking_turns import rank_zero_first

__all__ = [
    "all_gather_in_order",
    "all_gather_padded",
    "all_gather_with_grad",
    "all_ranks",
    "any_rank",
    "binned_auroc",
    "gathered_auroc",
    "mean",
    "rank_zero_first",
    "ring_all_reduce",
]
