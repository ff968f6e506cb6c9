"""Shared cases for the PyTorch integration tests. Expected values come from eager calls."""

import pytest
import torch
from torch.testing import assert_close

import jacobiconv_fast as jf
from tests import oracle

N, E = 9, 30
EDGES, OTHER = oracle.random_edges(N, E), oracle.random_edges(N, E, seed=1)
X = torch.arange(N * 4).double().sin().view(N, 4)
WEIGHT = torch.arange(E).double().cos() + 1.5


def randomize(layer):
    for parameter in layer.parameters():
        parameter.data += 0.3 * torch.rand_like(parameter)
    return layer


LAYERS = {
    "JacobiConv": lambda: jf.JacobiConv(4, 2, 3),
    "learnt a and b": lambda: jf.JacobiProp(4, 3, learn_ab=True),
    "a and b for each channel": lambda: jf.JacobiProp(4, 3, torch.arange(4.0), learn_ab=True),
    "FavardProp": lambda: randomize(jf.FavardProp(4, 3)),
    "OptBasisProp": lambda: randomize(jf.OptBasisProp(4, 3)),
    "FullCoefConv": lambda: jf.FullCoefConv(4, 2, 3),
    "APPNP": lambda: jf.APPNP(3, 0.1),
    "SGConv": lambda: jf.SGConv(4, 2, 2),
    "SSGConv": lambda: jf.SSGConv(4, 5, 0.1, 2),
    "TAGConv": lambda: jf.TAGConv(4, 2),
    "ChebConv": lambda: jf.ChebConv(4, 5, 3),
    "ChebConv on D - A": lambda: jf.ChebConv(4, 2, 3, None),
    "LGConv": jf.LGConv,
    "GPRProp": lambda: jf.GPRProp(3, 0.1),
    "BernProp": lambda: jf.BernProp(3),
    "ChebIIProp": lambda: jf.ChebIIProp(3, Init=True),
}
# Tracing is slow, and these four layers cover every operator.
traced = pytest.mark.parametrize(
    "layer", ["JacobiConv", "learnt a and b", "TAGConv", "ChebConv on D - A"], indirect=True
)


def results(function, module, *graph):
    """Return the output and the gradients of x, the parameters and any learnable edge weights."""
    x = X.clone().requires_grad_()
    out = function(x, *graph)
    weights = [argument for argument in graph if getattr(argument, "requires_grad", False)]
    return [out, *torch.autograd.grad(out.square().sum(), [x, *module.parameters(), *weights])]


def assert_like_eager(function, layer, *graph):
    owner = function if isinstance(function, torch.fx.GraphModule) else layer
    assert_close(results(function, owner, *graph), results(layer, layer, *graph))


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": backend, **options})


def learnt():
    return WEIGHT.clone().requires_grad_()
