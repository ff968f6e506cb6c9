"""A dense adjacency, batched or not, learnt or not."""

import pytest
import torch
from torch.testing import assert_close

import jacobiconv_fast as jf
from tests import oracle
from tests.graph.forms import (
    BASIS,
    COEFFICIENTS,
    LAYERS,
    NORMALIZATIONS,
    WEIGHT,
    C,
    K,
    N,
    X,
    filter_actual,
    filter_expected,
    normalize,
    run_layer_expected,
    to_adjacency,
)
from tests.launches import record_cpu_launches

ADJACENCY = to_adjacency(weight=WEIGHT)
BATCH = torch.stack([ADJACENCY, ADJACENCY.T + 0.25])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("normalization", NORMALIZATIONS)
@pytest.mark.parametrize(
    ("adjacency", "batch"),
    [(BATCH[0], ()), (BATCH[1], (2, 3)), (BATCH, (2,)), (BATCH, ()), (BATCH, (3, 2))],
    ids=["plain", "batched x", "batched", "shared x", "outer batch"],
)
def test_functions(adjacency, batch, normalization, dtype):
    def run(x, adjacency, beta, gamma):
        keywords = {"gamma": gamma, "normalization": normalization}
        terms = jf.poly_stack(x, adjacency, K, BASIS, **keywords)
        z = jf.poly_filter(x, adjacency, beta, BASIS, **keywords)
        return torch.stack([z, jf.poly_sum(terms, adjacency, BASIS, **keywords)])

    def run_expected(x, adjacency, beta, gamma):
        if adjacency.dim() == 3:
            xs = x.expand(*x.shape[:-3], 2, N, C).unbind(-3)
            results = [run_expected(*pair, beta, gamma) for pair in zip(xs, adjacency, strict=True)]
            return torch.stack(results, -3)
        settings = normalize(adjacency, normalization), K, 0.5, 1.5, gamma
        terms = oracle.jacobi_terms(x, *settings)
        twice = [oracle.jacobi_terms(terms[..., k, :], *settings)[..., k, :] for k in range(K + 1)]
        return torch.stack([(terms * beta).sum(-2), sum(twice)])

    inputs = {
        "x": torch.randn(*batch, N, C),
        "adjacency": adjacency,
        "beta": torch.randn(K + 1, C),
        "gamma": torch.rand(K) + 0.5,
    }
    oracle.assert_same_function(run, run_expected, {k: v.to(dtype) for k, v in inputs.items()})


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("has_hook", [False, True])
def test_layers_with_loops(name, has_hook):
    layer = LAYERS[name](add_self_loops=True)
    if has_hook:
        getattr(layer, "prop", layer).register_message_forward_hook(lambda *_: None)

    def run_expected(x, adjacency):
        filled = adjacency.masked_fill(torch.diag_embed(adjacency.diagonal(0, 1, 2) == 0), 1)
        return torch.stack([run_layer_expected(layer, x, m) for m in normalize(filled, "sym")])

    oracle.assert_same_function(
        layer, lambda x, edge_index: run_expected(x, edge_index), {"x": X, "edge_index": BATCH}
    )


@pytest.mark.parametrize(
    "layer",
    [
        jf.GPRProp(K, 0.1),
        jf.BernProp(20),
        jf.ChebIIProp(K, True),
        jf.JacobiProp(C, K, learn_ab=True),
        jf.JacobiProp(C, 0),
        jf.JacobiProp(C, 40),
        jf.JacobiProp(C, 12, normalize=False),
    ],
    ids=str,
)
def test_dense_equals_sparse(layer):
    with record_cpu_launches() as launches:
        actual = layer(X, BATCH)
    assert launches == []
    oracle.assert_close(actual, torch.stack([layer(X, matrix.to_sparse()) for matrix in BATCH]))
    oracle.assert_close(actual[0], layer(X, layer.prepare(ADJACENCY)))


