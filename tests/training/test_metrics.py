"""Each metric against its definition in NumPy and SciPy, and as `fit` reports it."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

from jacobiconv_fast.training import fit
from jacobiconv_fast.training.metrics import METRICS
from tests.training.cases import add_masks, make_graph


def compute_expected(metric, logits, y):
    predicted = logits.argmax(1)
    if metric == "accuracy":
        return np.mean(predicted == y)
    if metric == "f1":
        pairs = [(predicted == c, y == c) for c in np.union1d(predicted, y)]
        return np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])
    if logits.shape[1] == 2:
        columns = [(logits[:, 1] - logits[:, 0], y == 1)]
    else:
        columns = [(scipy.special.softmax(logits, 1)[:, c], y == c) for c in np.unique(y)]
    values = []
    for scores, is_positive in columns:
        positives, negatives = scores[is_positive], scores[~is_positive]
        if metric == "auc":
            wins = scipy.stats.mannwhitneyu(positives, negatives).statistic
            values.append(wins / (len(positives) * len(negatives)))
        else:
            values.append(np.mean([is_positive[scores >= score].mean() for score in positives]))
    return np.mean(values)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("metric", METRICS)
def test_metric_equals_definition_with_ties_padding_and_absent_class(metric, class_count):
    logits = torch.randn(9, class_count, dtype=torch.float64)[torch.randint(9, (3, 50))]
    y = torch.randint(min(class_count, 3), (3, 50))
    y[1, 30:] = -1
    expected = [
        compute_expected(metric, rows[labels >= 0].numpy(), labels[labels >= 0].numpy())
        for rows, labels in zip(logits, y, strict=True)
    ]
    assert METRICS[metric](logits, y).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("metric", METRICS)
def test_result_scores_equal_those_of_the_predictions(metric, class_count):
    x = torch.randn(300, 4)
    y = ((x + torch.randn(300, 4))[:, :class_count] + torch.arange(class_count)).argmax(1)
    data = add_masks(make_graph(x, y))
    result = fit(data, metric=metric, seeds=3, epochs=30, patience=8)
    constant = np.tile(np.bincount(y[data.train_mask]).astype(float), (300, 1))
    assert result.best is result.runs[np.argmax(result.val_score)].classifier
    for run in result.runs:
        logits = run.classifier.predict(data).probabilities.double().log().numpy()
        for actual, name, rows, mask in [
            (run.val_score, metric, logits, data.val_mask),
            (run.test_score, metric, logits, data.test_mask),
            (run.baseline_score, metric, constant, data.test_mask),
            (run.val_accuracy, "accuracy", logits, data.val_mask),
            (run.test_accuracy, "accuracy", logits, data.test_mask),
        ]:
            assert actual == pytest.approx(compute_expected(name, rows[mask], y[mask].numpy()))


def test_random_labels_score_at_baseline():
    result = fit(make_graph(torch.randn(1000, 8), (torch.rand(1000) < 0.25).long()), epochs=50)
    assert (result.metric, result.baseline_score) == ("auc", [0.5] * 10)
    assert np.mean(result.test_score) == pytest.approx(0.5, abs=0.07)
    assert np.mean(result.test_accuracy) == pytest.approx(0.75, abs=0.04)


def test_epoch_selected_by_auc_has_calibrated_probabilities():
    x = torch.randn(2000, 2)
    y = (x[:, 0] + torch.randn(2000) > 2).long()
    data = make_graph(x, y)
    probabilities = fit(data, seeds=1, epochs=5).best.predict(data).probabilities
    assert probabilities[:, 1].mean().item() == pytest.approx(y.double().mean().item(), abs=0.02)
