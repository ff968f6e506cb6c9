import math
import re

import numpy as np
import pytest
import torch
from scipy.special import eval_jacobi, roots_jacobi

import jacobiconv_fast as jf
from jacobiconv_fast import bases, spectral
from tests.oracle import adjacency, assert_close, random_edges, star
from tests.spectral.cases import (
    BASES,
    N,
    compute_dense_conditions,
    decompose_signal,
    evaluate_terms,
    make_ring,
    make_weighted_graph,
)


def compute_jacobi_cost(z, components, K, a, b):
    values = evaluate_terms(lambda k, K, z: eval_jacobi(k, a, b, z), K, z)
    return np.log(compute_dense_conditions(components, values)).mean()


@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize(("edges", "K"), [(200, 0), (200, 10), (200, 18), (1500, 10), (6000, 7)])
def test_condition_matches_the_eigendecomposition(name, edges, K):
    """On the denser graphs the spectrum is narrow, and moments alone would have no digits left."""
    (basis, terms), (graph, matrix) = BASES[name], make_weighted_graph(edges)
    x = torch.randn(N, 4)
    z, components = decompose_signal(x, matrix)
    expected = compute_dense_conditions(components, evaluate_terms(terms, K, z))
    actual = spectral.hessian_condition(x, graph, K, basis)
    np.testing.assert_allclose(actual, np.where(expected > 1e14, np.inf, expected), rtol=1e-5)


def test_batches_and_shared_filter_sum_hessians():
    (basis, terms), (graph, matrix) = BASES["jacobi"], make_weighted_graph()
    x = torch.randn(N, 5) * torch.arange(5.0)
    z, components = decompose_signal(x, matrix)
    pooled = np.linalg.norm(components, axis=1, keepdims=True)
    expected = torch.from_numpy(compute_dense_conditions(pooled, evaluate_terms(terms, 10, z)))
    assert_close(spectral.hessian_condition(x, graph, 10, basis, shared_filter=True), expected)
    assert_close(spectral.hessian_condition(x.T[..., None], graph, 10, basis), expected)


@pytest.mark.parametrize("name", BASES)
def test_singular_channel_has_infinite_condition(name):
    angle = 2 * math.pi / 40 * torch.arange(40, dtype=torch.float64)
    few = [0 * angle, torch.cos(10 * angle), torch.cos(angle) + torch.cos(7 * angle)]
    x = torch.stack([*few, torch.randn_like(angle)], 1)
    actual = spectral.hessian_condition(x, make_ring(40), 2, BASES[name][0])
    assert actual.isinf().tolist() == [True, True, True, False]
    assert spectral.hessian_condition(x[:4], make_ring(4), 10, BASES[name][0]).isinf().all()


@pytest.mark.parametrize(("a", "b"), [(0, 0), (-0.9, 0.5), (1.5, -0.25), (8, 12)])
def test_suggest_ab_recovers_the_weight_of_a_signal(a, b):
    z, weights = (torch.from_numpy(part) for part in roots_jacobi(40, a, b))
    graph = jf.Graph(torch.arange(40).expand(2, -1), z, normalization=None)
    actual = spectral.suggest_ab(weights.sqrt()[:, None], graph, 10)
    np.testing.assert_allclose(np.add(actual, 1), (a + 1, b + 1), rtol=0.03)


@pytest.mark.parametrize(("edges", "offset"), [(200, 0), (200, 3), (500, 0), (2500, 0)])
def test_suggest_ab_matches_grid_search(edges, offset):
    (graph, matrix), x = make_weighted_graph(edges), torch.randn(N, 3) + offset
    z, components = decompose_signal(x, matrix)
    axis = np.geomspace(0.01, 60, 45) - 1
    least = min(compute_jacobi_cost(z, components, 8, a, b) for a in axis for b in axis)
    assert compute_jacobi_cost(z, components, 8, *spectral.suggest_ab(x, graph, 8)) < least + 0.01


def test_suggest_ab_ignores_singular_channels():
    graph, x = make_weighted_graph()[0], torch.randn(N, 2)
    with_zeros = torch.cat([x, torch.zeros(N, 1)], 1)
    assert spectral.suggest_ab(with_zeros, graph, 6) == spectral.suggest_ab(x, graph, 6)
    with pytest.raises(ValueError, match="lower K"):
        spectral.suggest_ab(torch.randn(31, 2), star(30), 6)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("K", [0, 1, 20])
def test_orthonormal_basis_has_identity_hessian(K, channels):
    (graph, matrix), x = make_weighted_graph(), torch.randn(N, channels, dtype=torch.float64)
    before = x.clone()
    basis = spectral.orthonormal_basis(x, graph, K)
    z, components = (torch.from_numpy(part) for part in decompose_signal(x, matrix))
    terms = basis.evaluate(z, K) * components.norm(dim=1, keepdim=True) / x.norm()
    assert_close(terms.T @ terms, torch.eye(K + 1, dtype=torch.float64))
    assert spectral.hessian_condition(x, graph, K, basis, shared_filter=True) == pytest.approx(1)
    assert torch.equal(x, before)


@pytest.mark.parametrize("edge_index", [star(N - 1), random_edges(N, 3000, symmetric=True)])
def test_orthonormal_basis_error_reports_max_degree(edge_index):
    x = torch.randn(N, 1, dtype=torch.float64)
    with pytest.raises(ValueError, match="lower K from 40") as exception_info:
        spectral.orthonormal_basis(x, edge_index, 40)
    K = int(re.findall(r"\d+", str(exception_info.value))[-1])
    basis = spectral.orthonormal_basis(x, edge_index, K)
    z, components = map(torch.from_numpy, decompose_signal(x, adjacency(edge_index, N)))
    terms = basis.evaluate(z, K) * components / x.norm()
    assert K >= 2
    assert_close(terms.T @ terms, torch.eye(K + 1, dtype=torch.float64), 1e-6)


def test_invalid_input():
    with pytest.raises(ValueError, match="all zeros"):
        spectral.orthonormal_basis(torch.zeros(5, 1), make_ring(5), 1)
    with pytest.raises(ValueError, match="limit of 128"):
        spectral.suggest_ab(torch.ones(5, 1), make_ring(5), 129)
    with pytest.raises(TypeError, match="basis must be"):
        spectral.hessian_condition(torch.ones(5, 1), make_ring(5), 1, bases.Jacobi)
