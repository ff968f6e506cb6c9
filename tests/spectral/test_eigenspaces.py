import math

import numpy as np
import pytest
import torch

from jacobiconv_fast import spectral
from tests.oracle import star
from tests.spectral.cases import N, decompose_signal, make_ring, make_weighted_graph


def test_ring_has_double_eigenvalues():
    actual = spectral.universality(torch.randn(12, 2), make_ring(12))
    assert actual == (0, 5, 7)
    assert actual.multiple_share == 5 / 7


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sinusoids_have_missing_frequencies(dtype):
    angle = 2 * math.pi / 12 * torch.arange(12, dtype=torch.float64)
    # One wave covers its whole eigenspace, and a channel counts whatever its scale.
    x = torch.stack([1e9 + 0 * angle, 1e-9 * torch.cos(angle + 1), 0 * angle], 1).to(dtype)
    assert spectral.universality(x, make_ring(12)).missing == 12 - 1 - 2
    assert spectral.universality(x.to_sparse_csr(), make_ring(12)).missing == 12 - 1 - 2


def test_symmetric_star_features_miss_eigenspace():
    assert spectral.universality(torch.ones(9, 1), star(8)) == (7, 1, 3)


def test_counts_match_numpy_on_a_weighted_graph():
    (graph, matrix), x = make_weighted_graph(edges=90), torch.randn(N, 2)
    _, counts = np.unique(decompose_signal(x, matrix)[0].round(9), return_counts=True)
    assert (counts > 1).any()
    assert spectral.universality(x, graph) == (0, (counts > 1).sum(), len(counts))


def test_tolerance_merges_eigenvalues():
    assert spectral.universality(torch.randn(12, 1), make_ring(12), tolerance=0.2).distinct == 5
    with pytest.raises(ValueError, match="tolerance must be"):
        spectral.universality(torch.randn(12, 1), make_ring(12), tolerance=math.nan)


def test_large_graph_is_rejected():
    nodes = spectral.MAX_DENSE_NODES + 1
    with pytest.raises(ValueError, match="limit of 10,000"):
        spectral.universality(torch.ones(nodes, 1), make_ring(nodes))
