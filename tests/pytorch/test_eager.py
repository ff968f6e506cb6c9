"""Autocast, inference mode, checkpoints, copies, threads and forks."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg

import jacobiconv_fast as jf
from tests import oracle
from tests.pytorch.cases import (
    EDGES,
    WEIGHT,
    E,
    N,
    X,
    learnt,
    results,
)


def test_autocast(layer):
    layer, x = layer.float(), X.float().requires_grad_()
    expected = layer(x, EDGES)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x, EDGES)
        if hasattr(pyg, type(layer).__name__):
            original = copy.deepcopy(layer)
            original.__class__ = getattr(pyg, type(layer).__name__)
            assert out.dtype == original(x, EDGES).dtype
    oracle.assert_close(out, expected, 0.02)
    oracle.assert_close(
        *(torch.autograd.grad(y.square().sum(), x)[0] for y in (out, expected)), 0.03
    )


def test_training_after_inference_mode(layer):
    with torch.inference_mode():
        out, graph = layer(X, EDGES.clone(), WEIGHT.clone()), layer.prepare(EDGES, WEIGHT, N)
        assert_close(layer(X, graph), out)
    assert_close(results(layer, layer, EDGES, learnt())[0], out)
    assert_close(results(layer, layer, graph), results(layer, layer, EDGES, WEIGHT))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(layer, use_reentrant):
    x, weight = X.clone().requires_grad_(), learnt()
    out = checkpoint(layer, x, EDGES, weight, use_reentrant=use_reentrant)
    out.square().sum().backward()
    grads = [leaf.grad for leaf in (x, *layer.parameters(), weight)]
    assert_close([out, *grads], results(layer, layer, EDGES, learnt()))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_deepcopy_and_pickle(layer, clone):
    graph = layer.prepare(EDGES, WEIGHT, N)
    expected = results(layer, layer, graph)
    layer_copy, graph = clone((layer, graph))
    assert_close(results(layer_copy, layer_copy, graph), expected)


def test_batched_signals(layer):
    xs = torch.randn(2, 3, N, 4).double()
    assert_close(layer(xs, EDGES)[1, 2], layer(xs[1, 2], EDGES))


def test_thread_safety(layer):
    graphs = [oracle.random_edges(N, E, seed) for seed in range(12)] * 3
    expected = [results(layer, layer, edges) for edges in graphs]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda edges: results(layer, layer, edges), graphs)), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers(threads):
    threads(2)
    layer, x = jf.APPNP(5, 0.1), torch.randn(5000, 16)
    graphs = [oracle.random_edges(5000, 60_000, seed) for seed in range(4)]
    expected = [layer(x, edges) for edges in graphs[:2]]  # Starts threads and fills the cache.
    loader = torch.utils.data.DataLoader(
        graphs,
        batch_size=None,
        collate_fn=lambda edges: layer(x, edges),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert_close(list(loader), [*expected, *(layer(x, edges) for edges in graphs[2:])])


def test_lazy_signals_and_gradients(layer):
    assert_close(layer(torch.complex(X, X).conj().imag, EDGES), layer(-X, EDGES))
    x = X.clone().requires_grad_()
    layer(x, EDGES).sgn().sum().backward()  # Its derivative is zeros with no storage.
    assert not x.grad.any()
