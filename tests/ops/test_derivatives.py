import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import jacobiconv_fast as jf
from jacobiconv_fast.bases import Bernstein, Jacobi, Recurrence
from tests import oracle

N, K, C = 7, 3, 2
EDGES = oracle.random_edges(N, 18)


def make_leaf(*shape):
    return (torch.rand(shape, dtype=torch.float64) + 0.3).requires_grad_()


# Each factory returns the learnable inputs and a function that maps them to (graph, basis).
SETTINGS = {
    "fixed": lambda: ((), lambda: (EDGES, Jacobi(2, -0.25))),
    "bernstein": lambda: ((), lambda: (EDGES, Bernstein())),
    "a and b": lambda: ((make_leaf(), make_leaf()), lambda a, b: (EDGES, Jacobi(a, b))),
    "recurrence": lambda: (
        (make_leaf(K), make_leaf(K), make_leaf(K)),
        lambda *stu: (EDGES, Recurrence(*stu)),
    ),
    "recurrence with a zero": lambda: (
        (make_leaf(K), make_leaf(K)),
        lambda t, u: (EDGES, Recurrence(torch.tensor([1.0, 0, 2]), t, u)),
    ),
    "weights and a": lambda: (
        (make_leaf(18), make_leaf()),
        lambda weight, a: (jf.Graph(EDGES, weight, N, add_self_loops=True), Jacobi(a, 0.5)),
    ),
}
FUNCTIONS = {
    "filter": lambda xs, beta, gamma, graph, basis: jf.poly_filter(
        xs[:, 0], graph, beta, basis, gamma
    ),
    "no gamma": lambda xs, beta, gamma, graph, basis: jf.poly_filter(
        xs[:, 0], graph, beta[:, 0], basis
    ),
    "stack": lambda xs, beta, gamma, graph, basis: jf.poly_stack(xs[:, 0], graph, K, basis, gamma),
    "sum": lambda xs, beta, gamma, graph, basis: jf.poly_sum(xs, graph, basis, gamma),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(name, setting):
    extra_inputs, make_graph_and_basis = SETTINGS[setting]()
    inputs = make_leaf(N, K + 1, C), make_leaf(K + 1, C), make_leaf(K), *extra_inputs

    def function(xs, beta, gamma, *extra_values):
        return FUNCTIONS[name](xs, beta, gamma, *make_graph_and_basis(*extra_values))

    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs, fast_mode=True)


def test_theta_gradient_with_create_graph():
    prop, x = jf.JacobiProp(C, K, gamma_max=1.5).double(), make_leaf(N, C)
    loss = prop(x, EDGES).square().sum()
    (fused,) = torch.autograd.grad(loss, prop.theta, retain_graph=True)
    (composed,) = torch.autograd.grad(loss, prop.theta, create_graph=True)
    oracle.assert_close(composed, fused)


@pytest.mark.parametrize("learn_ab", [False, True])
def test_no_term_is_saved_for_backward(learn_ab):
    x, saved = torch.randn(5000, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        jf.JacobiProp(8, K=40, learn_ab=learn_ab)(x, oracle.random_edges(5000, 9000))
    assert [t.data_ptr() for t in saved if t.numel() >= 5000] == [x.data_ptr()]
