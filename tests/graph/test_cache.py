import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import scipy.sparse
import torch

import jacobiconv_fast as jf
from jacobiconv_fast.graph import cache
from jacobiconv_fast.graph.prepare import find_or_prepare
from tests import oracle
from tests.oracle import assert_close

N = 30


@pytest.fixture
def count_builds():
    """Yield a function that counts the distinct sparsity patterns and matrices the cache built."""
    results = []

    def record_result(*arguments):
        results.append(find_or_prepare(*arguments))
        return results[-1]

    with mock.patch.object(cache, "find_or_prepare", record_result):
        yield lambda: (len({matrix.pattern for matrix in results}), len(set(results)))


@pytest.fixture
def run_layer():
    prop, x = jf.JacobiProp(3, K=3), torch.randn(N, 3)

    def run_layer(edges, weight=None):
        z = prop(x, edges, weight)
        assert torch.equal(z, prop(x, jf.Graph(edges, weight, N)))
        return z

    return run_layer


def test_equal_tensors_hit_cache(run_layer, count_builds):
    edges = oracle.random_edges(N, 80)
    for copy in (edges, edges.clone(), edges.int(), edges.T.contiguous().T):
        run_layer(copy, torch.full((80,), 2.0))
    assert count_builds() == (1, 1)


def test_new_weights_reuse_sparsity_pattern(run_layer, count_builds):
    edges = oracle.random_edges(N, 80)
    for _ in range(3):
        run_layer(edges, torch.rand(80, requires_grad=True))
    assert count_builds() == (1, 3)


@pytest.mark.parametrize("num_edges", [80, 50_000])
@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t.data, lambda t: t.numpy()], ids=["in place", "data", "numpy"]
)
def test_cache_invalidation(run_layer, view, num_edges):
    edges, weight = oracle.random_edges(N, num_edges), torch.rand(num_edges)
    results = [run_layer(edges, weight)]
    for tensor, index in ((edges, (0, 0)), (edges, (1, -1)), (weight, -1)):
        view(tensor)[index] = (int(tensor[index]) + 7) % N
        results.append(run_layer(edges, weight))
        assert not torch.equal(results[-1], results[-2])


def test_cache_invalidation_by_high_bits(run_layer):
    edges = oracle.random_edges(N, 80)
    run_layer(edges)
    edges[0, 5] += 2**32
    with pytest.raises(IndexError):
        run_layer(edges)


@pytest.mark.parametrize("learnable", [False, True])
def test_backward_uses_forward_graph(learnable):
    prop, x = jf.JacobiProp(3, K=3), torch.randn(N, 3, requires_grad=True)
    edges, weight = oracle.random_edges(N, 80), torch.rand(80).double().requires_grad_(learnable)
    inputs = [x, weight] if learnable else [x]
    expected = torch.autograd.grad(prop(x, edges, weight).sum(), inputs)
    loss = prop(x, edges, weight).sum()
    edges.numpy()[:], weight.data[:] = 0, 5
    jf.clear_cache()
    for grad, expected_grad in zip(torch.autograd.grad(loss, inputs), expected, strict=True):
        assert_close(grad, expected_grad, 0)


def test_evicted_graphs_are_freed_without_gc():
    prop, x, pattern_refs = jf.JacobiProp(3), torch.randn(N, 3), []
    gc.disable()
    try:
        for seed in range(40):
            prop(x, oracle.random_edges(N, 80, seed)).sum().backward()
            pattern_refs.append(weakref.ref(cache._lru_entries[0].pattern))
        assert sum(ref() is not None for ref in pattern_refs) == cache.CAPACITY
        jf.clear_cache()
        assert all(ref() is None for ref in pattern_refs)
    finally:
        gc.enable()


def test_cache_thread_safety():
    prop, x = jf.JacobiProp(3), torch.randn(3000, 3)
    graphs = [oracle.random_edges(3000, 20_000, seed) for seed in range(12)]
    expected = [prop(x, jf.Graph(edges, None, 3000)) for edges in graphs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda edges: prop(x, edges), graphs * 4))
    assert all(map(torch.equal, results, expected * 4))


@pytest.mark.parametrize("form", ["edges", "weights", "csr", "csc", "scipy"])
def test_dropped_graphs_are_evicted(form, monkeypatch, count_builds):
    def create_graph(seed):
        edges, weight = oracle.random_edges(1000, 50_000, seed), torch.rand(50_000)
        if form in ("edges", "weights"):
            return edges, weight if form == "weights" else None
        if form == "scipy":
            return (scipy.sparse.csr_array((weight.numpy(), edges.numpy()), (1000, 1000)),)
        matrix = torch.sparse_coo_tensor(edges, weight, (1000, 1000))
        return (matrix.to_sparse(layout=getattr(torch, f"sparse_{form}")),)

    prop, x = jf.JacobiProp(1, K=1), torch.randn(1000, 1)
    graphs = [create_graph(seed) for seed in range(5)]
    monkeypatch.setattr(cache, "MAX_DROPPED_BYTES", 0)
    for index in [*range(5)] * 2:
        prop(x, *graphs[index])
    assert count_builds() == (5, 5)  # Referenced graphs are not evicted, regardless of size.
    del graphs[:2]
    assert len(cache._lru_entries) == 3
    graphs.clear()
    assert len(cache._lru_entries) == 1


def test_dropped_graphs_size_limit(monkeypatch):
    prop, x = jf.JacobiProp(1, K=1), torch.randn(1000, 1)
    # A graph takes 8 bytes per edge for its snapshot, and 4 to 8 more for its layout.
    monkeypatch.setattr(cache, "MAX_DROPPED_BYTES", 50 * 10**6)
    for seed in range(6):
        prop(x, oracle.random_edges(1000, 10**6, seed))
    assert len(cache._lru_entries) == 3


def test_live_equal_tensor_prevents_eviction(monkeypatch):
    monkeypatch.setattr(cache, "MAX_DROPPED_BYTES", 0)
    prop, x = jf.JacobiProp(1, K=1), torch.randn(1000, 1)
    edges = oracle.random_edges(1000, 50_000)
    for graph in (edges.clone, lambda: edges, edges.clone, lambda: edges.flip(0)):
        prop(x, graph())
    assert len(cache._lru_entries) == 2


def test_fixed_weights_cache_no_edge_indices():
    """The operator keeps 46 bytes for each edge at most, also when a loop is replaced."""
    edges = oracle.random_edges(100, 50_000)
    assert (edges[0] == edges[1]).any()
    jf.APPNP(2, 0.1)(torch.randn(100, 1), edges, torch.rand(50_000))
    assert cache._count_bytes(cache._lru_entries[0], set()) <= 46 * 50_000
