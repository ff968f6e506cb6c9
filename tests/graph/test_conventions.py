import copy
import pickle

import pytest
import scipy.sparse
import torch
from torch_geometric import EdgeIndex

import jacobiconv_fast as jf
from jacobiconv_fast.bases import Monomial
from tests import oracle
from tests.oracle import assert_close

N = 12
# Directed, with duplicates, two self-loops on one node, an isolated node and a source-only node.
EDGES = torch.cat([oracle.random_edges(N - 2, 40), torch.tensor([[3, 3, N - 2], [3, 3, 0]])], 1)
WEIGHT = torch.linspace(0.2, 3, EDGES.shape[1], dtype=torch.float64)


def compute_dense_operator(graph):
    return jf.poly_stack(torch.eye(N, dtype=torch.float64), graph, 1, Monomial())[:, 1]


class SparseTensor:
    """Stub of the two `torch_sparse.SparseTensor` methods that the package calls."""

    def coo(self):
        return EDGES[1], EDGES[0], WEIGHT

    def sparse_sizes(self):
        return N, N


def make_coo_matrix(weight=WEIGHT):
    return torch.sparse_coo_tensor(EDGES.flip(0), weight, (N, N))


@pytest.mark.parametrize(
    "weight", [None, WEIGHT, torch.ones(43), WEIGHT.half(), (3 * WEIGHT).long() + 1]
)
@pytest.mark.parametrize(
    "settings",
    [{}, {"add_self_loops": True}, {"normalization": "rw"}, {"normalization": None}],
    ids=str,
)
def test_operator_matches_gcn_norm(weight, settings):
    expected = oracle.adjacency(EDGES, N, weight, **settings).to_dense()
    assert_close(compute_dense_operator(jf.Graph(EDGES, weight, N, **settings)), expected)


@pytest.mark.parametrize(
    "edges",
    [
        EDGES.int(),
        EDGES.T.contiguous().T,
        EDGES[:, torch.randperm(43)],
        EdgeIndex(EDGES),
        EdgeIndex(EDGES, sparse_size=(N, N)),
    ],
    ids=["int32", "strided", "shuffled", "EdgeIndex", "sized EdgeIndex"],
)
def test_edge_list_formats(edges):
    expected = oracle.adjacency(EDGES, N).to_dense()
    assert_close(compute_dense_operator(edges), expected)
    assert_close(compute_dense_operator(jf.Graph(edges, num_nodes=N)), expected)


@pytest.mark.parametrize(
    "matrix",
    [
        make_coo_matrix(),
        make_coo_matrix().coalesce(),
        make_coo_matrix().to_sparse_csr(),
        make_coo_matrix().to_sparse_csc(),
        SparseTensor(),
        scipy.sparse.csr_array((WEIGHT.numpy(), EDGES.flip(0).numpy()), shape=(N, N)),
    ],
    ids=["coo", "coalesced", "csr", "csc", "torch_sparse", "scipy"],
)
def test_sparse_matrix_is_read_as_adj_t(matrix):
    expected = oracle.adjacency(EDGES, N, WEIGHT).to_dense()
    assert_close(compute_dense_operator(matrix), expected)
    assert_close(compute_dense_operator(jf.Graph(matrix)), expected)


def test_graph_copies_inputs():
    edges, weight = EDGES.int(), WEIGHT.clone()
    graph = jf.Graph(edges, weight, N, normalization=None)
    edges.zero_(), weight.zero_()
    assert_close(compute_dense_operator(graph), make_coo_matrix().to_dense())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_graph_deepcopy_and_pickle(clone):
    graph = clone(jf.Graph(EDGES, WEIGHT, N, add_self_loops=True))
    assert_close(
        compute_dense_operator(graph),
        oracle.adjacency(EDGES, N, WEIGHT, add_self_loops=True).to_dense(),
    )


def test_graph_keeps_precision_across_dtypes():
    graph = jf.Graph(EDGES, WEIGHT.float(), N)
    jf.poly_stack(torch.eye(N), graph, 1, Monomial())
    assert_close(
        compute_dense_operator(graph), oracle.adjacency(EDGES, N, WEIGHT.float()).to_dense(), 1e-14
    )


def test_default_num_nodes():
    assert jf.Graph(EDGES).num_nodes == N - 1


@pytest.mark.parametrize("as_matrix", [False, True])
@pytest.mark.parametrize("add_self_loops", [False, True])
@pytest.mark.parametrize("normalization", ["sym", "rw", None])
def test_weight_gradcheck_with_zero_degrees(as_matrix, add_self_loops, normalization):
    def compute_operator(weight):
        edges = (make_coo_matrix(weight), None) if as_matrix else (EDGES, weight)
        return compute_dense_operator(
            jf.Graph(*edges, N, normalization=normalization, add_self_loops=add_self_loops)
        )

    assert torch.autograd.gradcheck(
        compute_operator, WEIGHT.clone().requires_grad_(), fast_mode=True
    )


def test_modified_learnable_weights_raise():
    weight = WEIGHT.clone().requires_grad_()
    graph = jf.Graph(EDGES, weight, N)
    for _ in range(2):
        compute_dense_operator(graph).sum().backward()
    weight.data[0] += 1
    with pytest.raises(ValueError, match="edge_weight has changed"):
        compute_dense_operator(graph)
