"""Bases for each channel, `FavardProp` and `OptBasisProp`, against dense float64 recurrences."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import eval_jacobi
from torch.nn import Parameter

import jacobiconv_fast as jf
from jacobiconv_fast.bases import FlippedJacobi, Jacobi, Monomial, Recurrence
from tests import oracle
from tests.backends.gpu.test_preparation import OperationCounter
from tests.launches import record_cpu_launches
from tests.targets import gpu

N, C = 23, 3


def create_graph(device="cpu", symmetric=True, normalization="sym", node_count=N):
    """A `Graph`, and its operator as a dense matrix."""
    edges = oracle.random_edges(node_count, 4 * node_count, 1, symmetric)
    graph = jf.Graph(edges, num_nodes=node_count, normalization=normalization)
    with jf.use_backend("reference"):
        matrix = jf.poly_stack(torch.eye(node_count).double(), graph, 1, Monomial())[:, 1]
    return jf.Graph(edges.to(device), None, node_count, normalization=normalization), matrix.to(
        device
    )


def randomize(layer, spread=0.3):
    for parameter in layer.parameters():
        parameter.data += spread * (torch.rand_like(parameter) - 0.5)
    return layer


def list_terms(matrix, x, s, t, u):
    terms = [0, x.double()]
    for k in range(len(s)):
        terms.append(s[k] * (matrix @ terms[-1]) + t[k] * terms[-1] - u[k] * terms[-2])
    return torch.stack(terms[1:], -2)


def run_favard(layer, matrix, x):
    scale = layer.scale.double().clamp(min=0.01)
    terms = [0, x / scale[0]]
    for k in range(1, layer.K + 1):
        shifted = matrix @ terms[-1] - layer.shift[k - 1] * terms[-1]
        terms.append((shifted - scale[k - 1] * terms[-2]) / scale[k])
    return (torch.stack(terms[1:], -2) * layer.alpha).sum(-2)


def run_optbasis(layer, matrix, x):
    terms = [0 * x.double(), x.double() / x.double().norm(dim=-2, keepdim=True)]
    for _ in range(layer.K):
        residual = matrix @ terms[-1]
        for term in terms[:-3:-1]:
            residual = residual - (residual * term).sum(-2, keepdim=True) * term
        terms.append(residual / residual.norm(dim=-2, keepdim=True))
    return (torch.stack(terms[1:], -2) * layer.alpha).sum(-2)


def assert_same_with_gradients(actual, expected, inputs):
    tolerance = 1e-10 if actual.dtype == torch.float64 else 1e-4
    grad = torch.randn_like(actual)
    results = ([y, *torch.autograd.grad(y, inputs, grad.to(y.dtype))] for y in (actual, expected))
    for first, second in zip(*results, strict=True):
        assert (first - second).norm() <= tolerance * second.norm()


LAYERS = {"Favard": (jf.FavardProp, run_favard), "OptBasis": (jf.OptBasisProp, run_optbasis)}


def check_layer(name, device, dtype, K, shape=(N, C), **graph_options):
    layer = randomize(LAYERS[name][0](shape[-1], K)).to(device, dtype)
    graph, matrix = create_graph(device, node_count=shape[-2], **graph_options)
    layer.normalization = graph.convention.normalization
    x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
    inputs = [x, *(parameter for parameter in layer.parameters() if parameter.numel())]
    assert_same_with_gradients(layer(x, graph), LAYERS[name][1](layer, matrix, x), inputs)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_on_each_kernel(target, name):
    check_layer(name, target.device, torch.float32, 3, (9, 2))


@given(
    name=st.sampled_from(list(LAYERS)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    K=st.sampled_from([0, 1, 2, 10]),
    shape=st.sampled_from([(40, 1), (40, 7), (2, 40, 3), (2, 1, 40, 2), (30, 130)]),
    symmetric=st.booleans(),
    normalization=st.sampled_from(["sym", "rw", None]),
)
def test_layer_matches_definition(fast_target, name, dtype, K, shape, symmetric, normalization):
    options = {"symmetric": symmetric, "normalization": normalization}
    check_layer(name, fast_target.device, dtype, K, shape, **options)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("K", [20, 40])
def test_favard_high_order(symmetric, K):
    check_layer("Favard", "cpu", torch.float32, K, (700, 13), symmetric=symmetric)


@pytest.mark.parametrize("name", LAYERS)
def test_second_derivatives(name):
    layer, (graph, _) = randomize(LAYERS[name][0](2, 3)).double(), create_graph(node_count=7)
    names = dict(layer.named_parameters())

    def run(x, *parameters):
        return torch.func.functional_call(
            layer, dict(zip(names, parameters, strict=True)), (x, graph)
        )

    inputs = torch.randn(7, 2).double().requires_grad_(), *names.values()
    assert torch.autograd.gradcheck(run, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, inputs)


def test_initial_values():
    layer, x = jf.FavardProp(C, 4), torch.randn(N, C)
    expected = {"alpha": torch.eye(5, 1).repeat(1, C), "shift": torch.zeros(4, C)}
    torch.testing.assert_close(dict(layer.state_dict()), expected | {"scale": torch.ones(5, C)})
    graph = create_graph()[0]
    torch.testing.assert_close(layer(x, graph), x)
    torch.testing.assert_close(jf.OptBasisProp(C)(x, graph), x / x.norm(dim=0))


def test_favard_clamps_scale():
    layer, (graph, matrix) = randomize(jf.FavardProp(C, 3)), create_graph()
    layer.scale.data[0, 0], layer.scale.data[2, 1] = -1, 0.001
    x = torch.randn(N, C)
    expected = run_favard(layer, matrix, x)
    assert_same_with_gradients(layer(x, graph), expected, list(layer.parameters()))


def test_favard_frequency_response():
    layer, (graph, matrix) = randomize(jf.FavardProp(C, 5)).double(), create_graph()
    z, vectors = torch.linalg.eigh(matrix)
    x = torch.randn(N, C).double()
    expected = vectors @ (layer.frequency_response(1 - z) * (vectors.T @ x))
    torch.testing.assert_close(layer(x, graph), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exhausted_krylov_space(fast_target, dtype):
    """The channels are zero, an eigenvector, the sum of two, and a tiny generic vector."""
    graph, matrix = create_graph(fast_target.device)
    vectors = torch.linalg.eigh(matrix).eigenvectors
    generic = torch.randn_like(vectors[0])
    x = torch.stack(
        [0 * generic, vectors[:, -1], vectors[:, 0] + vectors[:, -1], 1e-25 * generic], 1
    )
    x, layer = x.to(dtype).requires_grad_(), jf.OptBasisProp(4, 4).to(x.device, dtype)
    for k in range(5):
        layer.alpha.data.zero_()[k] = 1
        out = layer(x, graph)
        assert out.norm(dim=0).tolist() == pytest.approx([0, int(k < 1), int(k < 2), 1], abs=1e-5)
        assert all(g.isfinite().all() for g in torch.autograd.grad(out.sum(), [x, layer.alpha]))


def test_optbasis_thread_count_invariance(threads):
    layer, edges = randomize(jf.OptBasisProp(7, 4)), oracle.random_edges(20_000, 60_000)
    x, results = torch.randn(20_000, 7, requires_grad=True), []
    for count in (1, 3):
        threads(count)
        out = layer(x, edges)
        results.append([out, *torch.autograd.grad(out, [x, layer.alpha], out)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("function", ["filter", "stack", "sum"])
@pytest.mark.parametrize("normalization", ["sym", None])
@pytest.mark.parametrize("columns", [(), (1,), (C,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_recurrence_for_each_channel(fast_target, function, normalization, columns, dtype):
    K, options = 5, {"dtype": dtype, "device": fast_target.device}
    graph, matrix = create_graph(fast_target.device, normalization=normalization)
    s, t = ((torch.rand(K + 2, *columns, **options) + 0.5).requires_grad_() for _ in range(2))
    gamma = torch.rand(K, **options).requires_grad_()
    x, alpha = (torch.randn(n, C, **options).requires_grad_() for n in (N, K + 1))
    basis = Recurrence(s, t, [0.5] * (K + 2))
    terms = list_terms(matrix, x, s[:K], t[:K], basis.u)
    terms = terms * torch.cat([gamma.new_ones(1), gamma]).double().cumprod(0)[:, None]
    actual = {
        "filter": lambda: jf.poly_filter(x, graph, alpha, basis, gamma),
        "stack": lambda: (jf.poly_stack(x, graph, K, basis, gamma) * alpha).sum(-2),
        "sum": lambda: jf.poly_sum(x[:, None] * alpha, graph, basis, gamma),
    }[function]()
    assert_same_with_gradients(actual, (terms * alpha).sum(-2), [x, alpha, s, t, gamma])


def test_jacobi_for_each_channel():
    a, b = torch.tensor([0.0, 2.0, -0.5]).double(), torch.tensor([1.0, 0.3, 4.0]).double()
    z = torch.linspace(-1, 1, 9).double()
    expected = eval_jacobi(
        torch.arange(7)[:, None].numpy(), a.numpy(), b.numpy(), z[:, None, None].numpy()
    )
    torch.testing.assert_close(Jacobi(a, b).evaluate(z, 6), torch.from_numpy(expected))
    flipped = torch.stack([FlippedJacobi(float(v), 1.0).evaluate(z, 6) for v in a], -1)
    torch.testing.assert_close(FlippedJacobi(a, 1.0).evaluate(z, 6), flipped)


@pytest.mark.parametrize("shape", [(), (C,)])
@pytest.mark.parametrize("shared_filter", [False, True])
def test_learnt_jacobi_matches_tensor_operations(target, shape, shared_filter):
    options = {"learn_ab": True, "shared_filter": shared_filter, "gamma_max": 0.8}
    layer = randomize(jf.JacobiProp(C, 4, torch.rand(shape), 0.5, **options)).to(target.device)
    graph, x = create_graph(target.device)[0], torch.randn(N, C, device=target.device)
    actual = layer(x.requires_grad_(), graph)
    with jf.use_backend("reference"):
        expected = layer(x, graph)
    assert_same_with_gradients(actual, expected, [x, *layer.parameters()])


def test_ill_conditioned_chebyshev_expansion():
    """These polynomials are 10^5 times larger at -1 than on the spectrum of a complete graph."""
    edges = torch.ones(N, N).fill_diagonal_(0).nonzero().T
    b, x, alpha = torch.tensor([30.0, 25.0, 1.0]), torch.randn(N, C), torch.ones(11, C)
    expected = [
        jf.poly_filter(x.double(), edges, alpha, Jacobi(1, float(v)))[:, c] for c, v in enumerate(b)
    ]
    actual = jf.poly_filter(x, edges, alpha, Jacobi(1, b))
    for channel, column in enumerate(expected):
        assert (actual[:, channel] - column).norm() < 1e-5 * column.norm()


def test_layers_with_a_basis_for_each_channel():
    basis, (graph, matrix) = Jacobi(Parameter(torch.rand(C)), 1.0), create_graph()
    z, vectors = torch.linalg.eigh(matrix)
    prop, x = randomize(jf.JacobiProp(C, 4, basis=basis)).double(), torch.randn(N, C).double()
    expected = vectors @ (prop.frequency_response(1 - z) * (vectors.T @ x))
    torch.testing.assert_close(prop(x, graph), expected)
    torch.testing.assert_close(prop(x[:, 1:], graph, channels=slice(1, 3)), expected[:, 1:])
    conv = jf.FullCoefConv(C, C, 4, basis=basis, bias=False).double()
    expected = vectors @ torch.einsum("ni,nio->no", vectors.T @ x, conv.frequency_response(1 - z))
    torch.testing.assert_close(conv(x, graph), expected)


FUSED = {"learn_ab": lambda: jf.JacobiProp(C, learn_ab=True), "Favard": lambda: jf.FavardProp(C)}


@pytest.mark.parametrize("name", FUSED)
def test_one_filter_launch_each_way(name):
    with record_cpu_launches() as launches:
        FUSED[name]()(torch.randn(N, C), oracle.random_edges(N, 90)).sum().backward()
    assert len(launches) == 2


@pytest.mark.parametrize("name", FUSED)
def test_at_most_25_operations_on_a_gpu(name):
    target, native_launch_count = gpu.targets()[0], 5
    with target.activate():
        layer, graph = FUSED[name]().to(target.device), create_graph(target.device)[0]
        x, grad = torch.randn(2, N, C, device=target.device)
        layer(x.requires_grad_(), graph).backward(grad)
        with OperationCounter() as counter:
            out = layer(x, graph)
            with torch.no_grad():  # The autograd engine would leave the mode.
                out.grad_fn.apply(grad)
    assert 8 < counter.count <= 25 - native_launch_count


def test_errors():
    x, edges, alpha = torch.randn(N, C), oracle.random_edges(N, 90), torch.ones(4)
    for run, message in [
        (lambda: Jacobi(torch.ones(2), torch.ones(3)), "a and b must have the same number"),
        (lambda: Jacobi(torch.ones(2, 2)), r"a must be one number or \[C\]"),
        (lambda: jf.poly_filter(x, edges, alpha, Jacobi(torch.ones(2))), "for 2 channels"),
        (lambda: jf.poly_stack(x, edges, 3, Jacobi(torch.ones(2))), "for 2 channels"),
        (lambda: jf.JacobiProp(C, basis=Jacobi(torch.ones(2))), "for 2 channels"),
        (lambda: jf.spectral.fit_filter(torch.exp, 3, Jacobi(torch.ones(2))), "for 2 channels"),
        (lambda: jf.poly_filter(x, edges, alpha, Jacobi(torch.tensor([0, -4.0, 0]))), "by zero"),
        (lambda: jf.poly_filter(x, edges, alpha, Jacobi(torch.tensor(-4.0))), "by zero"),
        (lambda: jf.FavardProp(2)(x, edges), "x has 3 channels, but the layer has 2"),
        (lambda: jf.OptBasisProp(2, normalization="row"), "normalization must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            run()


def test_stored_terms(monkeypatch):
    monkeypatch.setattr("jacobiconv_fast.ops.term_storage._MIN_MEMORY_BYTES", 0)
    x, edges, basis = torch.randn(N, C), oracle.random_edges(N, 90), Jacobi(torch.rand(C))
    stored = jf.poly_stack(x, edges, 3, basis, out=torch.empty(N, 4, C))
    torch.testing.assert_close(stored, jf.poly_stack(x, edges, 3, basis))
    with pytest.raises(ValueError, match="one basis for all channels"):
        jf.JacobiConv(C, C, basis=basis).precompute_terms(x, edges)
