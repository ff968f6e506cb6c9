"""The layers with no PyG equivalent, compared with their formulas."""

import math

import numpy as np
import pytest
import torch
from scipy import interpolate, special
from torch_geometric.utils import get_laplacian, remove_self_loops, to_dense_adj

import jacobiconv_fast as jf
from tests import oracle
from tests.oracle import assert_close

N, K = 20, 6
EDGES = oracle.random_edges(N - 1, 50, symmetric=True)
WEIGHT = (torch.rand(50).double() + 0.1).repeat(2)
X = torch.randn(N, 3, dtype=torch.float64)
CHEBYSHEV_NODES = np.cos((K - np.arange(K + 1) + 0.5) * np.pi / (K + 1))


def evaluate_gpr(temp, lam):
    return sum(temp[k] * (1 - lam) ** k for k in range(K + 1))


def evaluate_bernstein(temp, lam):
    terms = (math.comb(K, k) / 2**K * (2 - lam) ** (K - k) * lam**k for k in range(K + 1))
    return sum(max(value, 0) * term for value, term in zip(temp, terms, strict=True))


def evaluate_interpolant(temp, lam):
    return interpolate.barycentric_interpolate(CHEBYSHEV_NODES, temp.clip(min=0), lam - 1)


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    ("layer", "response"),
    [
        (jf.GPRProp(K, 0.1), evaluate_gpr),
        (jf.BernProp(K), evaluate_bernstein),
        (jf.ChebIIProp(K), evaluate_interpolant),
    ],
)
def test_filter_matches_eigendecomposition(takes_path, layer, response, weight):
    torch.nn.init.normal_(layer.double().temp)
    temp = layer.temp.detach().numpy()
    edges, weight = remove_self_loops(EDGES, weight)
    matrix = oracle.adjacency(edges, N, weight, add_self_loops=response is evaluate_gpr)
    with takes_path("fused"):
        out = layer(X, edges, weight)
    assert_close(out, oracle.spectral_filter(X, matrix, lambda z: response(temp, 1 - z)))
    assert_close(layer(X, layer.prepare(edges, weight, N)), out)
    lam = np.linspace(0, 2, 7)
    assert_close(layer.frequency_response(lam)[:, 0], torch.tensor(response(temp, lam)))
    assert list(layer.state_dict()) == ["temp"]


def test_bernstein_on_a_directed_graph_with_loops():
    layer, edges = jf.BernProp(K).double(), oracle.random_edges(N, 60)
    index, values = get_laplacian(edges, None, "sym", torch.float64, N)
    laplacian = to_dense_adj(index, edge_attr=values)[0].T
    reflected_laplacian = 2 * torch.eye(N) - laplacian

    def expected(x, temp):
        terms = (
            math.comb(K, k)
            / 2**K
            * reflected_laplacian.matrix_power(K - k)
            @ laplacian.matrix_power(k)
            @ x
            for k in range(K + 1)
        )
        return sum(value * term for value, term in zip(temp.relu(), terms, strict=True))

    oracle.assert_same_function(
        lambda x, temp: torch.func.functional_call(layer, {"temp": temp}, (x, edges)),
        expected,
        {"x": X, "temp": torch.randn(K + 1).double()},
    )


@pytest.mark.parametrize(
    ("layer", "temp"),
    [
        (jf.GPRProp(2, 0.2), [0.2, 0.16, 0.64]),
        (jf.GPRProp(2, -0.5, "NPPR"), [4 / 7, -2 / 7, 1 / 7]),
        (jf.GPRProp(2, 1, "SGC"), [0, 1, 0]),
        (jf.GPRProp(2, 0.1, "WS", np.array([3.0, 2, 1])), [3, 2, 1]),
        (jf.BernProp(2), [1, 1, 1]),
        (jf.ChebIIProp(2), [1, 1, 1]),
        (jf.ChebIIProp(K, Init=True), CHEBYSHEV_NODES**2),
    ],
)
def test_initial_coefficients(layer, temp):
    assert layer.temp.tolist() == pytest.approx(list(temp), abs=1e-7)
    layer.temp.data.zero_()
    layer.reset_parameters()
    assert layer.temp.tolist() == pytest.approx(list(temp), abs=1e-7)


