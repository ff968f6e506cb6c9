"""The CUDA library's graph preparation, compared with the tensor fallback and dense matrices."""

import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch_geometric.utils import coalesce, to_undirected

import jacobiconv_fast as jf
from jacobiconv_fast.backends import BACKENDS
from jacobiconv_fast.backends.gpu import layout as gpu_layout
from jacobiconv_fast.backends.gpu import structure as gpu_structure
from jacobiconv_fast.graph import Convention, Matrix, SparsityPattern, cache, prepare
from jacobiconv_fast.graph.inputs import read_edges
from tests import oracle
from tests.backends.test_conformance import Case
from tests.graph.test_scan import CONVENTIONS, dense_operator
from tests.targets import gpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU kernels require Linux")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL_WINDOWS = gpu_structure.Windows(min_rows=8, max_distance=9, max_quads=2, size=7)


@pytest.fixture
def native_only():
    """Activate the CUDA back end, and fail if preparation falls back to tensor operations."""
    with (
        gpu.targets()[0].activate(),
        mock.patch.object(prepare, "snapshot_index", side_effect=AssertionError),
    ):
        yield


def to_dense(matrix):
    index = torch.stack([matrix.pattern.rows, matrix.pattern.cols])
    return torch.sparse_coo_tensor(
        index, matrix.compute_entry_values(), matrix.pattern.shape
    ).to_dense()


def create_banded_edges(nodes, edges):
    source, offset = oracle.random_edges(nodes, edges)
    return torch.stack([source, (source + offset % 9) % nodes])


@settings(max_examples=300)
@given(
    nodes=st.integers(1, 40),
    edges=st.sampled_from([1, 3, 8, 200]),
    seed=st.integers(0, 99),
    order=st.sampled_from(["any", "by source", "by target"]),
    symmetric=st.booleans(),
    weighted=st.booleans(),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    convention=CONVENTIONS,
)
def test_each_kernel_convention(
    native_only, nodes, edges, seed, order, symmetric, weighted, dtype, convention
):
    edge_index = oracle.random_edges(nodes, edges, seed, symmetric)
    if order != "any":
        edge_index = coalesce(edge_index, sort_by_row=order == "by source")
    weight = 1 + weighted * torch.arange(edge_index.shape[1]).double().sin()
    edge_list = read_edges(edge_index.T.contiguous().to(DEVICE, dtype).T, weight.to(DEVICE))
    matrix = jf.Graph.from_edges(edge_list, nodes, convention, False).matrix
    expected = dense_operator(edge_index, weight, nodes, convention)
    oracle.assert_close(to_dense(matrix), expected, 1e-14)
    if matrix.is_symmetric:
        oracle.assert_close(expected.T, expected)
    elif symmetric:
        assert weighted or convention.normalization != "sym"


@pytest.mark.parametrize("exponent", [-300, 0, 300])
def test_weighted_degrees_at_extreme_magnitudes(native_only, exponent):
    edge_index = oracle.random_edges(10, 300)
    weight = 10 ** (exponent + torch.rand(300, dtype=torch.float64) * 8 - 4)
    graph = jf.Graph(edge_index.to(DEVICE), weight.to(DEVICE), normalization="rw")
    expected = dense_operator(edge_index, weight, 10, Convention("rw"))
    oracle.assert_close(to_dense(graph.matrix), expected, 1e-14)


@pytest.mark.parametrize(
    ("node", "weight", "message"),
    [
        (4, 1.0, "node 4, but there are 4"),
        (-1, 1.0, "node -1, but"),
        (2**32 + 1, 1.0, "node 4294967297, but"),
        (3, torch.nan, "must be finite, but edge 1"),
        (3, -torch.inf, "must be finite, but edge 1"),
        (3, -2.0, "node 1 the negative degree -2"),
    ],
)
def test_invalid_edges_are_reported(node, weight, message):
    edge_index = torch.tensor([[0, 1], [2, node]], device=DEVICE)
    with gpu.targets()[0].activate(), pytest.raises((IndexError, ValueError), match=message):
        jf.Graph(edge_index, torch.tensor([1.0, weight], device=DEVICE), 4)


