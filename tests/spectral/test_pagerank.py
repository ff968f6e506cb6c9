"""`compute_pagerank` against NetworkX."""

import networkx as nx
import pytest
import torch

import jacobiconv_fast as jf
from jacobiconv_fast.spectral import compute_pagerank
from tests import oracle
from tests.launches import record_cpu_launches

N = 40
NODES = torch.arange(N)
GRAPHS = {
    "dangling": oracle.random_edges(N, 60),
    "undirected": oracle.random_edges(N, 100, symmetric=True),
    "ring": torch.stack([NODES, NODES.roll(1)]),
    "path": torch.stack([NODES[:-1], NODES[1:]]),
    "star": oracle.star(N - 1),
    "no edges": torch.zeros(2, 0, dtype=torch.long),
}
EDGES = GRAPHS["dangling"]
QUERIES = torch.stack([torch.ones(N), NODES == 0, NODES % 3 * 5], 1)


def compute_expected(edges, queries, alpha=0.15, weight=None):
    graph = nx.MultiDiGraph()
    graph.add_nodes_from(range(len(queries)))
    weights = [1.0] * edges.shape[1] if weight is None else weight.tolist()
    graph.add_weighted_edges_from(zip(*edges.tolist(), weights, strict=True))
    columns = [
        nx.pagerank(graph, 1 - alpha, dict(enumerate(query)), 10**5, 1e-15 / alpha)
        for query in queries.T.tolist()
    ]
    return torch.tensor([list(column.values()) for column in columns], dtype=torch.float64).T


def assert_within(actual, expected, tolerance=1e-6):
    assert actual.shape == expected.shape
    assert (actual >= 0).all()
    assert (actual.cpu() - expected).abs().sum(0).max() <= tolerance


@pytest.mark.parametrize(
    ("alpha", "tolerance"), [(0.15, 1e-6), (0.15, 1e-11), (0.01, 1e-6), (0.9, 1e-2), (1.0, 1e-6)]
)
@pytest.mark.parametrize("name", GRAPHS)
def test_equals_networkx(name, alpha, tolerance):
    actual = compute_pagerank(GRAPHS[name], QUERIES, alpha, tolerance)
    assert actual.dtype == (torch.float32 if tolerance >= 1e-6 else torch.float64)
    assert_within(actual, compute_expected(GRAPHS[name], QUERIES, alpha), tolerance)


def test_weights_on_each_backend(target):
    weight = torch.rand(EDGES.shape[1]).masked_fill(EDGES[0] < 5, 0)
    edges, queries, edge_weight = (value.to(target.device) for value in (EDGES, QUERIES, weight))
    actual = compute_pagerank(edges, queries, 0.5, edge_weight=edge_weight)
    assert_within(actual, compute_expected(EDGES, QUERIES, 0.5, weight))


def test_each_form_of_graph():
    matrix = oracle.adjacency(EDGES, N, normalization=None)
    expected = compute_expected(EDGES, QUERIES)[:, 0]
    column_graph = jf.Graph(EDGES, num_nodes=N, normalization="col")
    row_graph = jf.Graph(EDGES.flip(0), num_nodes=N, normalization="rw")
    for graph in (matrix, matrix.to_dense(), column_graph, row_graph.t()):
        assert_within(compute_pagerank(graph, torch.ones(N, dtype=torch.long)), expected)


def test_cora():
    edges, num_nodes = oracle.real_graph("cora")
    queries = torch.eye(num_nodes, 2)
    assert_within(compute_pagerank(edges, queries), compute_expected(edges, queries))


def test_queries_share_each_launch_and_are_not_modified():
    queries = QUERIES.double()
    with record_cpu_launches() as launches:
        compute_pagerank(EDGES, queries)
    assert set(launches) == {QUERIES.shape}
    assert torch.equal(queries, QUERIES.double())


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("alpha must be", (EDGES, QUERIES, 0)),
        ("tolerance must be", (EDGES, QUERIES, 0.15, 0)),
        ("increase tolerance", (EDGES, QUERIES, 0.15, 1e-30)),
        ("column 1 is not", (EDGES, QUERIES * torch.tensor([1, 0, 1]))),
        ("column 0 is not", (EDGES, NODES - 1)),
        ("column 0 is not", (EDGES, QUERIES / 0)),
        (r"shape \[N\] or \[N, C\]", (EDGES, QUERIES[None])),
        ("must be non-negative, but edge 0", (EDGES, QUERIES, 0.15, 1e-6, -torch.ones(60))),
        ('normalization="col"', (jf.Graph(EDGES, num_nodes=N), QUERIES)),
        ("personalization has 40 rows", (torch.ones(3, 3), QUERIES)),
    ],
)
def test_errors(message, arguments):
    with pytest.raises(ValueError, match=message):
        compute_pagerank(*arguments)
