"""`torch.compile`."""

import gc
import re
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

import jacobiconv_fast as jf
from tests.pytorch.cases import (
    EDGES,
    LAYERS,
    OTHER,
    WEIGHT,
    N,
    X,
    assert_like_eager,
    compiled,
    learnt,
    results,
    traced,
)


def test_compile_with_new_and_modified_edges(layer):
    function, edges = compiled(layer), EDGES.clone()
    assert_like_eager(function, layer, edges)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(function, layer, OTHER)
        edges.numpy()[0] = 0
        assert_like_eager(function, layer, edges)


@traced
def test_compile_with_new_graph(layer):
    function = compiled(layer)
    for edges in (EDGES, OTHER):
        assert_like_eager(function, layer, layer.prepare(edges, num_nodes=N))


@traced
def test_compile_with_learnable_weights(layer):
    assert_like_eager(compiled(layer), layer, EDGES, learnt())


def test_compile_with_dynamic_shapes_and_graph_formats():
    layer = LAYERS["JacobiConv"]().double()
    function = compiled(layer, dynamic=True)
    for edges in (EDGES, OTHER[:, :20]):
        assert_like_eager(function, layer, edges)
    assert_like_eager(compiled(layer), layer, EdgeIndex(EDGES, sparse_size=(N, N)), learnt())
    matrix = torch.sparse_coo_tensor(EDGES, WEIGHT, (N, N)).to_sparse_csr()
    assert_like_eager(compiled(layer, fullgraph=False), layer, matrix)


def test_inductor():
    layer = LAYERS["JacobiConv"]().double()
    # Inductor's disk cache is not invalidated by a change to an operator's definition.
    function = compiled(layer, "inductor", options={"fx_graph_cache": False})
    for edges in (EDGES, OTHER):
        assert_like_eager(function, layer, edges)


def test_compile_with_cached_layer_and_pyg_fallback():
    layer = jf.APPNP(3, 0.1, cached=True)
    function = compiled(layer)
    for edges in (EDGES, OTHER):
        assert_close(function(X, edges), pyg.APPNP(3, 0.1)(X, EDGES))
    layer = jf.APPNP(3, 0.1)
    layer.register_message_forward_hook(lambda layer, inputs, out: out.tanh())
    assert_like_eager(compiled(layer), layer, EDGES)


def test_compile_rejects_stale_graph():
    layer, weight = jf.LGConv(), learnt()
    function, graph = compiled(layer), layer.prepare(EDGES, weight, N)
    function(X, graph)
    weight.data[0] = 9
    with pytest.raises(ValueError, match="edge_weight has changed"):
        function(X, graph)


def test_graph_construction_under_compile_and_grad():
    def function(x, weight):
        graph = jf.Graph(EDGES, weight, N, normalization="rw")
        return jf.poly_filter(x, graph, torch.ones(4), jf.bases.Legendre())

    empty_module = torch.nn.Module()
    expected = results(function, empty_module, learnt())
    assert_close(results(compiled(function), empty_module, learnt()), expected)
    assert_close(torch.func.grad(lambda w: function(X, w).square().sum())(WEIGHT), expected[-1])


@pytest.mark.parametrize(
    "basis",
    [jf.bases.Bernstein, lambda: jf.bases.Recurrence([1, 0, 2], [0, 1, 0], [0, 1, 1])],
    ids=["Bernstein", "Recurrence"],
)
def test_compile_functional_api(basis):
    def function(x, edges):
        terms = jf.poly_stack(x, edges, 3, basis(), x[0, :3])
        return jf.poly_filter(jf.poly_sum(terms, edges, basis(), x[1, :3]), edges, x[:4], basis())

    empty_module = torch.nn.Module()
    assert_close(
        results(compiled(function), empty_module, EDGES), results(function, empty_module, EDGES)
    )


@pytest.mark.parametrize("dynamic", [None, True])
def test_compile_with_new_basis(dynamic):
    torch.compiler.reset()
    for a in (1.0, 2.5, -0.25):
        layer = jf.JacobiProp(4, 3, a, 0.5).double()
        function = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=dynamic)
        assert_like_eager(function, layer, EDGES)


def test_fixed_jacobi_table_is_constant_folded():
    layer, programs = jf.JacobiProp(4, 3).double(), []
    compiled(layer, lambda program, inputs: programs.append(program.code) or program)(X, EDGES)
    assert programs[0].count("torch.tensor(") == 1
    assert "arange" not in programs[0]


@pytest.fixture
def device_handles():
    """Give CPU graphs the device handle that makes GPU launches capturable."""
    with mock.patch("jacobiconv_fast.graph.graph._CAPTURING_DEVICES", ("cpu",)):
        yield


def test_capturable_operators_do_not_recompile(layer, device_handles):
    programs = []
    function = compiled(layer, lambda program, inputs: programs.append(program.code) or program)
    for edges in (EDGES, OTHER):
        assert_like_eager(function, layer, layer.prepare(edges, num_nodes=N))
    (program,) = programs
    assert set(re.findall(r"ops\.jacobiconv_fast\.([a-z]+)", program)) == {"capturable"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_backward_retains_device_handle(backend, device_handles):
    layer, x = LAYERS["JacobiConv"]().double(), X.clone().requires_grad_()
    function = compiled(layer, backend)
    for edges in (EDGES, OTHER):
        out = function(x, layer.prepare(edges, num_nodes=N))
        gc.collect()
        expected = results(layer, layer, edges)[1]
        assert_close(torch.autograd.grad(out.square().sum(), x)[0], expected)


def test_capturable_operators_use_forced_backend(device_handles):
    layer = LAYERS["LGConv"]()
    function, graph = compiled(layer), layer.prepare(EDGES, num_nodes=N)
    function(X, graph)
    with jf.use_backend("cuda"), pytest.raises(RuntimeError, match="cuda back end cannot serve"):
        function(X, graph)


def test_transform_inside_compile(device_handles):
    layer = LAYERS["APPNP"]()
    graph = layer.prepare(EDGES, num_nodes=N)
    function = torch.func.grad(lambda x: layer(x, graph).square().sum())
    assert_close(compiled(function, fullgraph=False)(X), function(X))
