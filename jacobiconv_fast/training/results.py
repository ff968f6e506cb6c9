"""What `fit` reports."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from jacobiconv_fast.training.classifier import Classifier
from jacobiconv_fast.training.metrics import get_sign
from jacobiconv_fast.training.settings import Settings


class Run(NamedTuple):
    """One seed, at the last epoch that matched its best validation score."""

    seed: int
    epochs: int
    val_accuracy: float  # NaN for regression
    test_accuracy: float  # NaN if there is no labelled test node
    classifier: Classifier
    val_score: float
    test_score: float
    baseline_score: float  # the test score of the best constant prediction for the training nodes
    untested_classes: list[int]


class Progress(NamedTuple):
    """The epochs of all seeds. A seed that has stopped counts as having run all of its epochs."""

    done: int
    total: int
    val_accuracy: float  # the mean at the best epochs so far, over the seeds that have started
    val_score: float  # likewise


class _BySeed[Value]:
    """A property that lists the field of the same name of each `Run`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, result: "Result | None", owner: type) -> list[Value]:
        return [] if result is None else [getattr(run, self._name) for run in result.runs]


@dataclass(frozen=True)
class Result:
    """What `fit` returns: a run for each seed, their scores by seed, and the `best` model."""

    runs: list[Run]
    settings: Settings
    backend: str
    seconds: float
    split: str  # "stratified", "paper" or "masks"
    metric: str
    preprocessing: str  # a description of what was done to the features
    unlabelled_count: int

    test_score = _BySeed[float]()
    val_score = _BySeed[float]()
    baseline_score = _BySeed[float]()
    test_accuracy = _BySeed[float]()
    val_accuracy = _BySeed[float]()
    epochs = _BySeed[int]()

    @property
    def best(self) -> Classifier:
        """The model of the seed with the best validation score."""
        return max(self.runs, key=lambda run: get_sign(self.metric) * run.val_score).classifier


def compute_mean_and_margin(values: list[float]) -> tuple[float, float]:
    """The mean, and its larger distance to an end of its 95% bootstrap interval."""
    sample, generator = torch.tensor(values, dtype=torch.float64), torch.Generator().manual_seed(0)
    indices = torch.randint(len(values), (2000, len(values)), generator=generator)
    bounds = sample[indices].mean(1).quantile(sample.new_tensor([0.025, 0.975]))
    return sample.mean().item(), (bounds - sample.mean()).abs().max().item()