def test_random_initial_coefficients():
    temp = jf.GPRProp(30, 0.1, "Random").temp
    assert temp.abs().sum().item() == pytest.approx(1)
    assert temp.min() < 0 < temp.max()


@pytest.mark.parametrize(
    ("message", "arguments"),
    [("Init must be", (0.1, "ppr")), ("an index", (0.5, "SGC")), ("Gamma must", (0.1, "WS", [1]))],
)
def test_invalid_initialization_arguments(message, arguments):
    with pytest.raises(ValueError, match=message):
        jf.GPRProp(2, *arguments)


def test_full_coef_filter_per_channel_pair():
    conv = jf.FullCoefConv(3, 2, K, 2.0, -0.25, gamma_max=0.5).double()
    matrix, gamma = oracle.adjacency(EDGES, N), 0.5 * math.tanh(1)
    # The bias is the weight of one more input channel, which is all ones.
    weights = torch.cat([conv.lin.weight, conv.lin.bias[:, None]], 1).detach().view(K + 1, 2, 4)
    inputs = torch.cat([X, torch.ones(N, 1)], 1)

    def compute_gain(i, o, z):
        terms = (gamma**k * special.eval_jacobi(k, 2.0, -0.25, z) for k in range(K + 1))
        return sum(w * term for w, term in zip(weights[:, o, i].numpy(), terms, strict=True))

    expected = torch.zeros(N, 2).double()
    for i, o in np.ndindex(4, 2):
        column = oracle.spectral_filter(
            inputs[:, [i]], matrix, lambda z, i=i, o=o: compute_gain(i, o, z)
        )
        expected[:, [o]] += column
    assert_close(conv(X, EDGES), expected)
    assert_close(conv(X.to_sparse_csr(), conv.prepare(EDGES, num_nodes=N)), expected)
    lam = np.linspace(0, 2, 5)
    assert_close(conv.frequency_response(lam)[:, 2, 1], torch.tensor(compute_gain(2, 1, 1 - lam)))


def make_original_state_dict(filter_count):
    state = {f"conv.alphas.{k}": torch.randn(()) for k in range(K + 1)}
    state["emb.modlist.0.x"], state["comb.comb_weight"] = X, torch.randn(1, K + 1, filter_count)
    state["emb.modlist.2.weight"], state["emb.modlist.2.bias"] = torch.randn(2, 3), torch.randn(2)
    return {key: value.double() for key, value in state.items()}


@pytest.mark.parametrize("filter_count", [1, 2])
def test_from_original_keeps_sign_convention(filter_count):
    state, (a, b, gamma_max) = make_original_state_dict(filter_count), (2.0, -0.25, 1.5)
    gamma = [gamma_max * state[f"conv.alphas.{k}"].tanh() for k in range(K)]
    matrix = oracle.adjacency(EDGES, N)
    terms = [X @ state["emb.modlist.2.weight"].T + state["emb.modlist.2.bias"]]
    terms.append(gamma[0] * ((a - b) / 2 * terms[0] + (a + b + 2) / 2 * (matrix @ terms[0])))
    for k in range(2, K + 1):
        n = 2 * k + a + b
        previous_part = (n - 1) * (n * (n - 2) * (matrix @ terms[-1]) - (a * a - b * b) * terms[-1])
        second_previous_part = 2 * (k + a - 1) * (k + b - 1) * n * gamma[k - 2] * terms[-2]
        terms.append(
            gamma[k - 1] * (previous_part - second_previous_part) / (2 * k * (k + a + b) * (n - 2))
        )
    conv = jf.JacobiConv.from_original(state, a, b, gamma_max, dropout=0.5).eval()
    assert_close(conv(X, EDGES), (torch.stack(terms, 1) * state["comb.comb_weight"]).sum(1))


@pytest.mark.parametrize("key", ["emb.modlist.2.weight", "conv.alphas.3", "comb.comb_weight"])
def test_from_original_reports_missing_key(key):
    state = make_original_state_dict(2)
    del state[key]
    with pytest.raises(ValueError, match=key):
        jf.JacobiConv.from_original(state, 1.0, 1.0, 1.0)
