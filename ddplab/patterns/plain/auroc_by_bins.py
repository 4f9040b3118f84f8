import torch
import torch.distributed as dist


def binned_auroc(scores: torch.Tensor, labels: torch.Tensor, bins: int = 1000) -> torch.Tensor:
    """The AUROC of scores from 0 to 1, where the scores in one bin count as tied.

    A histogram has the same shape on every rank, however many scores the rank has. So one
    all_reduce adds the histograms up, and no rank ever holds another's scores.
    """
    edges = torch.arange(1, bins, dtype=scores.dtype, device=scores.device) / bins
    which = torch.bucketize(scores, edges, right=True)  # the number of edges at or below a score
    positives = torch.bincount(which[labels == 1], minlength=bins)
    negatives = torch.bincount(which[labels == 0], minlength=bins)
    counts = torch.stack([positives, negatives])
    dist.all_reduce(counts)

    positives, negatives = counts[0].double(), counts[1].double()
    below = negatives.cumsum(0) - negatives  # for each bin, the negatives in lower bins
    wins = (positives * (below + negatives / 2)).sum()
    return wins / (positives.sum() * negatives.sum())
