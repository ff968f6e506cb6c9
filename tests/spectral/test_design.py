import math

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.sparse.linalg import expm_multiply

import jacobiconv_fast as jf
from jacobiconv_fast import bases, spectral
from tests.launches import record_cpu_launches
from tests.oracle import adjacency, assert_close, random_edges, spectral_filter
from tests.spectral.cases import BASES, N, evaluate_terms, make_weighted_graph

# Each ready-made response, its formula, and the error that degree 40 leaves.
RESPONSES = {
    "low": (spectral.low_pass, lambda lam: np.exp(-10 * lam**2), 1e-10),
    "high": (spectral.high_pass, lambda lam: 1 - np.exp(-10 * lam**2), 1e-10),
    "band": (spectral.band_pass, lambda lam: np.exp(-10 * (lam - 1) ** 2), 1e-10),
    "reject": (spectral.band_reject, lambda lam: 1 - np.exp(-10 * (lam - 1) ** 2), 1e-10),
    "comb": (spectral.comb, lambda lam: np.abs(np.sin(np.pi * lam)), 0.05),  # it has a corner
    "heat": (spectral.heat_kernel(3), lambda lam: np.exp(-3 * lam), 1e-10),
    "ppr": (spectral.personalized_pagerank(0.2), lambda lam: 0.2 / (1 - 0.8 * (1 - lam)), 1e-10),
}


@pytest.mark.parametrize("name", RESPONSES)
def test_fitted_filter_matches_eigendecomposition(name):
    response, formula, tolerance = RESPONSES[name]
    (graph, matrix), x = make_weighted_graph(), torch.randn(N, 3, dtype=torch.float64)
    basis = bases.Jacobi(1.0, 0.5)
    z = jf.poly_filter(x, graph, spectral.fit_filter(response, 40, basis), basis)
    assert_close(z, spectral_filter(x, matrix, lambda z: formula(1 - z)), tolerance)


@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize("K", [0, 1, 10])
def test_fit_recovers_polynomial_coefficients(name, K):
    basis, terms = BASES[name]
    expected = torch.randn(K + 1, dtype=torch.float64)

    def response(lam):
        return torch.from_numpy(evaluate_terms(terms, K, 1 - lam)) @ expected

    assert_close(spectral.fit_filter(response, K, basis), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("t", "K"), [(1, 10), (5, 15), (50, 40)])
def test_heat_kernel_matches_expm_multiply(t, K, dtype):
    edge_index, x = random_edges(2000, 6000, symmetric=True), torch.randn(2000, 4, dtype=dtype)
    laplacian = scipy.sparse.csr_array(
        np.eye(2000) - adjacency(edge_index, 2000).to_dense().numpy()
    )
    expected = torch.from_numpy(expm_multiply(-t * laplacian, x.double().numpy()))
    (z,) = spectral.filter_bank(x, edge_index, [spectral.heat_kernel(t)], K)
    assert_close(z, expected, 1e-5)


