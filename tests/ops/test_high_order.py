"""High orders on graphs where the terms grow.

On a directed ring Â is a cyclic shift, so the Fourier transform gives the exact filter.
"""

import math

import pytest
import torch

import jacobiconv_fast as jf
from jacobiconv_fast import bases
from tests import oracle
from tests.oracle import assert_close
from tests.pytorch.cases import compiled

N = 50
RING = torch.stack([torch.arange(N), torch.arange(N).roll(1)])
X = torch.randn(N, 2, generator=torch.Generator().manual_seed(0))


def filter_on_ring(response, x):
    z = torch.exp(2j * math.pi * torch.arange(N).double() / N)
    return torch.fft.ifft(response(z)[:, None] * torch.fft.fft(x.double(), dim=0), dim=0).real


@pytest.mark.parametrize(
    ("edges", "options"),
    [
        (RING, {"K": 200, "gamma_max": 0.3}),
        (RING, {"K": 1000, "gamma_max": 0.53}),
        (RING, {"K": 120}),
        (RING, {"K": 110, "gamma_max": 0.3, "learn_ab": True}),
        (oracle.random_edges(N, 200), {"K": 300, "gamma_max": 0.5}),
        (oracle.random_edges(N, 200, symmetric=True), {"K": 200, "a": 60, "gamma_max": 0.7}),
        (oracle.random_edges(N, 9000), {"K": 20, "gamma_max": 0.003, "normalize": False}),
    ],
)
@pytest.mark.parametrize("form", ["edges", "graph", "learnt weights", "compiled"])
def test_jacobi_prop(fast_target, edges, options, form):
    if form == "compiled" and "learn_ab" in options:
        pytest.skip("tracing a learnt table of this order takes minutes")
    device, prop = fast_target.device, jf.JacobiProp(2, **options)
    matrix = oracle.adjacency(edges, N, None, "sym" if prop.normalize else None).to_dense()
    x, beta, theta = (t.detach().double().requires_grad_() for t in (X, prop.beta, prop.theta))
    gamma = prop.gamma_max * theta.tanh()
    expected = oracle.jacobi_filter(x, matrix, beta, options.get("a", 1), 1, gamma)
    expected_grads = torch.autograd.grad(expected, [x, beta, theta], X.double())

    x, graph, run_layer = X.to(device).clone().requires_grad_(), [edges.to(device)], prop.to(device)
    if form == "graph":
        graph = [prop.prepare(graph[0], num_nodes=N)]
    elif form == "learnt weights":
        graph.append(torch.ones(edges.shape[1], device=device, requires_grad=True))
    elif form == "compiled":
        run_layer = compiled(prop, "eager")
    for _ in range(2):  # The second call may use a cached plan.
        assert_close(actual := run_layer(x, *graph), expected)
    grads = torch.autograd.grad(actual, [x, prop.beta, prop.theta], X.to(device))
    for grad, expected_grad in zip(grads, expected_grads, strict=True):
        assert_close(grad, expected_grad)


def test_stack_and_sum():
    K, basis, matrix = 200, bases.Jacobi(1, 1), oracle.adjacency(RING, N).to_dense()
    gamma = torch.full((K,), 0.4).index_fill(0, torch.tensor(150), 0)
    terms = oracle.jacobi_terms(X.double(), matrix, K, 1, 1, gamma.double())
    assert_close(jf.poly_stack(X, RING, K, basis, gamma), terms)
    assert_close(jf.poly_sum(X[:, None].expand(-1, K + 1, -1), RING, basis, gamma), terms.sum(1))


def test_full_coef_conv():
    conv = jf.FullCoefConv(2, 1, K=200, gamma_max=0.5, bias=False)
    gamma, matrix = 0.5 * conv.prop.theta.double().tanh(), oracle.adjacency(RING, N).to_dense()
    terms = oracle.jacobi_terms(X.double(), matrix, 200, 1, 1, gamma)
    assert_close(conv(X, RING), (terms * conv.lin.weight).sum((1, 2))[:, None])


def test_decaying_coefficients():
    coefficients = 0.3 ** torch.arange(201).double()
    expected = filter_on_ring(lambda z: 1 / (1 - 0.6 * z + 0.09), X)  # the generating function
    assert_close(jf.poly_filter(X, RING, coefficients, bases.Chebyshev(2)), expected)


@pytest.mark.parametrize("K", [16, 30, 44])
def test_bernstein_on_a_directed_graph(K):
    prop = jf.BernProp(K).double()
    prop.temp.data = 0.5 ** torch.arange(K + 1).double()
    expected = filter_on_ring(lambda z: ((3 + z) / 4) ** K, X)  # the binomial theorem
    assert_close(prop(X, RING), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layer", [jf.BernProp, jf.ChebIIProp])
def test_identity_is_accurate_or_rejected(layer, dtype):
    x, rejected = X.to(dtype), []
    for K in range(4, 130, 3):
        try:
            actual = layer(K).to(dtype)(x, RING)
        except ValueError as error:
            rejected.append((K, str(error)))
        else:
            assert_close(actual, x, 1e-4 if dtype == torch.float32 else 1e-8)
    assert rejected[0][0] > 16
    assert all(message.startswith(f"K = {K} is too high") for K, message in rejected)


@pytest.mark.parametrize("layer", [jf.BernProp, jf.ChebIIProp])
def test_high_order_is_accepted_on_an_undirected_graph(layer):
    edges, weight = oracle.random_edges(N, 200, symmetric=True), torch.rand(200).repeat(2)
    assert_close(layer(300)(X, edges, weight), X)


@pytest.mark.parametrize("K", [20, 64])
@pytest.mark.parametrize("mode", ["compile", "vmap", "jvp"])
def test_cancellation_under_transforms(mode, K):
    prop = jf.ChebIIProp(K)
    run_layer = {
        "compile": lambda: compiled(prop)(X, RING),
        "vmap": lambda: torch.vmap(lambda x: prop(x, RING))(X[None])[0],
        "jvp": lambda: torch.func.jvp(lambda x: prop(x, RING), (X,), (X,))[1],
    }[mode]
    if K == 20:
        assert_close(run_layer(), X)
    else:
        with pytest.raises((ValueError, RuntimeError), match="K = 64 is too high"):
            run_layer()


def test_overflow_is_rejected():
    with pytest.raises(ValueError, match=r"K = 200 is too high .* overflow torch.float32"):
        jf.JacobiProp(2, K=200)(X, RING)
    assert jf.JacobiProp(2, K=200)(X * torch.nan, RING).isnan().all()
