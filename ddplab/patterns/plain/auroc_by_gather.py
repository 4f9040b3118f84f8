from typing import Any

import torch
import torch.distributed as dist


def gathered_auroc(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The chance that a positive scores higher than a negative. A tie counts half.

    Most such pairs lie on two different ranks, so no mean of per-rank values can give it.
    Every rank gathers all the scores, and needs the memory for them.
    """
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, (scores.detach().cpu(), labels.cpu()))
    scores = torch.cat([their_scores for their_scores, _ in everyones])
    labels = torch.cat([their_labels for _, their_labels in everyones])

    positives, negatives = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(negatives, positives)  # for each positive, the negatives it beats
    tied = torch.searchsorted(negatives, positives, right=True) - below
    wins = below.sum().double() + tied.sum().double() / 2
    return wins / (len(positives) * len(negatives))