def test_rational_filters_match_their_linear_systems():
    edge_index, x = random_edges(N, 300, symmetric=True), torch.randn(N, 2, dtype=torch.float64)
    A, eye = adjacency(edge_index, N).to_dense(), torch.eye(N, dtype=torch.float64)
    L, alpha, mu, beta = eye - A, 0.2, 0.7, 0.5
    responses = [
        lambda lam: (1 - (1 - mu) * lam) / (1 + (1 / alpha - 2 + mu) * lam),
        lambda lam: (1 + beta * lam) / (1 + (1 / alpha - 1 + beta) * lam),
        lambda lam: 0.3 / (1 - 0.7 * (1 - lam)) + 0.2 / (1 + 0.5 * (1 - lam)),
    ]
    solve = torch.linalg.solve
    low = (mu + 1 / alpha - 1) * eye + (2 - mu - 1 / alpha) * A
    expected = [
        solve(low, (mu * eye + (1 - mu) * A) @ x),
        solve(eye + (beta + 1 / alpha - 1) * L, (eye + beta * L) @ x),
        0.3 * solve(eye - 0.7 * A, x) + 0.2 * solve(eye + 0.5 * A, x),
    ]
    assert_close(spectral.filter_bank(x, edge_index, responses, 40), torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("is_tiled", [False, True])
def test_filter_bank_uses_one_launch(dtype, channels, is_tiled, monkeypatch):
    monkeypatch.setattr(spectral.design, "_is_tiling_cheaper", lambda *_: is_tiled)
    (graph, matrix), x = make_weighted_graph(), torch.randn(2, N, channels).to(dtype)
    names = ["low", "band", "heat"]
    responses = [RESPONSES[name][0] for name in names]
    spectral.filter_bank(x, graph, responses, 1)  # The graph is checked once.
    with record_cpu_launches() as launches:
        bank = spectral.filter_bank(x, graph, responses, 30)
    assert (len(launches), bank.dtype) == (1, dtype)
    for z, name in zip(bank, names, strict=True):
        expected = spectral_filter(x, matrix, lambda z, name=name: RESPONSES[name][1](1 - z))
        assert_close(z, expected, 1e-5 if dtype == torch.float32 else 2**-8)


def test_response_and_signal_gradients():
    graph, _ = make_weighted_graph()
    x = torch.randn(N, 1, dtype=torch.float64, requires_grad=True)
    t = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)

    def bank(x, t):
        return spectral.filter_bank(x, graph, [spectral.heat_kernel(t), spectral.comb], 8)

    assert torch.autograd.gradcheck(bank, (x, t), fast_mode=True)


def test_high_degree_monomials_are_accurate_or_rejected():
    lam = torch.linspace(0, 2, 101, dtype=torch.float64)
    coefficients = spectral.fit_filter(spectral.heat_kernel(1), 80, bases.Monomial())
    assert_close(torch.linalg.vander(1 - lam, N=81) @ coefficients, (-lam).exp())
    with pytest.raises(ValueError, match="Monomial cannot express"):
        spectral.fit_filter(spectral.comb, 80, bases.Monomial())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: spectral.fit_filter("low", 3), TypeError, "must be a function"),
        (lambda: spectral.fit_filter(lambda lam: 1.0, 3), TypeError, "real tensor"),
        (lambda: spectral.fit_filter(lambda lam: lam * 1j, 3), TypeError, "real tensor"),
        (lambda: spectral.fit_filter(torch.sum, 3), ValueError, "one gain for each"),
        (lambda: spectral.fit_filter(lambda lam: (1 - lam).log(), 3), ValueError, "finite"),
        (lambda: spectral.fit_filter(spectral.comb, -1), ValueError, "K must be"),
        (lambda: spectral.fit_filter(spectral.comb, 3, "jacobi"), TypeError, "basis must be"),
        (
            lambda: spectral.fit_filter(spectral.low_pass, 1, bases.Recurrence([0], [1], [0])),
            ValueError,
            "cannot express",
        ),
        (lambda: spectral.heat_kernel(-1), ValueError, "t must be"),
        (lambda: spectral.heat_kernel(math.nan), ValueError, "t must be"),
        (lambda: spectral.personalized_pagerank(0), ValueError, "alpha must be"),
        (
            lambda: spectral.filter_bank(
                torch.ones(N, 1), make_weighted_graph()[0], spectral.comb, 3
            ),
            TypeError,
            "must be a list",
        ),
    ],
)
def test_invalid_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("response", "tolerance"),
    [
        (spectral.heat_kernel(100), 1e-4),
        (spectral.heat_kernel(3), 1e-12),
        (lambda lam: 1e6 * spectral.band_pass(lam), 1e-6),
        (spectral.personalized_pagerank(0.001), 1e-4),
        (spectral.comb, 1e-2),
        (torch.sqrt, 1e-2),
    ],
)
def test_tolerance_selects_the_lowest_degree(response, tolerance):
    coefficients = spectral.fit_filter(response, tolerance=tolerance).numpy()
    lam = torch.linspace(0, 2, 20_001, dtype=torch.float64)
    expected = response(lam).numpy()
    errors = [
        np.abs(np.polynomial.chebyshev.chebval(1 - lam.numpy(), series) - expected).max()
        for series in (coefficients, coefficients[:-1])
    ]
    assert errors[0] <= tolerance * expected.max() < errors[1]


