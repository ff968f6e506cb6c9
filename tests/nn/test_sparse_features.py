"""The drop-ins on constant dense features that are mostly zeros, against the installed PyG."""

from unittest import mock

import pytest
import torch

import jacobiconv_fast as jf
from jacobiconv_fast.backends.cpu.features import CpuFeatureEntries
from jacobiconv_fast.nn import powers
from tests import oracle
from tests.nn.comparison import assert_matches_pyg, compute_results, make_layer_pair

N, FEATURES = 150, 600
EDGES = oracle.random_edges(N, 300)
LAYERS = [
    ("GCNConv", {}),
    ("MixHopConv", {}),
    ("MixHopConv", {"powers": [2, 1]}),
    ("ARMAConv", {"num_stacks": 2, "num_layers": 3}),
    ("ARMAConv", {"num_layers": 2, "shared_weights": True, "bias": False}),
    ("SGConv", {"K": 2}),
    ("SGConv", {"cached": True}),
    ("SSGConv", {"alpha": 0.2}),
    ("TAGConv", {}),
    ("ChebConv", {"K": 3}),
]
parametrize_layers = pytest.mark.parametrize(("name", "options"), LAYERS, ids=str)


def generate_features(*batch):
    torch.manual_seed(0)
    return torch.randn(*batch, N, FEATURES).double() * (torch.rand(*batch, N, FEATURES) < 0.02)


@pytest.fixture(autouse=True)
def scan_cached_features_of_any_size():
    with mock.patch.object(powers, "_MIN_SCANNED_ELEMENTS", 0):
        yield


def make_layers(name, options):
    return make_layer_pair(name, in_channels=FEATURES, out_channels=8, **options)


def record_scans():
    return mock.patch.object(
        CpuFeatureEntries, "fill", autospec=True, side_effect=CpuFeatureEntries.fill
    )


@parametrize_layers
@pytest.mark.parametrize("batch", [(), (2,)])
def test_features_are_scanned_once(name, options, batch):
    x, (jf_layer, pyg_layer) = generate_features(*batch), make_layers(name, options)
    with record_scans() as scan:
        actual = compute_results(jf_layer, jf_layer(x, EDGES))
    assert scan.call_count == 1
    assert_matches_pyg(actual, compute_results(pyg_layer, pyg_layer(x, EDGES)))


@parametrize_layers
def test_features_and_result_may_be_overwritten(name, options):
    jf_layer, pyg_layer = make_layers(name, options)
    x = generate_features()
    out = jf_layer(x, EDGES).mul_(2)
    x.add_(1)
    expected = compute_results(pyg_layer, 2 * pyg_layer(generate_features(), EDGES))
    assert_matches_pyg(compute_results(jf_layer, out), expected)


def test_small_cached_features_are_not_scanned():
    x, (jf_layer, pyg_layer) = generate_features(), make_layers("SGConv", {"cached": True})
    with record_scans() as scan, mock.patch.object(powers, "_MIN_SCANNED_ELEMENTS", x.numel() + 1):
        actual = compute_results(jf_layer, jf_layer(x, EDGES))
    assert not scan.called
    assert_matches_pyg(actual, compute_results(pyg_layer, pyg_layer(x, EDGES)))


def test_cached_features_with_mismatched_weight():
    layer = jf.SGConv(FEATURES + 1, 8, cached=True).double()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(generate_features(), EDGES)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_arma_dropout_distribution(requires_grad):
    """With V = I and W = 0 the result is dropout(x)."""
    layer = jf.ARMAConv(FEATURES, FEATURES, act=None, dropout=0.25, bias=False).double()
    with torch.no_grad():
        layer.init_weight.zero_()
        layer.root_weight.copy_(torch.eye(FEATURES))
    x = generate_features().requires_grad_(requires_grad)
    out = layer(x, EDGES)
    is_kept = out != 0
    torch.testing.assert_close(out, x * is_kept / 0.75)
    assert is_kept.sum() / x.count_nonzero() == pytest.approx(0.75, abs=0.04)
    torch.testing.assert_close(layer.eval()(x, EDGES), x)
