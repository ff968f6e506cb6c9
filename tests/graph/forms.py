"""A small directed graph, and its operators as dense matrices built with no code of the package."""

import torch

import jacobiconv_fast as jf
from tests import oracle

N, C, K = 7, 3, 3
# Node 0 only sends, node 5 only receives, and node 6 is isolated. Node 2 has a loop.
EDGES = torch.tensor([[0, 0, 1, 2, 2, 3, 4, 4, 3], [1, 3, 2, 2, 4, 1, 3, 5, 5]])
WEIGHT = torch.arange(EDGES.shape[1]).double().cos() + 1.5
X = torch.arange(N * C).double().sin().view(N, C)
COEFFICIENTS, BASIS = torch.tensor([0.5, -1, 2, 0.3]).double(), jf.bases.Jacobi(0.5, 1.5)
NORMALIZATIONS = ["sym", "rw", "col", None]


def to_adjacency(edges=EDGES, weight=None, size=N):
    weight = torch.ones(edges.shape[1]).double() if weight is None else weight
    return weight.new_zeros(size, size).index_put((edges[1], edges[0]), weight, accumulate=True)


def normalize(adjacency, normalization):
    def invert(degrees):
        return degrees.where(degrees != 0, torch.inf).reciprocal()

    in_degree, out_degree = adjacency.sum(-1), adjacency.sum(-2)
    if normalization == "sym":
        degrees = in_degree.where(in_degree != 0, out_degree)
        scale = torch.diag_embed(degrees.where(degrees != 0, torch.inf).rsqrt())
        return scale @ adjacency @ scale
    if normalization == "rw":
        return torch.diag_embed(invert(in_degree)) @ adjacency
    return adjacency @ torch.diag_embed(invert(out_degree)) if normalization else adjacency


def filter_expected(x, matrix):
    return oracle.jacobi_filter(x, matrix, COEFFICIENTS, 0.5, 1.5)


def filter_actual(x, graph, **keywords):
    return jf.poly_filter(x, graph, COEFFICIENTS.to(x.device), BASIS, **keywords)


def run_layer_expected(layer, x, matrix):
    """What a `JacobiProp`, `JacobiConv` or `FullCoefConv` with a = b = 1 gives on `matrix`."""
    prop = getattr(layer, "prop", layer)
    x, gamma = x if prop is layer else layer.lin(x), prop.theta.tanh()
    if prop.beta is not None:
        return oracle.jacobi_filter(x, matrix, prop.beta, 1, 1, gamma)
    signals = enumerate(x.chunk(prop.K + 1, -1))
    return sum(oracle.jacobi_terms(y, matrix, prop.K, 1, 1, gamma)[..., k, :] for k, y in signals)


LAYERS = {
    "JacobiProp": lambda **keywords: jf.JacobiProp(C, K, **keywords).double(),
    "JacobiConv": lambda **keywords: jf.JacobiConv(C, 2, K, **keywords).double(),
    "FullCoefConv": lambda **keywords: jf.FullCoefConv(C, 2, K, **keywords).double(),
}
