"""The native edge scan and its tensor fallback, compared with dense matrices."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.utils import sort_edge_index, to_undirected

import jacobiconv_fast as jf
from jacobiconv_fast.graph import Convention, scan
from jacobiconv_fast.graph.inputs import read_edges
from tests import oracle

CONVENTIONS = st.builds(
    Convention,
    st.sampled_from(["sym", "rw", None]),
    st.sampled_from(["keep", "drop", "add", "fill", "reset"]),
    st.sampled_from(["in", "out", "in_or_out"]),
    st.booleans(),
).filter(lambda convention: convention.degree != "in_or_out" or convention.normalization == "sym")
parametrize_scan = pytest.mark.parametrize("native", [True, False], ids=["native", "tensors"])


def dense_operator(edge_index, weight, nodes, convention):
    rows, cols = edge_index if convention.reverse else edge_index.flip(0)
    matrix = torch.sparse_coo_tensor(torch.stack([rows, cols]), weight, (nodes, nodes)).to_dense()
    if convention.loops in ("drop", "fill", "reset"):
        matrix.fill_diagonal_(0)
    if convention.loops in ("add", "fill", "reset"):
        matrix += torch.eye(nodes)
    for row, col, value in zip(rows, cols, weight, strict=True):
        if convention.loops == "fill" and row == col:
            matrix[row, row] = value
    degree = matrix.sum(0 if convention.degree == "out" else 1)
    if convention.degree == "in_or_out":
        degree = degree.where(degree != 0, matrix.sum(0))
    inverse = degree.reciprocal().nan_to_num(posinf=0)
    if convention.normalization == "sym":
        return inverse.sqrt()[:, None] * matrix * inverse.sqrt()
    if convention.normalization == "rw":
        return matrix * (inverse[:, None] if convention.degree == "in" else inverse)
    return matrix


@parametrize_scan
@given(
    nodes=st.integers(1, 6),
    edges=st.sampled_from([0, 1, 3, 8, 400]),
    seed=st.integers(0, 99),
    order=st.sampled_from(["any", "by source", "by target"]),
    symmetric=st.booleans(),
    weighted=st.booleans(),
    convention=CONVENTIONS,
)
def test_conventions_match_dense_operator(
    native, nodes, edges, seed, order, symmetric, weighted, convention
):
    edge_index = oracle.random_edges(nodes, edges, seed, symmetric)
    if order != "any":
        edge_index = sort_edge_index(edge_index, sort_by_row=order == "by source")
    weight = 1 + weighted * torch.arange(edge_index.shape[1]).double().sin()
    with mock.patch.object(scan, "_is_native", return_value=native):
        graph = jf.Graph.from_edges(read_edges(edge_index, weight), nodes, convention, False)
    eye = torch.eye(nodes).double().requires_grad_()
    matrix = jf.poly_stack(eye, graph, 1, jf.bases.Monomial())[:, 1]
    expected = dense_operator(edge_index, weight, nodes, convention)
    torch.testing.assert_close(matrix, expected)
    torch.testing.assert_close(torch.autograd.grad(matrix, eye, eye)[0], expected.T)


@parametrize_scan
def test_symmetry_detection_on_sorted_edges(native):
    def is_symmetric(edge_index):
        with mock.patch.object(scan, "_is_native", return_value=native):
            return jf.Graph(sort_edge_index(edge_index)).matrix.is_symmetric

    edge_index = to_undirected(oracle.random_edges(30, 80))
    ring = torch.stack([torch.arange(5), torch.arange(5).roll(1)])
    assert is_symmetric(edge_index)
    assert not is_symmetric(ring)
    assert not is_symmetric(torch.cat([ring, ring.flip(0), ring], 1))


@pytest.mark.parametrize("dim", [1, 2], ids=["halves", "neighbours"])
def test_symmetry_detection_on_unsorted_edges(dim):
    half = oracle.random_edges(30, 80)
    edge_index = torch.stack([half, half.flip(0)], dim).flatten(1)
    assert jf.Graph(edge_index).matrix.is_symmetric
    assert not jf.Graph(torch.cat([edge_index, half[:, :1]], 1)).matrix.is_symmetric
    for index in ((0, 0), (1, 0), (0, -1), (1, -1)):
        edited = edge_index.clone()
        edited[index] = 30
        assert not jf.Graph(edited).matrix.is_symmetric


@parametrize_scan
@pytest.mark.parametrize("node", [-1, 4, 2**32 + 1])
def test_index_out_of_range(native, node):
    with (
        mock.patch.object(scan, "_is_native", return_value=native),
        pytest.raises(IndexError, match=f"node {node}, but there are 4"),
    ):
        jf.Graph(torch.tensor([[0, 1], [2, node]]), num_nodes=4)


def test_multithreaded_edge_copy(threads):
    threads(2)
    edge_index = oracle.random_edges(50, 1_200_000)
    assert torch.equal(torch.stack(jf.Graph(edge_index).get_edges()[:2]), edge_index)
    edge_index[1, -1] = 50
    with pytest.raises(IndexError, match="node 50, but there are 50"):
        jf.Graph(edge_index, num_nodes=50)