@pytest.mark.parametrize(
    ("response", "K"), [(torch.zeros_like, 0), (torch.ones_like, 0), (lambda lam: lam**3, 3)]
)
def test_polynomial_selects_its_degree(response, K):
    assert len(spectral.fit_filter(response, basis=bases.Legendre())) == K + 1


def test_bank_meets_the_default_tolerance():
    (graph, matrix), x = make_weighted_graph(), torch.randn(N, 2, dtype=torch.float64)
    t = torch.tensor(100.0, requires_grad=True)
    bank = spectral.filter_bank(x, graph, [spectral.heat_kernel(1), spectral.heat_kernel(t)])
    for actual, time in zip(bank, (1, 100), strict=True):
        expected = spectral_filter(x, matrix, lambda z, time=time: np.exp(time * (z - 1)))
        assert (actual - expected).norm() <= 1e-4 * x.norm()
    assert torch.autograd.grad(bank.square().sum(), t)[0] < 0


@pytest.mark.parametrize("K", [None, 0, 10, 700])
@pytest.mark.parametrize(
    ("response", "pole"),
    [
        (lambda lam: 1 / (1 - lam), "1"),
        (lambda lam: 1 / lam, "0"),
        (lambda lam: 1 / (2 - lam), "2"),
        (lambda lam: 1 / (lam**2 - 2), "1.41"),
        (lambda lam: 1 / (lam**2 - 0.5) ** 2, "0.707"),
        (lambda lam: lam + 1e-6 / (lam**2 - 3), "1.73"),
        (lambda lam: torch.where(lam > 0, lam.rsqrt(), 0), "0"),
        (lambda lam: torch.tan(math.pi * lam / 4), "2"),
        (lambda lam: torch.tan(lam), "1.57"),
        (lambda lam: torch.log(lam), "0"),
    ],
)
def test_pole_is_rejected(response, pole, K):
    with pytest.raises(ValueError, match=f"response .* pole at λ = {pole}$"):
        spectral.fit_filter(response, K)


@pytest.mark.parametrize(
    "response",
    [
        lambda lam: (lam < 0.5).float(),
        lambda lam: lam.sin() / lam,
        lambda lam: (1 - lam.cos()) / lam**2,
        lambda lam: (lam - 1).sin() / (lam - 1),
        lambda lam: 1 / (1e-10 + (lam - 0.7) ** 2),
        lambda lam: torch.exp(-lam.float()),
        spectral.personalized_pagerank(1e-7),
        spectral.heat_kernel(1e6),
    ],
)
def test_bounded_response_is_accepted(response):
    assert spectral.fit_filter(response, 10).isfinite().all()


def test_unreachable_tolerance_is_rejected():
    with pytest.raises(ValueError, match="no K up to 2,048 fits response within tolerance"):
        spectral.fit_filter(lambda lam: (lam < 0.5).double())
    with pytest.raises(ValueError, match="tolerance must be positive"):
        spectral.fit_filter(spectral.low_pass, tolerance=0)


@pytest.mark.parametrize("basis", [bases.Monomial(), bases.Jacobi(12, 12), bases.Bernstein()])
def test_fit_is_accurate_in_float32_or_rejected(basis):
    (graph, _), x, rejected = make_weighted_graph(), torch.randn(N, 2), []
    for K in range(2, 40, 4):
        (expected,) = spectral.filter_bank(x.double(), graph, [spectral.comb], K)
        try:
            coefficients = spectral.fit_filter(spectral.comb, K, basis)
        except ValueError as error:
            rejected.append((K, str(error)))
        else:
            assert_close(jf.poly_filter(x, graph, coefficients, basis), expected, 5e-4)
    assert all(K > 10 and "basis" in message for K, message in rejected)
