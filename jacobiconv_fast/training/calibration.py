"""Affine maps of a model's outputs, and Platt scaling, which fits one for a binary target.

AUC and average precision ignore the decision threshold, so the epoch that they select may rank
the nodes well and still assign them all to one class. An increasing affine map of the log odds
sets the threshold and the probabilities, and leaves the ranking unchanged.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MIN_SLOPE = 0.01  # for standardized log odds; a slope of zero would erase the ranking


class Calibration(NamedTuple):
    """An output becomes `slope` times its value, plus `intercept`.

    Lists have an entry for each column. Numbers apply to the log odds of the second of two classes.
    """

    slope: float | list[float]
    intercept: float | list[float]

    def transform_logits(self, logits: Tensor) -> Tensor:
        """Map `[N, C]` outputs. Lists are applied in float64, which the result keeps."""
        if isinstance(self.slope, list) or isinstance(self.intercept, list):
            coefficients = logits.new_tensor(self, dtype=torch.float64)
            return coefficients[0] * logits + coefficients[1]
        log_odds = self.slope * (logits[:, 1] - logits[:, 0]) + self.intercept
        return torch.stack([torch.zeros_like(log_odds), log_odds], 1)


def fit_calibration(scores: Tensor, y: Tensor) -> tuple[float, float]:
    """The slope and intercept of a logistic regression of `y` on `scores`, both CPU vectors."""
    # It is slow to import, and unused with more classes.
    from scipy.optimize import minimize  # type: ignore[import-untyped, unused-ignore]

    log_odds = scores.double().numpy()
    mean, deviation = log_odds.mean(), log_odds.std() or 1.0
    design = np.stack([(log_odds - mean) / deviation, np.ones(len(y))], 1)
    # Platt's smoothed targets keep the slope finite when the classes are separable.
    negative_count, positive_count = y.bincount(minlength=2).tolist()
    targets = np.where(y.numpy(), 1 - 1 / (positive_count + 2), 1 / (negative_count + 2))

    def compute_loss(coefficients: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        z = design @ coefficients
        softplus = np.logaddexp(0, z)
        return (softplus - targets * z).sum(), (np.exp(z - softplus) - targets) @ design

    bounds = [(_MIN_SLOPE, None), (None, None)]
    slope, intercept = minimize(compute_loss, [1.0, 0.0], jac=True, bounds=bounds).x
    return float(slope / deviation), float(intercept - slope * mean / deviation)
