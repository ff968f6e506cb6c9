import math

import pytest
import torch
from scipy import special

import jacobiconv_fast as jf
from jacobiconv_fast.bases import Recurrence
from tests import oracle
from tests.oracle import assert_close

N = 20
EDGES = oracle.random_edges(N, 50, symmetric=True)
SPARSE_FEATURES = torch.randn(N, 30) * (torch.rand(N, 30) < 0.2)


def test_initial_parameters():
    prop = jf.JacobiProp(3, K=4, gamma_max=2.0)
    assert torch.equal(prop.beta, torch.ones(5, 3))
    assert torch.equal(prop.theta, torch.full((4,), 0.5))
    assert torch.equal(jf.JacobiProp(3, K=4, gamma_max=0.5).theta, torch.ones(4))
    assert list(prop.state_dict()) == ["beta", "theta"]


def test_options_select_learnable_parameters():
    def get_learnable_shapes(**options):
        prop = jf.JacobiProp(3, K=4, **options)
        prop(torch.randn(N, 3), EDGES).sum().backward()
        return {name: list(p.shape) for name, p in prop.named_parameters() if p.grad is not None}

    assert get_learnable_shapes(pcd=False, shared_filter=True) == {"beta": [5, 1]}
    assert get_learnable_shapes(learn_ab=True) == {"beta": [5, 3], "theta": [4], "a": [], "b": []}
    basis = Recurrence(torch.nn.Parameter(torch.ones(4)), [0] * 4, [1] * 4)
    assert get_learnable_shapes(basis=basis) == {"beta": [5, 3], "theta": [4], "s": [4]}


def test_reset_restores_a_and_b():
    prop = jf.JacobiProp(3, a=2.0, b=0.5, learn_ab=True)
    prop.a.data.zero_()
    prop.reset_parameters()
    assert (prop.a.item(), prop.b.item()) == (2.0, 0.5)


@pytest.mark.parametrize("add_self_loops", [False, True])
def test_conv_matches_equation_12(add_self_loops):
    conv = jf.JacobiConv(
        30, 4, 5, 2.0, -0.25, gamma_max=0.5, add_self_loops=add_self_loops
    ).double()
    torch.nn.init.normal_(conv.prop.beta)
    x = SPARSE_FEATURES.double()
    matrix = oracle.adjacency(EDGES, N, add_self_loops=add_self_loops)
    gamma = torch.full((5,), 0.5 * math.tanh(1), dtype=torch.float64)
    hidden = x @ conv.lin.weight.T + conv.lin.bias
    expected = oracle.jacobi_filter(hidden, matrix, conv.prop.beta, 2.0, -0.25, gamma)
    for features in (x, x.to_sparse(), x.to_sparse_csr(), x.to_sparse_csc()):
        assert_close(conv(features, EDGES), expected)
    assert_close(conv(x, conv.prepare(EDGES, num_nodes=N)), expected)


def test_normalize_false_accepts_any_graph():
    prop, x = jf.JacobiProp(3, K=2, normalize=False), torch.randn(N, 3)
    gamma = prop.theta.tanh().double()
    for graph, normalization in (
        (EDGES, None),
        (jf.Graph(EDGES, None, N, normalization="rw"), "rw"),
    ):
        matrix = oracle.adjacency(EDGES, N, None, normalization)
        assert_close(
            prop(x, graph), oracle.jacobi_filter(x.double(), matrix, prop.beta, 1, 1, gamma)
        )


@pytest.mark.parametrize(
    "x", [SPARSE_FEATURES, SPARSE_FEATURES.to_sparse_csr()], ids=["dense", "sparse"]
)
def test_lazy_size(x):
    conv = jf.JacobiConv(-1, 4)
    assert conv(x, EDGES).shape == (N, 4)
    assert conv.lin.weight.shape == (4, 30)


@pytest.mark.parametrize(
    "x", [SPARSE_FEATURES, SPARSE_FEATURES.to_sparse_csr()], ids=["dense", "sparse"]
)
@pytest.mark.parametrize("option", ["input_dropout", "dropout"])
def test_dropout_only_in_training(x, option):
    conv = jf.JacobiConv(30, 4, **{option: 0.5})
    assert not torch.equal(conv(x, EDGES), conv(x, EDGES))
    conv.eval()
    assert_close(conv(x, EDGES), conv.prop(conv.lin(SPARSE_FEATURES), EDGES))


def test_frequency_response():
    conv = jf.JacobiConv(3, 2, K=4, a=2.0, b=0.5, gamma_max=1.5).double()
    torch.nn.init.normal_(conv.prop.beta)
    lam, gamma = torch.linspace(0, 2, 9).double(), 1.5 * math.tanh(conv.prop.theta[0].item())
    expected = sum(
        torch.tensor(special.eval_jacobi(k, 2.0, 0.5, 1 - lam.numpy()))[:, None]
        * gamma**k
        * conv.prop.beta[k]
        for k in range(5)
    )
    assert_close(conv.frequency_response(lam), expected)
    assert jf.JacobiProp(3, shared_filter=True).frequency_response(lam).shape == (9, 3)
