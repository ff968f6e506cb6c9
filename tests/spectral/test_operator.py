"""What every spectral tool accepts and rejects."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import jacobiconv_fast as jf
from jacobiconv_fast import bases, spectral
from tests.oracle import assert_close, random_edges
from tests.spectral.cases import make_ring

ANALYSES = {
    "density": spectral.signal_density,
    "condition": lambda x, graph: spectral.hessian_condition(x, graph, 2, bases.Legendre()),
    "suggest_ab": lambda x, graph: spectral.suggest_ab(x, graph, 2),
    "orthonormal": lambda x, graph: spectral.orthonormal_basis(x, graph, 2),
    "universality": spectral.universality,
}
TOOLS = {**ANALYSES, "bank": lambda x, graph: spectral.filter_bank(x, graph, [spectral.comb], 2)}
EDGES = random_edges(30, 90, symmetric=True)


def compute_moments(graph):
    return spectral.chebyshev_moments(torch.ones(graph.num_nodes, 1), graph, 5)


@pytest.mark.parametrize("name", TOOLS)
@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (make_ring(30)[:, :30], "must be a symmetric operator"),
        (jf.Graph(EDGES, normalization="rw"), "must be a symmetric operator"),
        (jf.Graph(EDGES, torch.linspace(1, 1.01, 180)), "must be a symmetric operator"),
        (jf.Graph(EDGES, normalization=None), r"outside \[-1, 1\]"),
        (jf.Graph(make_ring(30), torch.tensor([2.0, -1]).repeat(30)), r"outside \[-1, 1\]"),
    ],
    ids=["directed", "random walk", "uneven weights", "not normalised", "negative weights"],
)
def test_invalid_operator_is_rejected(name, graph, message):
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            TOOLS[name](torch.randn(30, 2), graph)


@pytest.mark.parametrize("name", ANALYSES)
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.full((30, 1), math.nan), ValueError, "NaN"),
        (torch.full((30, 1), math.inf), ValueError, "infinity"),
        (torch.ones(30, 0), ValueError, "empty"),
        (torch.ones(30), ValueError, "for one channel"),
        (torch.ones(30, 1).long(), TypeError, "float32"),
        (torch.ones(30, 1).long().to_sparse(), TypeError, "float32"),
        (torch.ones(30, 1).numpy(), TypeError, "must be a tensor"),
        (torch.ones(20, 1), IndexError, "20 nodes"),
    ],
)
def test_invalid_signal_is_rejected(name, x, error, message):
    with pytest.raises(error, match=message):
        ANALYSES[name](x, EDGES)


@pytest.mark.parametrize("name", TOOLS)
def test_inputs_may_require_gradients(name):
    x, weight = torch.randn(30, 2), torch.ones(180)
    expected = TOOLS[name](x, EDGES)
    actual = TOOLS[name](x.requires_grad_(), jf.Graph(EDGES, weight.requires_grad_()))
    if name == "orthonormal":
        actual, expected = actual.table(2), expected.table(2)
    torch.testing.assert_close(actual, expected)


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 2, st.integers(1, 3)), min_size=1), st.data())
def test_symmetry_check_matches_dense_check(edges, data):
    # Each edge comes back as duplicates of weight 1, a few of which may be left out.
    back = [(target, source, 1) for source, target, weight in edges for _ in range(weight)]
    edges = data.draw(st.permutations(edges + back[data.draw(st.integers(0, 2)) :]))
    source, target, weight = torch.tensor(edges).T
    dense = torch.zeros(4, 4).index_put_((target, source), weight.float(), accumulate=True)
    graph = jf.Graph(torch.stack([source, target]), weight / weight.sum(), 4, normalization=None)
    if torch.equal(dense, dense.T):
        assert compute_moments(graph)[0] == 4
    else:
        with pytest.raises(ValueError, match="symmetric"):
            compute_moments(graph)


def test_single_asymmetric_edge_is_detected():
    leaves = torch.arange(2, 200_002)
    spokes = torch.stack([leaves % 2, leaves])
    edge_index = torch.cat([spokes, spokes.flip(0), torch.tensor([[0], [1]])], 1)
    assert compute_moments(jf.Graph(edge_index[:, :-1]))[0] == 200_002
    with pytest.raises(ValueError, match="node 0 differ"):
        compute_moments(jf.Graph(edge_index))


def test_weights_normalised_in_float32_pass():
    edge_index, weight = (
        random_edges(50_000, 100_000, symmetric=True),
        torch.rand(100_000).repeat(2),
    )
    rounded = jf.Graph(*gcn_norm(edge_index, weight, add_self_loops=False), normalization=None)
    assert_close(compute_moments(rounded), compute_moments(jf.Graph(edge_index, weight)), 1e-6)


def test_symmetry_is_checked_after_normalization():
    regular = jf.Graph(make_ring(9), normalization="rw")
    assert_close(compute_moments(regular), torch.full((5, 1), 9.0))


def test_in_place_edit_invalidates_symmetry_check():
    edge_index, x = make_ring(9), torch.ones(9, 1)
    spectral.signal_density(x, edge_index)
    edge_index[0, 0] = 4
    with pytest.raises(ValueError, match="symmetric"):
        spectral.signal_density(x, edge_index)


def test_func_transform_error_message():
    with pytest.raises(RuntimeError, match="poly_filter"):
        torch.vmap(lambda x: TOOLS["bank"](x, EDGES))(torch.ones(2, 30, 1))
