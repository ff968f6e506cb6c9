import math

import numpy as np
import pytest
import torch
from scipy.special import eval_chebyt

from jacobiconv_fast import spectral
from jacobiconv_fast.spectral import signals
from tests.oracle import assert_close
from tests.spectral.cases import N, decompose_signal, evaluate_terms, make_ring, make_weighted_graph


@pytest.mark.parametrize("count", [1, 2, 21])
def test_moments_match_the_eigendecomposition(count, target):
    (graph, matrix), x = make_weighted_graph(), torch.randn(2, N, 3)
    z, components = decompose_signal(x, matrix)
    values = evaluate_terms(lambda k, K, z: eval_chebyt(k, z), count - 1, z)
    expected = torch.from_numpy(values.T @ (components**2).sum(0))
    assert_close(
        spectral.chebyshev_moments(x.to(target.device), graph.to(target.device), count), expected
    )


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo, torch.sparse_csr])
def test_blocked_moments_match_unblocked(layout, monkeypatch):
    graph, _ = make_weighted_graph()
    x = torch.randn(N, 40) * (torch.rand(N, 40) < 0.1)
    expected = spectral.chebyshev_moments(x, graph, 9)
    monkeypatch.setattr(signals, "_BLOCK_ELEMENTS", 1)
    given = x if layout == torch.strided else x.to_sparse(layout=layout)
    assert_close(spectral.chebyshev_moments(given, graph, 9), expected)


@pytest.mark.parametrize("count", [32, 128, 512])
def test_density_resolution(count):
    (graph, matrix), x = make_weighted_graph(), torch.randn(N, 3)
    z, components = decompose_signal(x, matrix)
    actual = spectral.signal_density(x, graph, count, bins=4000)
    ends = actual.lam.numpy() + 1 / 4000
    exact = (1 - z <= ends[:, None]) @ components**2
    # The area between two cumulative curves is how far the energy has moved on average.
    moved = 2 * np.abs(actual.cumulative().numpy() - exact).mean(0) / exact[-1]
    assert (moved < math.pi / count).all()
    assert (actual.density >= 0).all()
    assert_close(actual.cumulative()[-1], x.double().square().sum(0))


@pytest.mark.parametrize("waves", [0, 10, 25, 50])
def test_sinusoid_peaks_at_its_frequency(waves):
    x = torch.cos(2 * math.pi * waves / 100 * torch.arange(100.0))[:, None]
    lam, density = spectral.signal_density(x, make_ring(100), 200)
    assert lam[density.argmax()] == pytest.approx(1 - math.cos(2 * math.pi * waves / 100), abs=0.01)


def test_edgeless_graph_density():
    lam, density = spectral.signal_density(torch.ones(5, 1), torch.empty(2, 0).long(), bins=101)
    assert lam[density.argmax()] == pytest.approx(1)


@pytest.mark.parametrize("keywords", [{"num_moments": 0}, {"num_moments": 10**6}, {"bins": 0}])
def test_invalid_counts(keywords):
    with pytest.raises(ValueError, match=f"{next(iter(keywords))} must be"):
        spectral.signal_density(torch.ones(5, 1), make_ring(5), **keywords)