@pytest.mark.parametrize("batch", [(), (2,)], ids=["plain", "batched"])
def test_matrix_much_larger_than_the_signal(batch):
    def run(x, adjacency):
        terms = jf.poly_stack(filter_actual(x, adjacency), adjacency, K, BASIS)
        return terms[..., 1, :] + jf.poly_sum(x.unsqueeze(-2).expand_as(terms), adjacency, BASIS)

    def run_expected(x, adjacency):
        if adjacency.dim() == 3:
            return torch.stack([*map(run_expected, x, adjacency)])
        matrix = normalize(adjacency, "sym")
        terms = oracle.jacobi_terms(filter_expected(x, matrix), matrix, K, 0.5, 1.5)
        return terms[:, 1] + oracle.jacobi_terms(x, matrix, K, 0.5, 1.5).sum(1)

    x, adjacency = torch.randn(*batch, 140, 2).double(), torch.rand(*batch, 140, 140).double()
    oracle.assert_same_function(run, run_expected, {"x": x, "adjacency": adjacency})
    inputs = x.requires_grad_(), adjacency.requires_grad_()
    second_grads = []
    for function in (run, run_expected):
        grads = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        second_grads.append(torch.autograd.grad(sum(g.square().sum() for g in grads), inputs))
    for actual, expected in zip(*second_grads, strict=True):
        oracle.assert_close(actual, expected)


def test_second_order_and_transforms():
    inputs = X.clone().requires_grad_(), (BATCH + 0.1).requires_grad_()
    assert torch.autograd.gradgradcheck(filter_actual, inputs, fast_mode=True)
    assert_close(torch.func.vmap(filter_actual, (None, 0))(X, BATCH), filter_actual(X, BATCH))
    actual = torch.func.jacfwd(filter_actual, 1)(X, BATCH[1])
    expected = torch.func.jacrev(lambda a: filter_expected(X, normalize(a, "sym")))(BATCH[1])
    assert_close(actual, expected)


@pytest.mark.parametrize("mode", ["compile", "export"])
@pytest.mark.parametrize("name", ["JacobiConv", "FullCoefConv"])
def test_traced_dense(name, mode):
    layer = LAYERS[name](add_self_loops=True)
    if mode == "compile":
        traced = torch.compile(layer, fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(layer, (X, BATCH + 1)).module()
    inputs = {"x": X, "adjacency": BATCH}
    oracle.assert_same_function(
        lambda x, adjacency: traced(x, adjacency), lambda x, adjacency: layer(x, adjacency), inputs
    )


def test_edit_is_seen():
    adjacency = ADJACENCY.clone()
    filter_actual(X, adjacency)
    adjacency.numpy()[6, 1] = 3
    assert_close(filter_actual(X, adjacency), filter_expected(X, normalize(adjacency, "sym")))


def test_half_and_autocast_run_in_float32():
    x = X.bfloat16()
    expected = filter_actual(x.float(), BATCH)
    assert torch.equal(filter_actual(x, BATCH), expected.bfloat16())
    with torch.autocast("cpu"):
        assert torch.equal(filter_actual(x.float(), BATCH), expected)


@pytest.mark.parametrize(("nodes", "channels"), [(0, 2), (3, 0)])
def test_empty(nodes, channels):
    x = torch.ones(4, 2, nodes, channels)
    assert filter_actual(x, torch.ones(2, nodes, nodes)).shape == x.shape


def test_meta_device():
    x, adjacency, coefficients = (value.to("meta") for value in (X, BATCH, COEFFICIENTS))
    assert jf.poly_filter(x, adjacency, coefficients, BASIS).shape == (2, N, C)


def test_spectral_tools_take_a_dense_matrix():
    adjacency = ADJACENCY + ADJACENCY.T
    actual, expected = (
        jf.spectral.chebyshev_moments(X, a, 4) for a in (adjacency, adjacency.to_sparse())
    )
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("message", "x", "adjacency"),
    [
        (r"shape \[7, 7\], but x has 6 rows", X[:6], ADJACENCY),
        ("must be 2, 1 or absent, not 3", X.expand(3, N, C), BATCH),
        ("must be finite", X, ADJACENCY / (torch.arange(N) != 1)[:, None]),
        ("negative degree", X, -BATCH),
        ("the graph is on meta", X, ADJACENCY.to("meta")),
    ],
)
def test_errors(message, x, adjacency):
    with pytest.raises(ValueError, match=message):
        filter_actual(x, adjacency)
