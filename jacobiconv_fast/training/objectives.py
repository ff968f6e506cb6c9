"""What differs between the tasks in training: the loss, the metrics and the constant baseline."""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from jacobiconv_fast.data.targets import Targets
from jacobiconv_fast.training import metrics
from jacobiconv_fast.training.calibration import Calibration, fit_calibration


class Objective:
    """Cross-entropy over classes. The other tasks override what differs."""

    metrics = metrics.METRICS
    padding: float = -1  # the value of an unknown entry of `y`

    def __init__(self, targets: Targets, metric: str | None) -> None:
        self.y = targets.y
        self.out_channels = len(targets.classes) or self.y.shape[1]
        is_binary = len(targets.classes) == 2
        self.metric = metric or ("auc" if is_binary else next(iter(self.metrics)))
        if self.metric not in self.metrics:
            raise ValueError(
                f'metric="{metric}" does not apply to task="{targets.task}"; set another task, or'
                f" one of the metrics {', '.join(self.metrics)}"
            )

    def compute_score(self, metric: str, outputs: Tensor, nodes: Tensor) -> float:
        """`metric` of `[N, out_channels]` outputs at `nodes`, or NaN if it is undefined."""
        if not len(nodes) or metric not in self.metrics:
            return math.nan
        return self.metrics[metric](outputs[nodes][None], self.y[nodes][None]).item()

    def check_validation_nodes(self, nodes: Tensor) -> None:
        """Raise if the metric is undefined on `nodes`."""
        if self.metric in metrics.RANKING_METRICS:
            outputs = torch.zeros(1, dtype=torch.float32).expand(len(self.y), self.out_channels)
            if math.isnan(self.compute_score("auc", outputs, nodes)):
                raise ValueError(
                    f'metric="{self.metric}" needs two classes among the validation nodes, which'
                    ' have one; label more nodes, change the masks, or set metric="accuracy"'
                )

    def fit_target_scaling(self, train_nodes: Tensor) -> Calibration | None:
        """The map from the model's outputs to the units of `y`, if those differ."""
        return None

    def encode_targets(self, train_nodes: Tensor) -> Tensor:
        """The rows of `y` at `train_nodes`, as `sum_losses` takes them."""
        return self.y[train_nodes]

    def count_targets(self, targets: Tensor) -> Tensor:
        """The number of known entries of each seed, in `[seeds, nodes, ...]` targets."""
        return (targets >= 0).flatten(1).sum(1)

    def sum_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """`[seeds]`, from `[nodes, seeds, out_channels]` logits. Padding contributes nothing."""
        # With nodes last, the softmax is vectorized. Over a few adjacent classes it is not.
        by_class = logits.flatten(1).T.contiguous().unflatten(0, logits.shape[1:])
        return cross_entropy(by_class, targets, reduction="none", ignore_index=-1).sum(1)

    def fit_calibration(self, logits: Tensor, val_nodes: Tensor) -> Calibration | None:
        """Platt scaling, if the metric did not judge the decision threshold."""
        if self.metric not in metrics.RANKING_METRICS or self.out_channels != 2:
            return None
        logits = logits[val_nodes]
        return Calibration(*fit_calibration(logits[:, 1] - logits[:, 0], self.y[val_nodes]))

    def fit_constant(self, train_nodes: Tensor) -> Tensor:
        """The `[out_channels]` outputs that score best on `train_nodes`."""
        return self.y[train_nodes].bincount(minlength=self.out_channels).double()


class LabelsObjective(Objective):
    """Binary cross-entropy in each column."""

    metrics = metrics.LABEL_METRICS

    def sum_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = binary_cross_entropy_with_logits(
            logits.transpose(0, 1), targets.to(logits.dtype), reduction="none"
        )
        return losses.where(targets >= 0, 0).sum((1, 2))

    def fit_calibration(self, logits: Tensor, val_nodes: Tensor) -> Calibration | None:
        if self.metric not in metrics.RANKING_METRICS:
            return None
        slopes, intercepts = [], []
        for log_odds, y in zip(logits[val_nodes].T, self.y[val_nodes].T, strict=True):
            log_odds, y = log_odds[y >= 0], y[y >= 0]
            slope, intercept = fit_calibration(log_odds, y) if len(y) else (1.0, 0.0)
            slopes.append(slope)
            intercepts.append(intercept)
        return Calibration(slopes, intercepts)

    def fit_constant(self, train_nodes: Tensor) -> Tensor:
        """The most frequent row for accuracy. Predicting every label maximizes F1."""
        if self.metric != "accuracy":
            return torch.ones(self.out_channels, dtype=torch.float64)
        rows, counts = self.y[train_nodes].unique(dim=0, return_counts=True)
        row: Tensor = rows[counts.argmax()]
        return row.double() - 0.5


class RegressionObjective(Objective):
    """The squared error, or for MAE the absolute error, of targets that each seed standardizes."""

    metrics = metrics.REGRESSION_METRICS
    padding = math.nan

    def fit_target_scaling(self, train_nodes: Tensor) -> Calibration:
        y = self.y[train_nodes]
        mean = y.nanmean(0)
        if mean.isnan().any():
            column = int(mean.isnan().nonzero()[0, 0])
            raise ValueError(f"column {column} of y is NaN at every training node; remove it")
        return Calibration((y - mean).square().nanmean(0).sqrt().tolist(), mean.tolist())

    def encode_targets(self, train_nodes: Tensor) -> Tensor:
        deviation, mean = self.y.new_tensor(self.fit_target_scaling(train_nodes)).unbind()
        return ((self.y[train_nodes] - mean) / deviation.where(deviation > 0, 1)).float()

    def count_targets(self, targets: Tensor) -> Tensor:
        return (~targets.isnan()).sum((1, 2))

    def sum_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        errors = (logits.transpose(0, 1) - targets).masked_fill(targets.isnan(), 0)
        return (errors.abs() if self.metric == "mae" else errors.square()).sum((1, 2))

    def fit_constant(self, train_nodes: Tensor) -> Tensor:
        y = self.y[train_nodes]
        if self.metric == "rmse":
            return y.nanmean(0)
        return (y.nanmedian(0).values - (-y).nanmedian(0).values) / 2  # the two middle values


def create_objective(targets: Targets, metric: str | None) -> Objective:
    """The objective of the task. A `metric` of None selects the task's default."""
    classes = {"classes": Objective, "labels": LabelsObjective, "regression": RegressionObjective}
    return classes[targets.task](targets, metric)
