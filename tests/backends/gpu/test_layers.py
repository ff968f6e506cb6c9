"""The GPU results of each layer and spectral analysis match the CPU results."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch

import jacobiconv_fast as jf
from jacobiconv_fast import spectral
from jacobiconv_fast.backends.gpu.backend import GpuBackend
from tests import oracle
from tests.oracle import assert_close
from tests.pytorch.cases import LAYERS, compiled
from tests.targets import gpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")

NODES = 300
EDGES = torch.cat([oracle.random_edges(NODES - 1, 900), torch.tensor([[0], [0]])], 1).unique(dim=1)
WEIGHT = torch.arange(EDGES.shape[1]).double().cos() + 1.5
X = torch.arange(NODES * 4).double().sin().view(NODES, 4)
FORMS = {
    "edge list": lambda layer, edges, weight: (edges,),
    "weighted": lambda layer, edges, weight: (edges.int(), weight),
    "learnt": lambda layer, edges, weight: (edges, weight.requires_grad_()),
    "Graph": lambda layer, edges, weight: (layer.prepare(edges, weight, NODES, optimize=True),),
    "CSR": lambda layer, edges, weight: (
        torch.sparse_coo_tensor(edges, weight, (NODES, NODES)).to_sparse_csr(),
    ),
}


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    return request.param


def run_layer(layer, form, device, wrap=lambda layer: layer):
    layer = copy.deepcopy(layer).to(device)
    x, edges, weight = (tensor.to(device, copy=True) for tensor in (X, EDGES, WEIGHT))
    out = wrap(layer)(x.requires_grad_(), *FORMS[form](layer, edges, weight))
    leaves = [leaf for leaf in (x, weight, *layer.parameters()) if leaf.requires_grad]
    return out, *torch.autograd.grad(out.square().sum(), leaves)


def assert_all_close(actual, expected):
    for value, expected_value in zip(actual, expected, strict=True):
        assert_close(value, expected_value, 1e-8)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(backend, name, form):
    layer = LAYERS[name]().double()
    with gpu.on_gpu(backend):
        actual = run_layer(layer, form, "cuda")
    assert_all_close(actual, run_layer(layer, form, "cpu"))


@pytest.mark.parametrize("form", ["edge list", "Graph"])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compile(mode, form):
    torch.compiler.reset()
    layer = LAYERS["JacobiConv"]().double()
    for _ in range(3):
        actual = run_layer(layer, form, "cuda", lambda layer: torch.compile(layer, mode=mode))
        assert_all_close(actual, run_layer(layer, form, "cpu"))


@pytest.mark.parametrize("name", ["JacobiConv", "learnt a and b", "BernProp"])
def test_compiled_replay_with_new_graph(name):
    layer = LAYERS[name]().double().cuda()
    function = compiled(layer, "inductor", mode="reduce-overhead")
    for seed in range(5):  # The compiler warms up and records before it replays.
        graph = layer.prepare(oracle.random_edges(NODES, 900, seed=seed).cuda(), None, NODES)
        x = torch.randn_like(X, device="cuda", requires_grad=True)
        leaves = [x, *layer.parameters()]
        outs = function(x, graph), layer(x, graph)
        assert_all_close(*([out, *torch.autograd.grad(out.square().sum(), leaves)] for out in outs))


def test_capture_of_compiled_layer():
    layer, x = LAYERS["JacobiConv"]().double().cuda(), X.cuda()
    function, graph = compiled(layer, "inductor"), layer.prepare(EDGES.cuda(), None, NODES)
    function(x, graph)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        out = function(x, graph)
    x.normal_()
    captured.replay()
    assert_all_close([out], [layer(x, graph)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(backend, dtype):
    layer = jf.JacobiConv(4, 2, 3)
    expected = layer(X.float(), EDGES)
    with gpu.on_gpu(backend), torch.autocast("cuda", dtype):
        actual = layer.cuda()(X.float().cuda(), EDGES.cuda())
    assert actual.dtype == dtype
    assert_close(actual, expected, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    "analyse",
    [
        lambda x, graph: spectral.signal_density(x, graph)[1],
        lambda x, graph: spectral.filter_bank(x, graph, [spectral.heat_kernel(1.0), torch.cos], 8),
        lambda x, graph: spectral.hessian_condition(x, graph, 3, jf.bases.Jacobi(1, 1)),
        lambda x, graph: spectral.orthonormal_basis(x, graph, 4).table(4),
        lambda x, graph: torch.tensor(spectral.suggest_ab(x, graph, 3)),
    ],
    ids=["density", "bank", "condition", "orthonormal", "suggest_ab"],
)
def test_analyses(backend, analyse):
    edges = torch.cat([EDGES, EDGES.flip(0)], 1)
    with gpu.on_gpu(backend):
        actual = analyse(X.cuda(), edges.cuda())
    assert_all_close([actual], [analyse(X, edges)])


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_reduce_overhead_replays_every_launch(name, optimize):
    layer = LAYERS[name]().cuda()
    function = compiled(layer, "inductor", mode="reduce-overhead")
    graph = layer.prepare(EDGES.cuda(), None, NODES, optimize)

    def run_pass(call, x):
        out = call(x, graph)
        return [t.clone() for t in (out, *torch.autograd.grad(out.square().sum(), x))]

    for _ in range(3):  # The compiler warms up and records before it replays.
        run_pass(function, X.float().cuda().requires_grad_())
    x = torch.randn(NODES, 4, device="cuda", requires_grad=True)
    with mock.patch.object(GpuBackend, "create_launcher", side_effect=AssertionError):
        replayed = run_pass(function, x)
    for actual, expected in zip(replayed, run_pass(layer, x), strict=True):
        assert_close(actual, expected)


def test_replayed_backward_retains_graph():
    layer, x = jf.APPNP(3, 0.1), X.cuda().requires_grad_()
    function = compiled(layer, "inductor", mode="reduce-overhead")
    graph = layer.prepare(EDGES.cuda(), None, NODES)
    for _ in range(3):
        expected = torch.autograd.grad(function(x, graph).square().sum(), x)[0].clone()
    out, matrix = function(x, graph), weakref.ref(graph.fixed_matrix)
    del graph
    gc.collect()
    assert matrix() is not None
    assert_all_close(torch.autograd.grad(out.square().sum(), x), [expected])
