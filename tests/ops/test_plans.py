"""Reuse and invalidation of cached launch plans."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrize
from torch_geometric import nn as pyg

import jacobiconv_fast as jf
from jacobiconv_fast.backends import gpu_heuristics
from jacobiconv_fast.nn.base import FilterLayer
from jacobiconv_fast.ops.plans import FilterPlan
from tests import oracle

EDGES = oracle.ladder(12, (9, 5))
LAYERS = {
    "JacobiProp": lambda: jf.JacobiProp(3, 4),
    "APPNP": lambda: jf.APPNP(4, 0.1),
    "GPRProp": lambda: jf.GPRProp(4, 0.1),
    "BernProp": lambda: jf.BernProp(4),
    "ChebIIProp": lambda: jf.ChebIIProp(4),
}
parametrize_layers = pytest.mark.parametrize("name", LAYERS)


def create_layer(name, device="cpu", **options):
    layer = LAYERS[name]().to(device)
    for parameter in layer.parameters():
        parameter.data = torch.linspace(-0.5, 1, parameter.numel()).view_as(parameter).to(device)
    graph = layer.prepare(EDGES.to(device), **options)
    layer(torch.zeros(12, 3, device=device), graph)  # Plans are built from the second call on.
    return layer, graph


def run_pass(layer, graph, x, grad):
    z = layer(x.requires_grad_(), graph)
    leaves = [leaf for leaf in (x, *layer.parameters()) if leaf.requires_grad]
    return z, *torch.autograd.grad(z, leaves, grad)


def assert_matches_reference(layer, graph, x, grad):
    results = run_pass(layer, graph, x, grad)
    with jf.use_backend("reference"):
        for result, expected in zip(results, run_pass(layer, graph, x, grad), strict=True):
            oracle.assert_close(result, expected)


@parametrize_layers
@pytest.mark.parametrize("optimize", [False, True])
def test_each_kernel_plan(target, name, optimize):
    layer, graph = create_layer(name, target.device, optimize=optimize)
    with gpu_heuristics.override(cluster=2):
        for _ in range(2):
            assert_matches_reference(layer, graph, *torch.randn(2, 12, 3, device=target.device))


@parametrize_layers
def test_repeated_call_skips_validation(name):
    layer, graph = create_layer(name)
    x, grad = torch.randn(2, 12, 3)
    expected = run_pass(layer, graph, x, grad)
    with (
        mock.patch.object(FilterLayer, "get_operator", pytest.fail),
        mock.patch.object(FilterPlan, "run_new_backward", pytest.fail),
    ):
        torch.testing.assert_close(run_pass(layer, graph, x, grad), expected, rtol=0, atol=0)


@parametrize_layers
def test_tensor_metadata_changes(name):
    layer, graph = create_layer(name)
    variants = [
        lambda: torch.randn(12, 3),
        lambda: torch.randn(3, 12).T,
        lambda: torch.randn(1, 1).expand(12, 3),
        lambda: torch.randn(12, 3, dtype=torch.cfloat).conj().imag,
        lambda: torch._neg_view(torch.randn(12, 3)),
    ]
    for create_x in variants * 2:
        for create_grad in variants:
            assert_matches_reference(layer, graph, create_x(), create_grad())
    for shape in [(2, 12, 3), (2, 2, 12, 3)]:
        assert_matches_reference(layer, graph, *torch.randn(2, *shape))
    for change in (lambda: layer.double(), lambda: layer.requires_grad_(False)):
        change()
        assert_matches_reference(layer, graph, *torch.randn(2, 12, 3).double())


@pytest.mark.parametrize(
    ("attribute", "value"),
    [("K", 2), ("alpha", 0.5), ("dropout", 1.0), ("aggr_module", pyg.MaxAggregation())],
)
def test_appnp_attribute_changes(attribute, value):
    (layer, graph), x = create_layer("APPNP"), torch.randn(12, 3)
    expected = pyg.APPNP(4, 0.1)
    layer(x, graph)
    for module in (layer, expected):
        setattr(module, attribute, value)
    oracle.assert_close(layer(x, graph), expected(x, EDGES))


def test_jacobi_attribute_changes():
    (layer, graph), x = create_layer("JacobiProp"), torch.randn(12, 3)
    changes = [
        lambda: setattr(layer, "gamma_max", 2.0),
        lambda: parametrize.register_parametrization(layer, "beta", torch.nn.Sigmoid()),
        lambda: layer.register_message_forward_hook(lambda layer, inputs, out: 2 * out),
    ]
    for change in changes:
        previous_output = layer(x, graph)
        change()
        assert not layer(x, graph).allclose(previous_output)
        oracle.assert_close(layer(x, graph), layer(x, copy.deepcopy(graph)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_invalid_input_after_a_valid_call():
    (layer, graph), x = create_layer("JacobiProp"), torch.randn(12, 3)
    layer(x, graph)
    nested = torch.nested.nested_tensor([x, x[:2]])
    for invalid in (x[:5], x[:, :2], x.long(), x.to_sparse_csr(), x.numpy(), None, nested):
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            layer(invalid, graph)
    layer.add_self_loops = True
    with pytest.raises(ValueError, match="is a Graph prepared as"):
        layer(x, graph)


@parametrize_layers
def test_second_derivatives(name):
    layer, graph = create_layer(name)
    names = [name for name, _ in layer.double().named_parameters()]

    def call(x, *parameters):
        return torch.func.functional_call(
            layer, dict(zip(names, parameters, strict=True)), (x, graph)
        )

    inputs = torch.randn(12, 3, dtype=torch.float64, requires_grad=True), *layer.parameters()
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, inputs)


def test_plans_are_bounded_and_freed_without_garbage_collection():
    (layer, graph), x = create_layer("APPNP"), torch.randn(12, 3)
    for index in range(100):
        layer.alpha = index / 100
        run_pass(layer, graph, x, x.detach())
    assert 0 < len(graph.fixed_matrix.plans) <= 32
    matrix = weakref.ref(graph.fixed_matrix)
    gc.disable()
    try:
        del graph
        assert matrix() is None
    finally:
        gc.enable()
