"""Following the advice in an error about a graph gives the right result."""

import re

import pytest
import torch
import torch_geometric
from torch.testing import assert_close
from torch_geometric.explain.algorithm.utils import set_masks

import jacobiconv_fast as jf
from tests.graph.forms import (
    EDGES,
    LAYERS,
    WEIGHT,
    N,
    X,
    filter_actual,
    filter_expected,
    normalize,
    run_layer_expected,
    to_adjacency,
)

ADJACENCY = to_adjacency()
EXPECTED = filter_expected(X, normalize(ADJACENCY, "sym"))
WEIGHTED = filter_expected(X, normalize(to_adjacency(weight=WEIGHT), "sym"))
BATCH = torch.stack([ADJACENCY] * 2)


def evaluate_advice(call, edge_index):
    """The value of the expression that `call(edge_index)` says to pass."""
    with pytest.raises((TypeError, ValueError)) as raised:
        call(edge_index)
    expression = re.search(r"pass (?:the two results of )?(\S*edge_index\S*)", str(raised.value))[1]
    return eval(
        expression, {"torch": torch, "torch_geometric": torch_geometric, "edge_index": edge_index}
    )


INPUTS = {
    "float list": lambda: EDGES.float(),
    "int16 list": lambda: EDGES.short(),
    "transposed list": lambda: EDGES.T,
    "transposed float list": lambda: EDGES.T.float(),
    "Python list": EDGES.tolist,
    "NumPy list": EDGES.numpy,
    "NumPy matrix": ADJACENCY.numpy,
    "integer matrix": ADJACENCY.long,
    "boolean matrix": ADJACENCY.bool,
    "integer batch": BATCH.long,
    "sparse batch": BATCH.to_sparse,
    "CSR batch": BATCH.to_sparse_csr,
    "hybrid matrix": lambda: ADJACENCY.to_sparse(1),
    "block matrix": lambda: ADJACENCY.to_sparse_bsr((1, 1)),
}


@pytest.mark.parametrize("name", INPUTS)
def test_conversion(name):
    actual = filter_actual(
        X, evaluate_advice(lambda graph: filter_actual(X, graph), INPUTS[name]())
    )
    assert_close(actual, EXPECTED.expand_as(actual))


def test_two_float_edges():
    edges = evaluate_advice(lambda graph: filter_actual(X, graph), EDGES[:, :2].float())
    assert_close(filter_actual(X, edges), filter_expected(X, normalize(to_adjacency(edges), "sym")))


def test_preparing_a_batch():
    assert_close(filter_actual(X, jf.Graph(evaluate_advice(jf.Graph, BATCH))), EXPECTED)


@pytest.mark.parametrize("adjacency", [ADJACENCY, BATCH], ids=["matrix", "batch"])
def test_dense_matrix_in_a_drop_in(adjacency):
    layer = jf.APPNP(2, 0.1, add_self_loops=False)
    expected = torch_geometric.nn.APPNP(2, 0.1, add_self_loops=False)(X, EDGES)
    assert_close(layer(X, evaluate_advice(lambda graph: layer(X, graph), adjacency)), expected)


def test_dense_matrix_under_an_explainer():
    layer = LAYERS["JacobiProp"]()
    set_masks(layer, torch.full_like(WEIGHT, 0.5), EDGES, apply_sigmoid=False)
    edges = evaluate_advice(lambda graph: layer(X, graph), ADJACENCY)
    assert_close(layer(X, *edges), run_layer_expected(layer, X, normalize(ADJACENCY, "sym") / 2))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_graph_of_another_convention(is_transposed):
    layer, graph = LAYERS["JacobiConv"](normalization="col"), jf.Graph(EDGES, num_nodes=N)
    matrix = normalize(ADJACENCY, "col")
    graph, matrix = (graph.t(), matrix.T) if is_transposed else (graph, matrix)
    with pytest.raises(ValueError, match=r"prepare\(\), which takes this Graph too"):
        layer(X, graph)
    assert_close(layer(X, layer.prepare(graph)), run_layer_expected(layer, X, matrix))


def test_transpose_in_a_drop_in():
    layer = jf.APPNP(2, 0.1)
    with pytest.raises(ValueError, match=r"prepare\(edge_index.flip\(0\)\)"):
        layer(X, layer.prepare(EDGES, num_nodes=N).t())
    actual = layer(X, layer.prepare(EDGES.flip(0), num_nodes=N))
    assert_close(actual, torch_geometric.nn.APPNP(2, 0.1)(X, EDGES.flip(0)))


def test_normalization_beside_a_graph():
    graph = jf.Graph(EDGES, num_nodes=N, normalization="rw")
    for other in ("sym", "col", None):
        with pytest.raises(ValueError, match="omit normalization"):
            filter_actual(X, graph, normalization=other)
    expected = filter_expected(X, normalize(ADJACENCY, "rw"))
    assert_close(filter_actual(X, graph), expected)
    assert_close(filter_actual(X, graph, normalization="rw"), expected)


@pytest.mark.parametrize(
    "convert", [torch.Tensor.clone, torch.Tensor.to_sparse], ids=["dense", "sparse"]
)
def test_edge_weight_beside_a_matrix(convert):
    with pytest.raises(ValueError, match="put the weights in its values"):
        filter_actual(X, convert(ADJACENCY), edge_weight=WEIGHT)
    assert_close(filter_actual(X, convert(to_adjacency(weight=WEIGHT))), WEIGHTED)


def test_edge_weight_beside_a_graph():
    with pytest.raises(ValueError, match="pass it when building one"):
        filter_actual(X, jf.Graph(EDGES, num_nodes=N), edge_weight=WEIGHT)
    assert_close(filter_actual(X, jf.Graph(EDGES, WEIGHT, N)), WEIGHTED)


def test_graph_with_too_few_nodes():
    with pytest.raises(ValueError, match=f"build it with num_nodes={N}"):
        jf.Graph(EDGES) @ X
    assert_close(filter_actual(X, jf.Graph(EDGES, num_nodes=N)), EXPECTED)


def test_negative_degree():
    with pytest.raises(ValueError, match='do not normalise with "sym"'):
        filter_actual(X, EDGES, edge_weight=-WEIGHT)
    actual = filter_actual(X, EDGES, edge_weight=-WEIGHT, normalization="rw")
    assert_close(actual, filter_expected(X, normalize(to_adjacency(weight=-WEIGHT), "rw")))


def test_changed_weights():
    weight = torch.ones_like(WEIGHT, requires_grad=True)
    graph = jf.Graph(EDGES, weight, N)
    weight.data.copy_(WEIGHT)
    with pytest.raises(
        ValueError, match="build the Graph again, or pass edge_index and edge_weight"
    ):
        filter_actual(X, graph)
    assert_close(filter_actual(X, jf.Graph(EDGES, weight, N)), WEIGHTED)
    assert_close(filter_actual(X, EDGES, edge_weight=weight), WEIGHTED)
