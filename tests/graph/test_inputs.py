"""Lazy tensors, tensor subclasses and malformed or integer sparse matrices as graph inputs."""

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import jacobiconv_fast as jf
from tests import oracle

N, E = 9, 30
EDGES, WEIGHT = oracle.random_edges(N, E), torch.linspace(1, 2, E)


def compute_dense_operator(graph, weight=None):
    """Return the unnormalized operator that a layer applies, as a dense matrix."""
    return jf.LGConv(normalize=False)(torch.eye(N), graph, weight)


def test_lazy_negation_misses_cache():
    negated = torch.complex(WEIGHT, WEIGHT).conj().imag
    assert negated.is_neg()
    expected = -compute_dense_operator(EDGES, WEIGHT)
    assert_close(compute_dense_operator(EDGES, negated), expected)


def test_zero_tensor_without_memory():
    compute_dense_operator(EDGES, WEIGHT)
    assert_close(compute_dense_operator(EDGES, torch._efficientzerotensor(E)), torch.zeros(N, N))


@pytest.mark.parametrize("is_cached", [False, True])
def test_wrapper_subclass_is_rejected(is_cached):
    if is_cached:
        compute_dense_operator(EDGES, WEIGHT)
    for graph in ((TwoTensor(EDGES, EDGES), WEIGHT), (EDGES, TwoTensor(WEIGHT, WEIGHT))):
        with pytest.raises(TypeError, match="is a TwoTensor"):
            compute_dense_operator(*graph)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc], ids=str)
@pytest.mark.parametrize("entry_count", [1, 1000])
def test_inconsistent_compressed_indices(layout, entry_count):
    arrays = (
        torch.tensor([0, 1, 2, 2]),
        torch.zeros(entry_count, dtype=torch.long),
        torch.ones(entry_count),
    )
    with pytest.raises(ValueError, match=f"lists {entry_count} entries, and .* count 2"):
        jf.Graph(torch.sparse_compressed_tensor(*arrays, (3, 3), layout=layout))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16, np.uint32, np.uint64, np.int64])
def test_integer_scipy_matrix_with_meta_default_device(dtype):
    counts = (np.arange(N * N).reshape(N, N) % 4).astype(dtype)
    with torch.device("meta"):
        graph = jf.Graph(scipy.sparse.csr_matrix(counts), normalization=None)
    assert_close(compute_dense_operator(graph), torch.from_numpy(counts.astype(np.float32)))
