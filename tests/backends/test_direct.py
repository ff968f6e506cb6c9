"""The CPU kernel that gathers from the caller's tensors, against SciPy."""

from unittest import mock

import pytest
import torch
from scipy import sparse

import jacobiconv_fast as jf
from jacobiconv_fast._native import cpu_library
from jacobiconv_fast.backends.cpu import backend
from tests import oracle
from tests.targets.cpu import force_isa

N = 700
# Node 0 has a row of 600 entries, and node 1 a column of them. The last nodes are isolated.
LEAVES = torch.arange(2, 602)
STARS = [torch.stack([LEAVES, LEAVES * 0]), torch.stack([LEAVES * 0 + 1, LEAVES])]
EDGES = torch.cat([oracle.random_edges(N - 5, 1500), *STARS], 1)
SIGNALS = {
    "contiguous": lambda shape, dtype: torch.randn(shape, dtype=dtype),
    "row stride": lambda shape, dtype: torch.randn(*shape[:-1], shape[-1] + 3, dtype=dtype)[
        ..., 3:
    ],
    "transposed": lambda shape, dtype: torch.randn(shape[::-1], dtype=dtype).permute(
        *range(len(shape))[::-1]
    ),
    "expanded": lambda shape, dtype: torch.ones((), dtype=dtype).expand(shape),
}
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.fixture(autouse=True, params=cpu_library.list_instruction_sets())
def forbid_sliced_layouts(request):
    with (
        force_isa(request.param),
        mock.patch.object(backend, "get_cpu_layout", side_effect=AssertionError),
    ):
        yield


def build_matrix(edges, weight, normalization):
    values = (torch.ones(edges.shape[1]) if weight is None else weight).double().numpy()
    matrix = sparse.csr_array((values, tuple(edges.flip(0).numpy())), (N, N))
    if normalization is None:
        return matrix
    degrees = matrix.sum(1 if normalization == "rw" else 0)
    scale = sparse.diags_array(1 / (degrees + (degrees == 0)))
    return scale @ matrix if normalization == "rw" else matrix @ scale


def multiply(matrix, x):
    return torch.stack([torch.from_numpy(matrix @ s.detach().double().numpy()) for s in x])


@DTYPES
@pytest.mark.parametrize("signal", SIGNALS)
def test_product(dtype, signal):
    """The widest has several blocks of channels, and is prefetched."""
    graph, matrix = jf.Graph(EDGES, None, N, normalization="rw"), build_matrix(EDGES, None, "rw")
    for width in (1, 2, 7, 16, 65, 150, 1700):
        x = SIGNALS[signal]((2, N, width), dtype)
        oracle.assert_close(graph @ x, multiply(matrix, x))


@DTYPES
@pytest.mark.parametrize("signal", SIGNALS)
@pytest.mark.parametrize("K", range(4))
def test_stack_and_sum(dtype, signal, K):
    graph, basis = jf.Graph(EDGES, None, N, normalization="rw"), jf.bases.Jacobi(0.5, 1.5)
    matrix = torch.from_numpy(build_matrix(EDGES, None, "rw").toarray())
    x, xs = SIGNALS[signal]((2, N, 21), dtype), SIGNALS[signal]((2, N, K + 1, 21), dtype)
    expected = oracle.jacobi_terms(x.double(), matrix, K, 0.5, 1.5)
    oracle.assert_close(jf.poly_stack(x, graph, K, basis), expected)
    terms = (
        oracle.jacobi_terms(y, matrix, k, 0.5, 1.5) for k, y in enumerate(xs.double().unbind(-2))
    )
    oracle.assert_close(jf.poly_sum(xs, graph, basis), sum(term[..., -1, :] for term in terms))


@pytest.mark.parametrize("normalization", [None, "rw", "col"])
@pytest.mark.parametrize("weight_dtype", [None, torch.float32, torch.float64])
def test_values_and_gradient(normalization, weight_dtype):
    weight = weight_dtype and torch.rand(EDGES.shape[1], dtype=weight_dtype) + 0.5
    matrix, (x, grad) = build_matrix(EDGES, weight, normalization), torch.randn(2, 1, N, 5)
    out = jf.Graph(EDGES, weight, N, normalization=normalization) @ x.requires_grad_()
    oracle.assert_close(out, multiply(matrix, x))
    oracle.assert_close(torch.autograd.grad(out, x, grad)[0], multiply(matrix.T, grad))


def test_long_row():
    """A straight float32 sum of these 8,000 terms has a relative error above 1e-5."""
    edges, x = torch.tensor([[1], [0]]).expand(2, 8000), torch.ones(1, N, 3)
    out = jf.Graph(edges, None, N, normalization="rw") @ x
    oracle.assert_close(out, multiply(build_matrix(edges, None, "rw"), x), 1e-6)


def test_infinite_row_reaches_only_its_targets():
    x = torch.ones(N, 512)
    x[7] = torch.inf
    out = jf.Graph(EDGES, num_nodes=N) @ x
    expected = torch.zeros(N, dtype=torch.bool).index_fill(0, EDGES[1, EDGES[0] == 7], True)
    assert torch.equal(~out.isfinite(), expected[:, None].expand_as(x))


def test_bits_do_not_depend_on_thread_count(threads):
    graph, xs, results = jf.Graph(EDGES, None, N), torch.randn(N, 4, 100), []
    for thread_count in (1, 2, 3):
        threads(thread_count)
        results.append(jf.poly_sum(xs, graph, jf.bases.Chebyshev()))
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])
