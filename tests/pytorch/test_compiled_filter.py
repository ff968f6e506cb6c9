"""The operators that a compiled filter runs on the CPU, and their cached launches."""

import re

import pytest
import torch
from torch.testing import assert_close

import jacobiconv_fast as jf
from tests.launches import record_cpu_launches
from tests.pytorch.cases import EDGES, N, X, assert_like_eager, compiled, results


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_cached_launches_follow_the_arguments(backend):
    layers = [
        jf.JacobiProp(4, 3),
        jf.JacobiProp(4, 3, a=2.0),
        jf.JacobiProp(4, 3, gamma_max=2.0),
        jf.JacobiProp(4, 3, shared_filter=True),
    ]
    graph = layers[0].prepare(EDGES, num_nodes=N)
    for layer in layers:
        function = compiled(layer.double(), backend)
        for _ in range(3):
            torch.nn.init.normal_(layer.beta)
            assert_like_eager(function, layer, graph)


def test_filter_with_constant_coefficients():
    layer = jf.APPNP(3, 0.1)
    function, graph = compiled(layer), layer.prepare(EDGES, num_nodes=N)
    for _ in range(3):
        assert_like_eager(function, layer, graph)


def test_graph_needs_no_look_up():
    layer, programs = jf.JacobiProp(4, 3).double(), []
    function = compiled(layer, lambda program, inputs: programs.append(program.code) or program)
    function(X, layer.prepare(EDGES, num_nodes=N))
    assert re.findall(r"ops\.jacobiconv_fast\.(\w+)", programs[0]) == ["compiled_filter"]


def test_backward_pass_keeps_the_back_end_of_the_forward_pass():
    layer, x = jf.JacobiProp(4, 3).double(), X.clone().requires_grad_()
    function, graph = compiled(layer), layer.prepare(EDGES, num_nodes=N)
    with record_cpu_launches() as launches:
        out = function(x, graph).sum()
        with jf.use_backend("reference"):
            out.backward()
            assert len(launches) == 2
            out = function(x, graph).sum()
        out.backward()
    assert len(launches) == 2


def test_second_derivative_without_aot_autograd():
    layer = jf.JacobiProp(4, 3).double()

    def differentiate(function):
        def compute_gradient(x, edges):
            return torch.autograd.grad(function(x, edges).square().sum(), x, create_graph=True)[0]

        return results(compute_gradient, layer, EDGES)

    assert_close(differentiate(compiled(layer, "eager")), differentiate(layer))
