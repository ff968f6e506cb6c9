"""Mini-batch training from precomputed terms."""

import shutil
import tempfile
from unittest import mock

import pytest
import torch

import jacobiconv_fast as jf
from jacobiconv_fast.data.datasets import generate_graph
from jacobiconv_fast.data.projection import fit_projection
from jacobiconv_fast.models import precomputed
from jacobiconv_fast.training import MODELS, fit, load_model, save_model
from jacobiconv_fast.training.tuning import tune
from tests.training.cases import add_masks

OPTIONS = {"batch_size": 32, "seeds": 1, "epochs": 4, "K": 3}


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    """The empty directory to which terms of any size are written."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(precomputed, "_MAX_MEMORY_BYTES", 0)
    return tmp_path


@pytest.mark.parametrize("model", [name for name, cls in MODELS.items() if cls.conv_class])
def test_single_batch_matches_full_batch_training(data, model):
    data.x, data.edge_weight = torch.randn(150, 5), torch.rand(data.num_edges)
    data.y[:20] = -1
    options = {"model": model, "seeds": 1, "epochs": 5, "K": 3, "a": 0.5, "gamma_max": 1.5}
    options |= {"normalize_features": False, "weight_decay": 1e-3}
    actual, expected = (fit(data, batch_size=size, **options).runs[0] for size in (150, None))
    assert actual[:4] == expected[:4]
    torch.testing.assert_close(actual.classifier.parameters, expected.classifier.parameters)


@pytest.mark.parametrize("components", [None, 8])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_saved_model_reproduces_scores(data, tmp_path, components, is_sparse):
    noise = 1e3 + torch.randn(150, 2)
    data.y, data.x = data.y + noise[:, 0], torch.cat([data.x, noise], 1)
    data.x = data.x.to_sparse() if is_sparse else data.x
    result = fit(add_masks(data), components=components, **OPTIONS)
    save_model(result.best, tmp_path)
    errors = (load_model(tmp_path).predict(data).labels - data.y)[data.test_mask]
    assert result.test_score == pytest.approx([errors.square().mean().sqrt().item()], rel=1e-4)


def test_propagated_terms_improve_accuracy():
    data = generate_graph(nodes=900, classes=3, words=120)
    with_graph, without = (fit(data, seeds=1, K=K, batch_size=128).test_score[0] for K in (3, 0))
    assert with_graph > without + 0.05


def test_seed_determines_batches_and_dropout(data):
    state, options = torch.get_rng_state(), OPTIONS | {"input_dropout": 0.3, "dropout": 0.3}
    expected = fit(data, **options | {"seeds": 2}).runs[1].classifier.parameters
    assert torch.get_rng_state().equal(state)
    torch.rand(1)
    actual = fit(data, **options | {"seeds": [1]}).best.parameters
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not fit(data, **OPTIONS | {"seeds": [1]}).best.parameters["beta"].equal(actual["beta"])


def test_no_step_reads_more_than_a_batch(data):
    original = jf.JacobiConv.forward_terms
    with mock.patch.object(jf.JacobiConv, "forward_terms", autospec=True) as spy:
        spy.side_effect = original
        fit(data, **OPTIONS | {"batch_size": 20, "epochs": 1})
    sizes = [len(call.args[1]) for call in spy.call_args_list]
    assert sizes == [18] * 5 + [15] * 2 + [20] * 3  # training, validation, and final scoring


def test_terms_file_is_unlinked_before_training(data, temporary_directory):
    listings = []
    result = fit(
        data, on_progress=lambda _: listings.extend(temporary_directory.iterdir()), **OPTIONS
    )
    assert listings == []
    with mock.patch.object(precomputed, "_MAX_MEMORY_BYTES", 2**30):
        torch.testing.assert_close(result.best.parameters, fit(data, **OPTIONS).best.parameters)


def test_interruption_leaves_no_file(data, temporary_directory):
    target = "jacobiconv_fast.ops.linear_operator.LinearOperator.stack"
    with mock.patch(target, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        fit(data, **OPTIONS)
    assert list(temporary_directory.iterdir()) == []


def test_disk_space_is_checked_first(data, temporary_directory):
    usage = shutil.disk_usage(temporary_directory)._replace(free=1000)
    with (
        mock.patch("shutil.disk_usage", return_value=usage),
        mock.patch.object(precomputed, "fit_projection", side_effect=AssertionError),
        pytest.raises(OSError, match=r"MB free.* TMPDIR"),
    ):
        fit(data, components=8, **OPTIONS)


def test_only_a_large_bag_of_words_is_projected_by_default(monkeypatch):
    data = generate_graph(nodes=150, classes=3, words=300)
    assert fit(data, **OPTIONS).settings.components is None
    monkeypatch.setattr(precomputed, "_MAX_EXACT_BYTES", 0)
    result = fit(data, **OPTIONS)
    assert result.preprocessing.endswith(f"projected to {result.settings.components} components")
    data.x = torch.randn(150, 300)
    assert fit(data, **OPTIONS).settings.components is None


def test_projection_spans_leading_singular_vectors():
    x = torch.randn(200, 5) @ torch.randn(5, 40) + 0.01 * torch.randn(200, 40)
    expected, basis = torch.linalg.svd(x).Vh[:5].T, fit_projection(x, 5)
    assert (basis @ basis.T - expected @ expected.T).norm() < 1e-4


def test_tuning_recomputes_terms_for_each_basis(data):
    result = tune(data, trials=8, **OPTIONS)
    assert fit(data, result.settings, seeds=[1000]).val_score == [result.val_score]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 8, "model": "gcn"}, "linear in x, one of jacobiconv"),
        ({"batch_size": 8, "model": torch.nn.Linear}, "linear in x"),
        ({"batch_size": 0}, "bad setting batch_size"),
        ({"components": 8}, "set batch_size"),
    ],
)
def test_invalid_settings(data, options, message):
    with pytest.raises(ValueError, match=message):
        fit(data, **options)
