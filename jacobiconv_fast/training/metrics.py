"""Scores of outputs `[seeds, nodes, C]` against a padded `y`.

For classes `y` is `[seeds, nodes]`, and for labels `[seeds, nodes, C]`, both with -1 for padding.
For regression it is `[seeds, nodes, C]`, with NaN for padding.

Each returns `[seeds]` in float64, and NaN where it is undefined. None synchronizes with the host
or has a data-dependent shape, so all can be captured in a CUDA graph.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

Metric = Callable[[Tensor, Tensor], Tensor]


def check_logits(logits: Tensor) -> Tensor:
    """`logits`, if they are finite. Unlike the metrics, this synchronizes."""
    if not logits.isfinite().all():
        raise FloatingPointError("the logits diverged; lower the learning rates, or scale x")
    return logits


def compute_accuracy(logits: Tensor, y: Tensor) -> Tensor:
    """The fraction of nodes whose largest logit is that of their class."""
    return (logits.argmax(2) == y).sum(1).double() / (y >= 0).sum(1)


def compute_f1(logits: Tensor, y: Tensor) -> Tensor:
    """The mean F1 of the classes that occur in `y` or are predicted."""
    predicted, is_labelled = logits.argmax(2), y >= 0
    zeros = y.new_zeros(len(y), logits.shape[2])
    true_positives = zeros.scatter_add(1, predicted, (predicted == y).long())
    totals = zeros.scatter_add(1, predicted, is_labelled.long())
    totals.scatter_add_(1, y.clamp(min=0), is_labelled.long())
    return (2 * true_positives.double() / totals).nanmean(1)


def compute_auc(logits: Tensor, y: Tensor) -> Tensor:
    """The area under the ROC curve. A tie between a positive and a negative counts as half."""
    members, lower_counts = _rank_nodes(logits, y)
    wins, losses = (members * lower_counts.flip(0)).sum(-1)
    pair_counts = members.sum(-1).prod(0)
    return torch.nanmean(0.5 + (wins - losses).double() / (2 * pair_counts), 1)


def compute_average_precision(logits: Tensor, y: Tensor) -> Tensor:
    """The mean, over the positives, of the precision with that positive's score as threshold."""
    members, lower_counts = _rank_nodes(logits, y)
    totals = members.sum(-1, keepdim=True)
    accepted = totals - lower_counts
    precision = accepted[0].double() / accepted.sum(0).clamp(min=1)
    return ((precision * members[0]).sum(-1) / totals[0, ..., 0]).nanmean(1)


def _rank_nodes(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Sort the nodes by score for each class against the rest, or for the second of two classes.

    Both results are `[2, seeds, classes or 1, nodes]`, for the positives and then the negatives:
    whether the node is one, and how many have a strictly lower score.
    """
    classes = torch.arange(logits.shape[2], device=y.device)[:, None]
    if len(classes) == 2:
        scores, classes = (logits[..., 1] - logits[..., 0])[:, None], classes[1:]
    else:
        scores = logits.double().log_softmax(2).mT
    scores, order = scores.sort()
    sorted_y = y[:, None].expand_as(order).gather(2, order)
    is_positive = sorted_y == classes
    members = torch.stack([is_positive, (sorted_y >= 0) & ~is_positive]).long()
    is_tied = pad(scores[..., 1:] == scores[..., :-1], (1, 0))
    preceding_counts = members.cumsum(-1) - members
    return members, preceding_counts.masked_fill_(is_tied, 0).cummax(-1).values


def compute_subset_accuracy(logits: Tensor, y: Tensor) -> Tensor:
    """The fraction of nodes all of whose known labels are predicted correctly."""
    is_labelled, is_wrong = (y >= 0).any(2), (y == (logits <= 0)).any(2)
    return (is_labelled & ~is_wrong).sum(1).double() / is_labelled.sum(1)


def compute_label_f1(logits: Tensor, y: Tensor) -> Tensor:
    """The mean F1 of the labels that occur in `y` or are predicted."""
    is_predicted, is_positive = (logits > 0) & (y >= 0), y == 1
    totals = is_predicted.sum(1) + is_positive.sum(1)
    return (2 * (is_predicted & is_positive).sum(1).double() / totals).nanmean(1)


def _average_labels(metric: Metric, logits: Tensor, y: Tensor) -> Tensor:
    """The mean of a two-class `metric` over the labels for which it is defined."""
    scores = metric(pad(logits.mT.flatten(0, 1)[..., None], (1, 0)), y.mT.flatten(0, 1))
    return scores.view(len(y), -1).nanmean(1)


def compute_rmse(predictions: Tensor, y: Tensor) -> Tensor:
    """The mean over the columns of their root mean squared error."""
    return (predictions.double() - y).square().nanmean(1).sqrt().nanmean(1)


def compute_mae(predictions: Tensor, y: Tensor) -> Tensor:
    """The mean over the columns of their mean absolute error."""
    return (predictions.double() - y).abs().nanmean(1).nanmean(1)


def get_sign(metric: str) -> int:
    """1 if a higher score is better, and -1 if a lower one is."""
    return -1 if metric in REGRESSION_METRICS else 1


# The first metric of each task is its default.
METRICS: dict[str, Metric] = {
    "accuracy": compute_accuracy,
    "auc": compute_auc,
    "ap": compute_average_precision,
    "f1": compute_f1,
}
LABEL_METRICS: dict[str, Metric] = {
    "auc": partial(_average_labels, compute_auc),
    "ap": partial(_average_labels, compute_average_precision),
    "f1": compute_label_f1,
    "accuracy": compute_subset_accuracy,
}
REGRESSION_METRICS: dict[str, Metric] = {"rmse": compute_rmse, "mae": compute_mae}
RANKING_METRICS = ("auc", "ap")  # These depend only on the order of the nodes' scores.