def test_each_kernel_cache_lookup(native_only):
    def look_up(edge_index, weight=None):
        return cache.find_matrix(*edge_index, weight, (50, 50), Convention(loops="fill"))

    edges = [oracle.random_edges(50, 700, seed).to(DEVICE) for seed in range(4)]
    weight = torch.rand(700, device=DEVICE)
    inputs = [
        *((edge_index,) for edge_index in edges),
        (edges[0], weight),
        (edges[0], weight.double()),
    ]
    matrices = [look_up(*arguments) for arguments in inputs]
    assert len(set(matrices)) == len(inputs)
    assert [look_up(*(tensor.clone() for tensor in arguments)) for arguments in inputs] == matrices
    weight[-1] += 1
    assert (reweighted := look_up(edges[0], weight)) not in matrices
    assert reweighted.pattern is matrices[0].pattern
    edges[1][1, -1] = (edges[1][1, -1] + 1) % 50
    assert look_up(edges[1]) not in matrices


@pytest.mark.parametrize(
    ("edge_index", "shape"),
    [
        (oracle.ladder(40), (40, 40)),
        (create_banded_edges(60, 400), (60, 60)),
        (create_banded_edges(60, 400), (65, 70)),
        (torch.zeros(2, 1, dtype=torch.long), (1, 1)),
        *([(create_banded_edges(90_000, 10**6), (90_000, 90_000))] if DEVICE == "cuda" else []),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_each_kernel_layout_matches_tensor_fallback(native_only, edge_index, shape):
    pattern = SparsityPattern(*edge_index.int().to(DEVICE), shape)
    with mock.patch.object(gpu_structure, "WINDOWS", SMALL_WINDOWS):
        expected = gpu_structure.build_structure(pattern)
        matrix = Matrix(pattern, torch.ones(edge_index.shape[1], device=DEVICE))
        gpu_layout.get_csr_layout(matrix, torch.float32, False, BACKENDS["cuda"].kernels)
    with mock.patch.object(gpu_layout, "build_structure", pytest.fail):
        torch.testing.assert_close(gpu_layout._get_structure(pattern), expected)


def test_windowed_row_order_requires_locality():
    def get_windows(edge_index):
        pattern = SparsityPattern(*edge_index.int(), (70, 70))
        structure = gpu_structure.build_structure(pattern)
        return (structure.node[structure.row_ptr.diff() <= 2] // 7).tolist()

    with mock.patch.object(gpu_structure, "WINDOWS", SMALL_WINDOWS):
        local = get_windows(create_banded_edges(70, 300))
        scattered = get_windows(oracle.random_edges(70, 300))
    assert local == sorted(local)
    assert scattered != sorted(scattered)


@pytest.mark.parametrize("operation", ["layer", "stack"])
def test_rows_of_every_length_in_windows(target, operation):
    edge_index = torch.cat([to_undirected(create_banded_edges(60, 150)), oracle.star(40)], 1)
    case = Case(edge_index, 60, K=2, weighted=operation == "stack")
    with mock.patch.object(gpu_structure, "WINDOWS", SMALL_WINDOWS):
        getattr(case, f"check_{operation}")(target.device)


class OperationCounter(TorchFunctionMode):
    """Counts the calls that return tensors, excluding no-op `contiguous()` calls."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.contiguous and result is args[0]:
            return result
        self.count += any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result))
        return result


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("has_loops", [False, True])
@pytest.mark.parametrize("create_layer", [jf.LGConv, lambda: jf.APPNP(2, 0.1)], ids=["LG", "APPNP"])
def test_first_call_adds_at_most_15_operations(native_only, create_layer, has_loops, weighted):
    edge_index = torch.tensor([[0, 1, 2, 3], [1, 2, 1, 3 if has_loops else 2]], device=DEVICE)
    weight = torch.rand(4, device=DEVICE) if weighted else None
    layer, x = create_layer(), torch.randn(4, 2, device=DEVICE)
    graph = layer.prepare(edge_index, weight)
    layer(x, graph)
    with OperationCounter() as repeated_call:
        layer(x, graph)
    with OperationCounter() as first_call:
        layer(x, edge_index, weight)
    native_call_count = 2 + (graph.fixed_matrix.pattern.origin is not None)
    assert 0 < first_call.count - repeated_call.count <= 15 - native_call_count
