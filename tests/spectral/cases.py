"""Small graphs, and their spectra from an independent dense eigendecomposition."""

import numpy as np
import torch
from scipy import special

import jacobiconv_fast as jf
from jacobiconv_fast import bases
from tests.oracle import adjacency, random_edges

N = 120

# Each basis beside its terms from SciPy, as a function of (k, K, z).
BASES = {
    "monomial": (bases.Monomial(), lambda k, K, z: z**k),
    "chebyshev": (bases.Chebyshev(), lambda k, K, z: special.eval_chebyt(k, z)),
    "second kind": (bases.Chebyshev(2), lambda k, K, z: special.eval_chebyu(k, z)),
    "jacobi": (bases.Jacobi(1.5, -0.25), lambda k, K, z: special.eval_jacobi(k, 1.5, -0.25, z)),
    "bernstein": (
        bases.Bernstein(),
        lambda k, K, z: special.comb(K, k) * ((1 + z) / 2) ** (K - k) * ((1 - z) / 2) ** k,
    ),
}


def evaluate_terms(terms, K, z):
    return terms(np.arange(K + 1), K, np.asarray(z)[:, None])


def make_weighted_graph(edges=200, seed=0):
    """A Graph with shuffled, duplicate and weighted edges, loops and isolated nodes, and its Â."""
    edge_index = random_edges(N, edges, seed, symmetric=True)
    generator = torch.Generator().manual_seed(seed)
    weight = (torch.rand(edges, generator=generator, dtype=torch.float64) + 0.1).repeat(2)
    order = torch.randperm(2 * edges, generator=generator)
    edge_index, weight = edge_index[:, order], weight[order]
    return jf.Graph(edge_index, weight, N), adjacency(edge_index, N, weight)


def make_ring(nodes):
    steps = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
    return torch.cat([steps, steps.flip(0)], 1)


def decompose_signal(x, matrix):
    """The eigenvalues z of Â, and the components of `x` along its eigenvectors."""
    z, vectors = np.linalg.eigh(matrix.to_dense().numpy())
    return z.clip(-1, 1), vectors.T @ x.double().numpy()


def compute_dense_conditions(components, values):
    """Equation 6 for each channel, from the terms' `values` at the eigenvalues."""
    terms = components.T[:, :, None] * values
    return np.linalg.cond(terms / np.linalg.norm(terms, axis=1, keepdims=True)) ** 2
