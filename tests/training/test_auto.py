"""`model="auto"`, in `fit` and in `tune`."""

from statistics import fmean
from unittest import mock

import optuna
import pytest
import torch

from jacobiconv_fast.training import fit, fitting
from jacobiconv_fast.training.portfolio import list_candidates
from jacobiconv_fast.training.settings import resolve_settings
from jacobiconv_fast.training.storage import save_preset
from jacobiconv_fast.training.tuning import FIRST_SEED, tune
from tests.training.cases import add_masks, make_graph

OPTIONS = {"seeds": 2, "epochs": 40, "hidden": 8}


@pytest.fixture
def nonlinear_data():
    """The class is the sign of a product of features, which no linear model can predict."""
    x = torch.randn(400, 2)
    return add_masks(make_graph(x, (x.prod(1) > 0).long()))


@pytest.mark.parametrize("task", ["classes", "regression"])
def test_winner_beats_default_and_is_a_preset(nonlinear_data, tmp_path, task):
    data, progress = nonlinear_data, []
    data.y = data.y if task == "classes" else data.x[:, 0].abs()
    result = fit(data, model="auto", on_progress=progress.append, **OPTIONS)
    score, default_score = fmean(result.test_score), fmean(fit(data, **OPTIONS).test_score)
    assert score > default_score + 0.2 if task == "classes" else score < 0.7 * default_score
    save_preset(result.settings, tmp_path / "winner.json")
    assert fit(data, tmp_path / "winner.json", seeds=2).test_score == result.test_score
    done = [update.done for update in progress]
    assert done == sorted(done)
    assert {update.total for update in progress} == {done[-1]}


def test_selection_ignores_test_labels(nonlinear_data):
    data, options = nonlinear_data, OPTIONS | {"epochs": 10}
    before = fit(data, model="auto", **options)
    data.y[data.test_mask] ^= 1
    after = fit(data, model="auto", **options)
    assert (after.settings, after.val_score) == (before.settings, before.val_score)


def test_given_settings_apply_to_each_candidate():
    settings = resolve_settings(resolve_settings(model="auto", K=10), patience=7)
    candidates = list_candidates(settings)
    assert candidates[0] == resolve_settings(patience=7)
    assert {(candidate.K, candidate.patience) for candidate in candidates} == {(10, 7)}
    assert len({candidate.weight_decay for candidate in candidates}) > 1


def test_batch_size_selects_among_linear_models(data):
    result = fit(data, model="auto", batch_size=50, seeds=1, epochs=2)
    assert result.settings.model in ("jacobiconv", "fullcoef")


def test_diverged_candidate_is_skipped(data):
    stable, unstable = (resolve_settings(lr=lr, lr_beta=lr, epochs=5) for lr in (0.01, 1e30))
    with mock.patch.object(fitting, "list_candidates", return_value=[unstable, stable]):
        assert fit(data, model="auto", seeds=1).settings.lr == 0.01
    with (
        mock.patch.object(fitting, "list_candidates", return_value=[unstable]),
        pytest.raises(FloatingPointError, match="diverged"),
    ):
        fit(data, model="auto", seeds=1)


def test_tune_selects_the_model_and_resumes(nonlinear_data, tmp_path):
    options = OPTIONS | {"model": "auto", "seeds": 1, "study": tmp_path / "study.db"}
    candidates = list_candidates(resolve_settings(model="auto"))
    assert tune(nonlinear_data, trials=3, **options).trials == 3
    result = tune(nonlinear_data, trials=len(candidates) + 4, **options)
    assert result.first_settings.model == "jacobiconv" != result.settings.model
    again = fit(nonlinear_data, result.settings, seeds=[FIRST_SEED])
    assert again.val_score == [result.val_score]
    trials = optuna.load_study(study_name=None, storage=f"sqlite:///{options['study']}").trials
    models = [trial.user_attrs["settings"]["model"] for trial in trials[: len(candidates)]]
    assert sorted(models) == sorted(candidate.model for candidate in candidates)
