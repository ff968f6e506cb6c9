"""`torch.func`, forward mode and higher derivatives."""

import pytest
import torch
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.func import functional_call
from torch.testing import assert_close

import jacobiconv_fast as jf
from tests.launches import record_cpu_launches
from tests.pytorch.cases import (
    EDGES,
    LAYERS,
    OTHER,
    WEIGHT,
    E,
    N,
    X,
    compiled,
    learnt,
    results,
    traced,
)


def test_edge_weight_first_and_second_derivatives(layer):
    inputs = X.clone().requires_grad_(), learnt()
    assert gradcheck(lambda x, w: layer(x, EDGES, w), inputs, fast_mode=True)
    assert gradgradcheck(lambda x, w: layer(x, EDGES, w), inputs, fast_mode=True)


def test_func_grad(layer):
    def loss(x, parameters, weight):
        return functional_call(layer, parameters, (x, EDGES, weight)).square().sum()

    x, parameters, w = torch.func.grad(loss, (0, 1, 2))(X, dict(layer.named_parameters()), WEIGHT)
    assert_close([x, *parameters.values(), w], results(layer, layer, EDGES, learnt())[1:])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_func_grad_with_sparse_features_and_graph(layout):
    conv = LAYERS["JacobiConv"]().double()
    matrix = torch.sparse_coo_tensor(EDGES.flip(0), WEIGHT, (N, N)).to_dense()
    inputs = X.to_sparse(layout=layout), matrix.to_sparse(layout=layout)
    grad = torch.func.grad(lambda values: functional_call(conv, values, inputs).square().sum())
    grads = grad(dict(conv.named_parameters()))
    assert_close(list(grads.values()), results(conv, conv, EDGES, WEIGHT)[2:])


@traced
def test_vmap_over_each_input(layer):
    def map_and_stack(function, batch):
        return torch.stack([function(item) for item in batch])

    for function, batch in (
        (lambda x: layer(x, EDGES), torch.randn(3, N, 4).double()),
        (lambda edges: layer(X, edges), torch.stack([EDGES, OTHER])),
        (torch.vmap(lambda w: layer(X, EDGES, w)), torch.rand(2, 3, E).double()),
        (torch.func.grad(lambda w: layer(X, EDGES, w).sin().sum()), torch.rand(3, E).double()),
    ):
        assert_close(torch.vmap(function)(batch), map_and_stack(function, batch))


@traced
def test_vmap_ensemble_gradients(layer):
    ensemble_parameters = {name: torch.stack([p, p * 1.1]) for name, p in layer.named_parameters()}
    weights = torch.rand(2, E).double().requires_grad_()

    def call_layer(parameters, weight):
        return functional_call(layer, parameters, (X, EDGES, weight))

    looped = [
        call_layer({name: p[i] for name, p in ensemble_parameters.items()}, weights[i])
        for i in range(2)
    ]
    outs = torch.vmap(call_layer)(ensemble_parameters, weights), torch.stack(looped)
    leaves = [weights, *ensemble_parameters.values()]
    assert_close(*([out, *torch.autograd.grad(out.square().sum(), leaves)] for out in outs))


def test_vmap_over_signals_is_one_launch():
    layer, xs = jf.JacobiProp(4), torch.randn(N, 5, 4)
    with record_cpu_launches() as launches:
        out = torch.vmap(lambda x: layer(x, EDGES), 1)(xs)
    assert len(launches) == 1
    assert_close(out, layer(xs.movedim(1, 0), EDGES))


@traced
def test_forward_mode_and_batched_gradients(layer):
    def function(x, weight):
        return layer(x, EDGES, weight).sin().sum(0)

    inputs = X, WEIGHT
    jacobian = functional.jacobian(function, inputs)
    assert_close(torch.func.jacfwd(function, (0, 1))(*inputs), jacobian)
    assert_close(functional.jacobian(function, inputs, vectorize=True), jacobian)
    assert_close(
        torch.func.hessian(lambda x: function(x, None).sum())(X),
        functional.hessian(lambda x: function(x, None).sum(), X),
    )
    with forward_ad.dual_level():
        out = function(X, forward_ad.make_dual(WEIGHT, WEIGHT))
        assert_close(forward_ad.unpack_dual(out).tangent, jacobian[1] @ WEIGHT)


def test_transforms_with_compile_and_export():
    layer = LAYERS["JacobiConv"]().double()
    expected = results(layer, layer, EDGES)[1]
    module = torch.export.export(layer, (X, EDGES)).module()
    assert_close(torch.func.grad(lambda x: module(x, EDGES).square().sum())(X), expected)
    assert_close(compiled(torch.func.grad(lambda x: layer(x, EDGES).square().sum()))(X), expected)
