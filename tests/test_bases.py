import numpy as np
import pytest
import torch
from scipy import special

import jacobiconv_fast as jf
from jacobiconv_fast import bases
from tests import oracle
from tests.oracle import assert_close

K = 10
EDGES = oracle.random_edges(40, 90, symmetric=True)


def evaluate_jacobi_by_binomial_sum(k, a, b, z):
    return sum(
        special.binom(k + a, k - j)
        * special.binom(k + b, j)
        * ((z - 1) / 2) ** j
        * ((z + 1) / 2) ** (k - j)
        for j in range(k + 1)
    )


def make_bernstein_formula(degree):
    return lambda k, z: special.comb(degree, k) * ((1 + z) / 2) ** (degree - k) * ((1 - z) / 2) ** k


def make_jacobi_case(a, b):
    return bases.Jacobi(a, b), lambda k, z: special.eval_jacobi(k, a, b, z)


FAMILIES = [
    *(
        make_jacobi_case(a, b)
        for a, b in [(1, 1), (2, -0.25), (-0.75, 0.25), (-0.5, -0.5), (0.5, -0.5)]
    ),
    (
        bases.Jacobi(-1, 0.5),
        lambda k, z: evaluate_jacobi_by_binomial_sum(k, -1, 0.5, z) if k else z**0,
    ),
    (bases.Legendre(), special.eval_legendre),
    (bases.Chebyshev(), special.eval_chebyt),
    (bases.Chebyshev(kind=2), special.eval_chebyu),
    (bases.Monomial(), lambda k, z: z**k),
    (bases.Bernstein(), make_bernstein_formula(K)),
    (bases.Recurrence([2] * K, [0] * K, 2 * np.arange(K)), special.eval_hermite),
]


@pytest.mark.parametrize(("basis", "formula"), FAMILIES, ids=[repr(b)[:28] for b, _ in FAMILIES])
def test_terms_match_closed_form(basis, formula):
    x, gamma = torch.randn(40, 3).double(), torch.rand(K).double() + 0.5
    matrix = oracle.adjacency(EDGES, 40)
    terms = [oracle.spectral_filter(x, matrix, lambda z, k=k: formula(k, z)) for k in range(K + 1)]
    for term, expected in zip(jf.poly_stack(x, EDGES, K, basis).unbind(1), terms, strict=True):
        assert_close(term, expected)

    scaled = torch.stack(terms, 1) * torch.cat([torch.ones(1), gamma]).cumprod(0)[:, None]
    beta = torch.randn(K + 1, 3).double()
    assert_close(jf.poly_stack(x, EDGES, K, basis, gamma), scaled)
    assert_close(jf.poly_filter(x, EDGES, beta, basis, gamma), (scaled * beta).sum(1))
    assert_close(jf.poly_sum(x[:, None] * beta, EDGES, basis, gamma), (scaled * beta).sum(1))


def test_bernstein_accuracy_at_degree_40():
    z = torch.linspace(-1, 1, 33)
    expected = torch.stack([make_bernstein_formula(40)(k, z.double()) for k in range(41)], 1)
    assert_close(bases.Bernstein().evaluate(z, 40), expected)


def test_flipped_jacobi_table():
    true, flipped = bases.Jacobi(2, 0).table(3), bases.FlippedJacobi(2, 0).table(3)
    assert torch.equal(flipped[0], true[0])
    assert flipped[1].tolist() == pytest.approx([1.875, -0.3125, 0.5625])
    assert torch.equal(bases.FlippedJacobi(1, 1).table(K), bases.Jacobi(1, 1).table(K))


@pytest.mark.parametrize(
    ("a", "b", "max_valid_order"), [(-1, -1, 1), (-0.7, -1.3, 1), (-3, 0, 2), (-4, -2, 3)]
)
def test_jacobi_rejects_only_division_by_zero(a, b, max_valid_order):
    assert bases.Jacobi(a, b).table(max_valid_order).isfinite().all()
    with pytest.raises(ValueError, match="divide by zero; choose a"):
        bases.Jacobi(a, b).table(max_valid_order + 1)


def test_tensor_parameter_is_not_cached():
    a, z = torch.tensor(1.0), torch.tensor([0.3])
    basis = bases.Jacobi(a, 0.0)
    basis.evaluate(z, 3)
    a.fill_(2.0)
    assert_close(basis.evaluate(z, 3), bases.Jacobi(2, 0).evaluate(z, 3))
