import numpy as np
from torch_geometric.utils import grid, remove_self_loops

from bench.paper import images


def test_exact_filters_match_dense_eigendecomposition():
    edge_index = remove_self_loops(grid(6, 6)[0])[0].numpy()
    adjacency = np.zeros((36, 36))
    adjacency[tuple(edge_index)] = 1
    lam, vectors = np.linalg.eigh(np.eye(36) - adjacency / np.outer(*[adjacency.sum(0) ** 0.5] * 2))
    x = np.random.default_rng(0).random((36, 3))
    for name, filtered in images.compute_exact_filters(edge_index, x).items():
        expected = vectors * images.RESPONSES[name](lam) @ vectors.T @ x
        np.testing.assert_allclose(filtered, expected, atol=1e-12)
