"""APPNP with dropout, compared with dense products under the masks' definition."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.utils import to_undirected

import jacobiconv_fast as jf
from jacobiconv_fast.backends.masks import generate_keys
from tests import oracle

N, K, ALPHA, P = 40, 3, 0.2, 0.4
EDGES = oracle.random_edges(N, 200)  # with duplicates and loops


def build_mask(key, p):
    """The `[N, N]` factors of one step, in Python's integers."""

    def is_kept(tag):
        for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
            tag = (tag ^ tag >> shift) * multiplier % 2**32
        return (tag ^ tag >> 16 ^ key) * (key >> 32 | 1) % 2**32 >= round(p * 2**32)

    return torch.tensor([is_kept(index) for index in range(N * N)]).view(N, N).double() / (1 - p)


def call_with_seed(layer, *arguments):
    torch.manual_seed(1)
    return layer(*arguments)


def check_layer(edge_index, weight, x, device, optimize=False):
    layer, matrix = jf.APPNP(K, ALPHA, P), oracle.adjacency(edge_index, N, weight, "sym", True)
    weight = weight if weight is None else weight.to(device)
    graph = layer.prepare(edge_index.to(device), weight, N, optimize)
    torch.manual_seed(1)
    keys = generate_keys(K, device=device).tolist()

    def run_dense(x):
        z = x
        for key in keys:
            z = (1 - ALPHA) * (matrix.to_dense() * build_mask(key, P)) @ z + ALPHA * x
        return z

    oracle.assert_same_function(
        lambda x: call_with_seed(layer, x, graph), run_dense, {"x": x}, device
    )


@pytest.mark.parametrize("form", ["symmetric", "directed", "weighted"])
def test_each_back_end(target, form):
    edge_index = to_undirected(EDGES) if form == "symmetric" else EDGES
    weight = torch.rand(EDGES.shape[1]) + 0.2 if form == "weighted" else None
    check_layer(edge_index, weight, torch.randn(2, N, 3), target.device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 2, 3, 8, 13, 37])
def test_each_width_with_long_rows(fast_target, width, dtype):
    edge_index = oracle.ladder(N, (9000, 257, 33, 5))
    x = torch.randn(width, N, dtype=dtype).T
    check_layer(edge_index, None, x, fast_target.device, optimize=width % 2 == 0)


def test_second_derivative():
    layer, x = jf.APPNP(K, ALPHA, P), torch.randn(N, 2).double().requires_grad_()
    assert gradcheck(lambda x: call_with_seed(layer, x, EDGES), x, fast_mode=True)
    assert gradgradcheck(lambda x: call_with_seed(layer, x, EDGES).square(), x, fast_mode=True)


def test_each_call_draws_new_masks():
    layer, x = jf.APPNP(K, ALPHA, P), torch.randn(N, 2)
    graph = layer.prepare(EDGES, num_nodes=N)
    assert not torch.equal(layer(x, graph), layer(x, graph))


def test_limit_cases():
    x = torch.randn(N, 2)
    assert torch.equal(jf.APPNP(0, ALPHA, P)(x, EDGES), x)
    torch.testing.assert_close(jf.APPNP(K, ALPHA, 1.0)(x, EDGES), ALPHA * x)
    torch.testing.assert_close(jf.APPNP(K, ALPHA, P, normalize=False)(x, EDGES[:, :0]), ALPHA * x)
    assert jf.APPNP(K, ALPHA, P)(x[:, :0], EDGES).shape == (N, 0)
    with pytest.raises(ValueError, match="dropout must be from 0 to 1"):
        jf.APPNP(K, ALPHA, 1.5)(x, EDGES)


def test_half_precision_runs_in_float32():
    layer, x = jf.APPNP(K, ALPHA, P), torch.randn(N, 2).bfloat16()
    expected = call_with_seed(layer, x.float(), EDGES).bfloat16()
    assert torch.equal(call_with_seed(layer, x, EDGES), expected)


def test_bits_do_not_depend_on_threads(threads):
    edge_index, layer = oracle.random_edges(3000, 70_000), jf.APPNP(K, ALPHA, P)
    x, results = torch.randn(3000, 40, requires_grad=True), []
    for thread_count in (1, 2):
        threads(thread_count)
        out = call_with_seed(layer, x, edge_index)
        results.append([out, *torch.autograd.grad(out, x, out)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("mode", ["compile", "export", "func"])
def test_traced_and_transformed_calls(mode):
    layer, x = jf.APPNP(K, ALPHA, P), torch.randn(N, 2, requires_grad=True)
    (expected,) = torch.autograd.grad(call_with_seed(layer, x, EDGES).square().sum(), x)
    if mode == "func":
        actual = torch.func.grad(lambda x: call_with_seed(layer, x, EDGES).square().sum())(x)
    else:
        if mode == "compile":
            torch.compiler.reset()
            traced = torch.compile(layer, fullgraph=True, backend="aot_eager")
        else:
            traced = torch.export.export(layer, (x, EDGES)).module()
        (actual,) = torch.autograd.grad(call_with_seed(traced, x, EDGES).square().sum(), x)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("option", ["weights", "mask"])
def test_weights_and_masks_get_gradients(option):
    layer, x = jf.APPNP(K, ALPHA, P), torch.randn(N, 2).double()
    edge_index = EDGES[:, EDGES[0] != EDGES[1]][:, :30]

    def run(weight):
        if option == "weights":
            return call_with_seed(layer, x, edge_index, weight)
        set_masks(layer, weight, edge_index)
        return call_with_seed(layer, x, edge_index)

    assert gradcheck(run, (torch.rand(30).double() + 0.2).requires_grad_(), fast_mode=True)
