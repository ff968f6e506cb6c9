"""Default preprocessing, dropout and layout, for tables and bags of words."""

import numpy as np
import pytest
import torch

from jacobiconv_fast.backends import masks
from jacobiconv_fast.data import dense_dropout, features
from jacobiconv_fast.training import fit
from tests.training.cases import add_masks, make_graph

N = 1000
Y = torch.arange(N) % 2


def make_signal():
    return (2 * Y - 1 + 0.3 * torch.randn(N))[:, None]


def make_words(column_count=200):
    return (torch.rand(N, column_count) < 0.05).float()


def make_income():
    return 5e4 + 1e4 * torch.randn(N, 1)


SEPARABLE_FEATURES = {
    "counts": lambda: torch.poisson((0.2 + 0.8 * Y)[:, None].expand(-1, 20)),
    "wide counts": lambda: torch.poisson((0.02 + 0.06 * Y)[:, None].expand(-1, 500)),
    "income": lambda: torch.cat([make_signal(), make_income()], 1),
    "tiny": lambda: 1e-9 * make_signal(),
    "offset": lambda: 1.7e9 + make_signal().double(),
    "constant column": lambda: torch.cat([make_signal(), torch.full((N, 1), 1e6)], 1),
    "words and income": lambda: torch.cat(
        [Y[:, None].expand(-1, 9), make_words(), make_income()], 1
    ),
    "words and signal": lambda: torch.cat([make_words(), 5e4 + 1e4 * make_signal()], 1).to_sparse(),
}


@pytest.mark.parametrize("name", SEPARABLE_FEATURES)
def test_defaults_learn_separable_features(name):
    result = fit(make_graph(SEPARABLE_FEATURES[name](), Y), seeds=2, epochs=100)
    assert np.mean(result.test_accuracy) > 0.95


@pytest.mark.parametrize(
    ("make_features", "expected"),
    [
        (make_words, (0.5, 0.5)),
        (lambda: make_words().to_sparse(), (0.5, 0.5)),
        (lambda: torch.eye(20)[torch.randint(20, (N, 8))].flatten(1), (0.2, 0.0)),
        (lambda: torch.randn(N, 128), (0.2, 0.0)),
        (lambda: torch.randn(N, 8), (0.0, 0.0)),
    ],
    ids=["words", "sparse words", "one-hot", "embeddings", "table"],
)
def test_default_dropout(make_features, expected):
    settings = fit(make_graph(make_features(), Y), seeds=1, epochs=1).settings
    assert (settings.input_dropout, settings.dropout) == expected


@pytest.mark.parametrize("column_count", [5, 200])
def test_scaling_is_fitted_on_training_nodes(column_count):
    data = add_masks(make_graph(3 * make_words(column_count), Y))
    data.x[:, 0] = make_income()[:, 0]
    train_x = data.x[data.train_mask].double()
    data.x[~data.train_mask] *= 100
    shift, scale = train_x.mean(0), 1 / train_x.std(0, correction=0)
    if column_count == 200:
        shift[1:], scale[1:] = 0, 1 / train_x[:, 1:].sum(1).mean()
    scaling = fit(data, seeds=1, epochs=1).best.scaling
    torch.testing.assert_close(tuple(scaling), (shift, scale))


def test_dense_dropout_has_independent_blocks_and_the_gradient_of_its_masks(monkeypatch):
    monkeypatch.setattr(features, "_SMALL_VALUE_COUNT", 0)
    monkeypatch.setattr(dense_dropout, "_BLOCK_ELEMENTS", 300 * 8)
    x, keys = 1 + torch.rand(N, 8), masks.generate_keys(2)
    stored = features.FeatureMatrix(x, x.device)
    dropped = stored.multiply(torch.eye(8)[:, None].expand(-1, 2, -1), None, keys, 0.5)
    is_kept = dropped != 0
    torch.testing.assert_close(dropped, 2 * x[:, None] * is_kept)
    for first, second in [(is_kept[:300], is_kept[300:600]), is_kept.unbind(1)]:
        assert (first & second).float().mean().item() == pytest.approx(0.25, abs=0.03)
    weight, grad = torch.randn(8, 2, 3, requires_grad=True), torch.randn(N, 2, 3)
    stored.multiply(weight, None, keys, 0.5).backward(grad)
    expected = torch.einsum("nsf,nsc->fsc", dropped, grad)
    assert (weight.grad - expected).norm() < 1e-5 * expected.norm()


def test_explicit_normalize_features_disables_scaling(data):
    for normalize in (True, False):
        assert fit(data, seeds=1, epochs=1, normalize_features=normalize).best.scaling is None
    with pytest.raises(ValueError, match="both true"):
        fit(data, normalize_features=True, scale_features=True)


@pytest.mark.parametrize(("density", "is_sparse"), [(0.1, True), (0.3, False), (0.49, False)])
def test_large_features_are_sparse_only_if_that_is_smaller(monkeypatch, density, is_sparse):
    monkeypatch.setattr(features, "_SMALL_VALUE_COUNT", 1000)
    x = (torch.rand(N, 200) < density).float()
    assert features.prefers_sparse_layout(x, is_sparse_faster=True) == is_sparse
