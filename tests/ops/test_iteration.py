"""Iterations and `plan_product` against dense products."""

import math

import pytest
import torch

import jacobiconv_fast as jf
from jacobiconv_fast.backends.interface import Projection
from jacobiconv_fast.graph.convention import UNNORMALIZED_CONVENTION
from jacobiconv_fast.ops.iteration import plan_product, run_fused_iteration, run_iteration
from jacobiconv_fast.ops.selection import select_operator
from tests import oracle

N = 12
EDGES = oracle.random_edges(N, 60)
DENSE = torch.sparse_coo_tensor(EDGES.flip(0), torch.ones(60).double(), (N, N)).to_dense()


def plan_like(x):
    operator = select_operator(EDGES.to(x.device), None, UNNORMALIZED_CONVENTION, N, x.device)
    return plan_product(operator, x)


def test_signals_with_equal_or_other_metadata(target):
    x = torch.randn(N, 6, device=target.device)
    multiply = plan_like(x)
    for signal in (x, x.cos(), x.double(), x[:, :3], x.T.contiguous().T, x.expand(2, N, 6)):
        oracle.assert_close(multiply(signal), DENSE @ signal.cpu().double())


def test_signal_that_requires_a_gradient():
    x, grad = torch.randn(2, N, 6)
    out = plan_like(x)(x.requires_grad_())
    oracle.assert_close(torch.autograd.grad(out, x, grad)[0], DENSE.T @ grad.double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", ["scales", "values", "shared pairs"])
@pytest.mark.parametrize(("width", "mask_width"), [(1, None), (3, 1), (7, 7), (37, None), (37, 37)])
def test_iteration(fast_target, dtype, form, width, mask_width):
    device, node_count = fast_target.device, 203
    edges = oracle.ladder(node_count)
    if form == "shared pairs":
        edges = torch.cartesian_prod(torch.arange(40), torch.arange(100, node_count)).T
        edges = torch.cat([edges, edges.flip(0)], 1)
    weight = torch.rand(edges.shape[1], device=device) + 0.5 if form == "values" else None
    graph = jf.Graph(edges.to(device), weight, node_count, optimize=form == "shared pairs")
    x = torch.randn(node_count, width, dtype=dtype, device=device)
    is_fixed = mask_width and torch.rand(node_count, mask_width, device=device) < 0.3
    matrix, z = oracle.adjacency(edges, node_count, weight).to(device), x.double()
    for _ in range(5):
        z = (0.8 * (matrix @ z) + 0.2 * x).clamp(-0.25, 0.125)
        z = z if is_fixed is None else x.double().where(is_fixed, z)
    operator = select_operator(graph, None, graph.convention, node_count, x.device)
    arguments = operator, x, 5, 0.8, Projection(-0.25, 0.125, is_fixed, x)
    fused = run_fused_iteration(*arguments)
    assert (fused is not None) == fast_target.name.startswith("cpu")
    for actual in (run_iteration(*arguments), *[fused] * (fused is not None)):
        oracle.assert_close(actual, z, 1e-6)
        is_free = torch.ones_like(x).bool() if is_fixed is None else ~is_fixed.expand_as(x)
        assert torch.equal(actual[~is_free], x[~is_free])
        assert -0.25 <= actual[is_free].min() <= actual[is_free].max() <= 0.125


def test_fused_iteration_keeps_nan_and_fixed_infinity():
    operator = select_operator(
        torch.tensor([[0, 2], [1, 3]]), None, UNNORMALIZED_CONVENTION, 4, DENSE.device
    )
    x = torch.tensor([[math.inf], [0], [math.nan], [0]])
    z = run_fused_iteration(operator, x, 3, 1, Projection(0, 1, x != 0, x))
    torch.testing.assert_close(
        z, torch.tensor([[math.inf], [1], [math.nan], [math.nan]]), equal_nan=True
    )
