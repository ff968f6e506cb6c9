"""Builds a drop-in beside PyG's class, and compares their results."""

import torch
from hypothesis import strategies as st
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

import jacobiconv_fast as jf
from tests import oracle

FLOWS = st.sampled_from(["source_to_target", "target_to_source"])


def make_layer_pair(name, **arguments):
    """Return this package's layer and PyG's, after a state dict round trip through both."""
    source_layer, jf_layer, pyg_layer = (
        getattr(package, name)(**arguments).double() for package in (pyg, jf, pyg)
    )
    for parameter in source_layer.parameters():
        torch.nn.init.normal_(parameter)
    jf_layer.load_state_dict(source_layer.state_dict())
    pyg_layer.load_state_dict(jf_layer.state_dict())
    assert repr(jf_layer) == repr(pyg_layer)
    return jf_layer, pyg_layer


def compute_results(layer, out, *leaves):
    leaves = [leaf for leaf in (*leaves, *layer.parameters()) if leaf is not None]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    grad = torch.arange(out.numel()).double().sin().view(out.shape).to(out.device)
    return [out, *torch.autograd.grad(out, leaves, grad, materialize_grads=True)]


def assert_matches_pyg(actual_values, expected_values):
    """PyG's gradient is NaN around a node of degree zero, where `actual_values` must be finite."""
    for value, expected in zip(actual_values, expected_values, strict=True):
        expected = expected.where(expected.isfinite(), value.detach())
        torch.testing.assert_close(value, expected, rtol=1e-9, atol=1e-9)


@st.composite
def draw_graph(draw):
    """Draw a directed graph with a self-loop, a duplicate and an isolated node, and its weights."""
    nodes, seed = draw(st.integers(2, 12)), draw(st.integers(0, 2**16))
    torch.manual_seed(seed)
    edge_index = oracle.random_edges(nodes - 1, draw(st.integers(0, 40)), seed)
    edge_index = torch.cat([torch.tensor([[0], [0]]), edge_index, edge_index[:, :1]], 1)
    kind = draw(st.sampled_from(["none", "fixed", "learnt"]))
    if kind == "learnt":  # PyG gives a gradient to each of a node's loops, though one is used.
        is_loop = edge_index[0] == edge_index[1]
        edge_index = torch.cat([edge_index[:, :1], edge_index[:, ~is_loop]], 1)
    weight = (torch.rand(edge_index.shape[1]).double() + 0.2).requires_grad_(kind == "learnt")
    return edge_index, None if kind == "none" else weight, nodes


EDGE_LISTS = {
    "int64": lambda layer, edges, weight, n: (edges, weight),
    "int32": lambda layer, edges, weight, n: (edges.int(), weight),
    "strided": lambda layer, edges, weight, n: (edges.T.contiguous().T, weight),
    "EdgeIndex": lambda layer, edges, weight, n: (EdgeIndex(edges, sparse_size=(n, n)), weight),
    "Graph": lambda layer, edges, weight, n: (layer.prepare(edges, weight, n),),
}


class SparseTensor:
    """Stub of `torch_sparse.SparseTensor`, which is not installed with PyG."""

    def __init__(self, matrix, has_values=True):
        self.matrix, self.has_values = matrix.to_sparse(), has_values

    def coo(self):
        return *self.matrix.indices(), self.matrix.values() if self.has_values else None

    def has_value(self):
        return self.has_values

    def sparse_sizes(self):
        return tuple(self.matrix.shape)
