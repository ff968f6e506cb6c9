"""Labels and regression from `fit` to a saved model, with scikit-learn's metrics as expected."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch_geometric.nn import GraphSAGE

from jacobiconv_fast.training import fit, load_model, metrics, save_model
from jacobiconv_fast.training.experiment import Experiment
from jacobiconv_fast.training.tuning import FIRST_SEED, tune
from tests.training.cases import add_masks, assert_no_host_synchronization, make_graph

SKLEARN_METRICS = {
    "accuracy": sk.accuracy_score,
    "auc": partial(sk.roc_auc_score, multi_class="ovr"),
    "ap": sk.average_precision_score,
    "f1": partial(sk.f1_score, average="macro"),
    "rmse": sk.root_mean_squared_error,
    "mae": sk.mean_absolute_error,
}
CASES = [
    *(("labels", metric) for metric in metrics.LABEL_METRICS),
    *(("regression", metric) for metric in metrics.REGRESSION_METRICS),
]


def make_task(task):
    """Two columns that depend on x, with some unlabelled nodes outside the masks."""
    x = torch.randn(300, 4)
    y = x[:, :2] + 0.3 * torch.randn(300, 2)
    data = add_masks(make_graph(x, (y > 0.4).float() if task == "labels" else 50 + 7 * y))
    data.y[:10] = torch.nan
    return data


def compute_expected(metric, prediction, data, mask):
    mask = mask & ~data.y.isnan().any(1)
    return SKLEARN_METRICS[metric](data.y[mask], prediction[metric in ("auc", "ap")][mask])


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("metric", metrics.METRICS)
def test_class_metric_matches_sklearn(metric, class_count):
    logits = torch.randn(9, class_count, dtype=torch.float64)[torch.randint(9, (80,))]
    y, scores = torch.arange(80) % class_count, logits.softmax(1).numpy()
    scores = scores[:, 1] if class_count == 2 else scores
    expected = SKLEARN_METRICS[metric](y, scores if metric in ("auc", "ap") else logits.argmax(1))
    assert metrics.METRICS[metric](logits[None], y[None]).item() == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["auc", "ap", "f1", "rmse", "mae"])
def test_metric_skips_unknown_entries(metric):
    outputs, is_known = torch.randn(2, 60, 3).round(), torch.rand(2, 60, 3) < 0.8
    if metric in metrics.LABEL_METRICS:
        y = torch.randint(2, outputs.shape).where(is_known, -1)
    else:
        y = torch.randn(outputs.shape).double().where(is_known, torch.nan)
    function = sk.f1_score if metric == "f1" else SKLEARN_METRICS[metric]
    predicted = outputs > 0 if metric == "f1" else outputs
    columns = zip(*(tensor.mT.flatten(0, 1) for tensor in (y, predicted, is_known)), strict=True)
    expected = np.reshape([function(a[mask], b[mask]) for a, b, mask in columns], (2, 3)).mean(1)
    actual = (metrics.LABEL_METRICS | metrics.REGRESSION_METRICS)[metric](outputs, y)
    assert actual.tolist() == pytest.approx(expected.tolist())


@pytest.mark.parametrize(("task", "metric"), CASES)
def test_scores_match_saved_model_predictions(tmp_path, task, metric):
    data, progress = make_task(task), []
    result = fit(data, metric=metric, seeds=3, epochs=60, patience=20, on_progress=progress.append)
    select_best = np.argmin if task == "regression" else np.argmax
    run = result.runs[select_best(result.val_score)]
    assert result.best is run.classifier
    assert progress[-1].val_score == pytest.approx(np.mean(result.val_score))
    save_model(result.best, tmp_path)
    classifier = load_model(tmp_path)
    prediction = classifier.predict(data)
    assert (classifier.task, result.unlabelled_count) == (task, 10)
    for score, mask in ((run.val_score, data.val_mask), (run.test_score, data.test_mask)):
        assert score == pytest.approx(compute_expected(metric, prediction, data, mask), rel=1e-5)
    outputs = classifier.to_module()(data.x, data.edge_index)
    train_y = data.y[10:][data.train_mask[10:]]
    if task == "labels":
        torch.testing.assert_close(outputs.sigmoid(), prediction.probabilities)
        constant = torch.zeros(2) if metric == "accuracy" else torch.ones(2)
    else:
        assert prediction.probabilities is None
        torch.testing.assert_close(outputs, prediction.labels)
        constant = train_y.mean(0) if metric == "rmse" else train_y.quantile(0.5, 0)
    baseline = compute_expected(metric, [constant.expand(300, 2)] * 2, data, data.test_mask)
    assert run.baseline_score == pytest.approx(baseline, rel=1e-5)
    assert metrics.get_sign(metric) * (run.test_score - baseline) > 0


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1, 0), (1e12, 0), (1, 1e12)])
def test_regression_at_any_scale(scale, offset):
    x = torch.randn(400, 3, dtype=torch.float64)
    y = scale * (x.sum(1) + 0.1 * torch.randn(400)) + offset
    data = make_graph(x * x.new_tensor([1e-12, 1, 1e12]) + x.new_tensor([0, 1e9, 0]), y)
    result = fit(data, seeds=1, K=2, patience=30)
    assert (result.metric, result.split) == ("rmse", "stratified")
    assert result.test_score[0] < 0.15 * scale
    predictions = result.best.predict(data).labels
    assert predictions.shape == y.shape
    assert (predictions - y).square().mean().sqrt() < 0.15 * scale


@pytest.mark.parametrize("task", ["labels", "regression"])
def test_seed_is_independent_of_group_and_of_test_targets(task):
    data, options = make_task(task), {"epochs": 80, "patience": 3}
    group = fit(data, seeds=4, **options)
    assert len(set(group.epochs)) > 1
    data.y[data.test_mask] = 1
    for run in group.runs:
        alone = fit(data, seeds=[run.seed], **options).runs[0]
        assert (alone.epochs, alone.val_score) == pytest.approx((run.epochs, run.val_score), 1e-4)


@pytest.mark.parametrize("task", ["labels", "regression"])
def test_custom_model(task):
    data = make_task(task)
    result = fit(data, model=lambda i, o: GraphSAGE(i, 8, 2, o), seeds=1, epochs=20)
    expected = compute_expected(result.metric, result.best.predict(data), data, data.test_mask)
    assert result.test_score == pytest.approx([expected], rel=1e-5)


def test_tune_minimizes_errors(tmp_path):
    data = make_task("regression")
    options = {"trials": 8, "seeds": 1, "epochs": 50, "lr": 1e-3, "study": tmp_path / "study.db"}
    result = tune(data, **options)
    assert 0 < result.val_score < result.first_val_score
    again = fit(data, result.settings, seeds=[FIRST_SEED])
    assert again.val_score == pytest.approx([result.val_score])
    assert tune(data, **options).settings == result.settings


@pytest.mark.parametrize(("task", "metric"), CASES)
def test_epoch_has_no_host_synchronization(task, metric):
    assert_no_host_synchronization(Experiment(make_task(task), None, "cpu", metric=metric))


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("regression", {"metric": "auc"}, "one of the metrics rmse, mae"),
        ("labels", {"metric": "mae"}, 'does not apply to task="labels"'),
        ("regression", {"split": "paper"}, 'split="paper" needs classes'),
    ],
)
def test_settings_must_suit_the_task(task, options, message):
    data = make_task(task)
    with pytest.raises(ValueError, match=message):
        fit(make_graph(data.x, data.y), **options)


def test_preset_split_is_random_without_classes():
    data = make_task("regression")
    assert fit(make_graph(data.x, data.y), "cora", seeds=1, epochs=1).split == "stratified"


def test_regression_model_requires_its_target_scaling(tmp_path):
    save_model(fit(make_task("regression"), seeds=1, epochs=1).best, tmp_path)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"calibration": None}))
    with pytest.raises(ValueError, match="is damaged"):
        load_model(tmp_path)
