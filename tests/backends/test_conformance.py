"""Conformance tests for every back end of the `target` fixture, on a GPU if one is available."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functional_call
from torch_geometric.utils import to_undirected

import jacobiconv_fast as jf
from jacobiconv_fast.bases import Jacobi
from tests import oracle
from tests.oracle import assert_close, assert_same_function

A, B = 1.5, -0.25
BASIS = Jacobi(A, B)
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
SIGNALS = {"gaussian": torch.randn, "positive": torch.rand, "constant": torch.ones}
VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat_interleave(2, -1)[..., 1::2],
    "expanded": lambda x: x[..., :1].expand(x.shape),
}


@dataclass
class Case:
    """A graph and input settings, with checks that compare a back end with the oracle."""

    edge_index: torch.Tensor
    num_nodes: int
    width: int = 5
    K: int = 10
    dtype: torch.dtype = torch.float32
    weighted: bool = False
    normalization: str | None = "sym"
    batch: tuple = ()
    signal: str = "gaussian"
    view: str = "contiguous"
    per_channel: tuple = (True, False)  # (coefficients, gamma)
    optimize: bool = False

    def operators(self, device):
        weight = torch.rand(self.edge_index.shape[1]) + 0.1 if self.weighted else None
        settings = {"normalization": self.normalization, "optimize": self.optimize}
        graph = jf.Graph(self.edge_index, weight, self.num_nodes, **settings).to(device)
        return graph, oracle.adjacency(self.edge_index, self.num_nodes, weight, self.normalization)

    def x(self, *terms):
        shape = (*self.batch, self.num_nodes, *terms, self.width)
        return SIGNALS[self.signal](shape, dtype=self.dtype)

    def steps(self, count, per_channel):
        return torch.rand((count, self.width) if per_channel else count, dtype=self.dtype) + 0.25

    def check_filter(self, device, grad=None):
        graph, matrix = self.operators(device)
        view = VIEWS[self.view]
        inputs = {
            "x": self.x(),
            "beta": self.steps(self.K + 1, self.per_channel[0]),
            "gamma": self.steps(self.K, self.per_channel[1]),
        }
        assert_same_function(
            lambda x, beta, gamma: jf.poly_filter(view(x), graph, beta, BASIS, gamma),
            lambda x, beta, gamma: oracle.jacobi_filter(view(x), matrix, beta, A, B, gamma),
            inputs,
            device,
            grad,
        )

    def check_layer(self, device, grad=None):
        graph, matrix = self.operators(device)
        prop = jf.JacobiProp(self.width, self.K, A, B, gamma_max=1.5, normalize=False)
        assert_same_function(
            lambda x, **parameters: functional_call(prop, parameters, (x, graph)),
            lambda x, beta, theta: oracle.jacobi_filter(x, matrix, beta, A, B, 1.5 * theta.tanh()),
            {
                "x": self.x(),
                "beta": self.steps(self.K + 1, True),
                "theta": self.steps(self.K, False),
            },
            device,
            grad,
        )

    def check_stack(self, device):
        graph, matrix = self.operators(device)
        view = VIEWS[self.view]
        assert_same_function(
            lambda x, gamma: jf.poly_stack(view(x), graph, self.K, BASIS, gamma),
            lambda x, gamma: oracle.jacobi_terms(view(x), matrix, self.K, A, B, gamma),
            {"x": self.x(), "gamma": self.steps(self.K, self.per_channel[1])},
            device,
        )

    def check_sum(self, device):
        graph, matrix = self.operators(device)
        view = VIEWS[self.view]

        def expected(xs, gamma):
            inputs = enumerate(view(xs).unbind(-2))
            return sum(oracle.jacobi_terms(x, matrix, k, A, B, gamma)[..., k, :] for k, x in inputs)

        assert_same_function(
            lambda xs, gamma: jf.poly_sum(view(xs), graph, BASIS, gamma),
            expected,
            {"xs": self.x(self.K + 1), "gamma": self.steps(self.K, self.per_channel[1])},
            device,
        )


@st.composite
def cases(draw, small):
    num_nodes = draw(st.integers(1, 30 if small else 400))
    edges = draw(st.integers(0, 6 * num_nodes))
    edge_index = oracle.random_edges(
        num_nodes, edges, draw(st.integers(0, 99)), draw(st.booleans())
    )
    if draw(st.booleans()):  # Add a hub; in a small graph its edges are duplicates.
        hub_edges = oracle.random_edges(num_nodes, draw(st.integers(1, 80 if small else 700)))
        edge_index = torch.cat([edge_index, hub_edges * torch.tensor([[1], [0]])], 1)
    normalization = draw(st.sampled_from(["sym", "sym", "rw", None]))
    return Case(
        edge_index,
        num_nodes + draw(st.integers(0, 3)),
        width=draw(st.integers(1, 9 if small else 40)),
        K=draw(st.integers(0, 4 if small or normalization is None else 12)),
        dtype=draw(st.sampled_from([torch.float32, torch.float64])),
        weighted=draw(st.booleans()),
        normalization=normalization,
        batch=draw(st.sampled_from([(), (), (3,), (2, 2)])),
        signal=draw(st.sampled_from(list(SIGNALS))),
        view=draw(st.sampled_from(list(VIEWS))),
        per_channel=(draw(st.booleans()), draw(st.booleans())),
        optimize=draw(st.booleans()),
    )


@pytest.mark.parametrize("operation", ["filter", "layer", "stack", "sum"])
def test_values_and_gradients(target, operation):
    @settings(max_examples=8 if target.emulated else 80)
    @given(cases(target.emulated))
    def check(case):
        torch.manual_seed(0)
        getattr(case, f"check_{operation}")(target.device)

    check()


@DTYPES
@pytest.mark.parametrize("width", [*range(1, 19), 31, 32, 33, 70])
def test_widths(fast_target, dtype, width):
    Case(oracle.random_edges(90, 400), 90, width, dtype=dtype).check_filter(fast_target.device)


@pytest.mark.parametrize("operation", ["filter", "layer", "stack", "sum"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"num_nodes": 0},
        {"num_nodes": 5},
        {"num_nodes": 5, "width": 0},
        {"num_nodes": 5, "batch": (0,)},
    ],
    ids=["no nodes", "no edges", "no channels", "no batches"],
)
def test_empty(target, operation, sizes):
    case = Case(torch.empty(2, 0, dtype=torch.long), K=3, **sizes)
    getattr(case, f"check_{operation}")(target.device)


@DTYPES
@pytest.mark.parametrize("signal", SIGNALS)
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
def test_star_with_100_000_leaves(fast_target, dtype, signal, weighted):
    case = Case(oracle.star(100_000), 100_001, 2, dtype=dtype, signal=signal, weighted=weighted)
    case.check_layer(fast_target.device, grad=case.x())


@pytest.mark.parametrize(
    "name",
    [
        *("texas", "cornell", "cora", "citeseer", "pubmed", "computers", "photo"),
        *("chameleon", "squirrel", "actor", "grid_images", "more/as_caida"),
    ],
)
def test_real_graphs(fast_target, name):
    edge_index, num_nodes = oracle.real_graph(name)
    Case(edge_index, num_nodes, 3, dtype=torch.float64).check_filter(fast_target.device)
    symmetric = to_undirected(edge_index, num_nodes=num_nodes)
    Case(symmetric, num_nodes, signal="positive", optimize=True).check_layer(fast_target.device)


def test_order_40(fast_target):
    Case(oracle.random_edges(200, 600, symmetric=True), 200, K=40).check_filter(fast_target.device)


def test_order_above_warp_size(target):
    case = Case(oracle.random_edges(6, 9, symmetric=True), 6, 2, K=34, dtype=torch.float64)
    case.check_layer(target.device)


@pytest.mark.parametrize("operation", ["layer", "stack", "sum"])
def test_rows_of_every_length_up_to_split_hubs(target, operation):
    case = Case(oracle.ladder(40), 40, K=2, weighted=operation == "stack")
    getattr(case, f"check_{operation}")(target.device)


def test_row_offsets_above_int32(target):
    case = Case(oracle.random_edges(4, 12), 4, 2, K=1, dtype=torch.float16)
    graph, matrix = case.operators(target.device)
    x, beta = case.x(), case.steps(2, True)
    strided_x = torch.empty_strided(
        x.shape, (2**31 // 3 + 1, 1), dtype=x.dtype, device=target.device
    )
    z = jf.poly_filter(strided_x.copy_(x), graph, beta.to(target.device), BASIS)
    assert_close(z, oracle.jacobi_filter(x.double(), matrix, beta.double(), A, B), 1e-3)


def test_tiny_and_saturated_theta(target):
    case = Case(oracle.random_edges(8, 30), 8, 1, K=4, dtype=torch.float64)
    graph, matrix = case.operators(target.device)
    prop = jf.JacobiProp(1, 4, A, B, normalize=False)
    beta = torch.eye(5, dtype=torch.float64)[:, -1:]
    assert_same_function(
        lambda x, **parameters: functional_call(prop, parameters, (x, graph)),
        lambda x, beta, theta: oracle.jacobi_filter(x, matrix, beta, A, B, theta.tanh()),
        {"x": case.x(), "beta": beta, "theta": beta.new_tensor([1e-9, -0.019, 800, -800])},
        target.device,
    )


def test_expanded_gradient(target):
    Case(oracle.random_edges(20, 60), 20, K=3).check_filter(target.device, grad=torch.ones(()))


def test_zero_in_gamma(target):
    case = Case(oracle.random_edges(20, 60), 20, K=4, dtype=torch.float64)
    graph, matrix = case.operators(target.device)
    gamma = torch.tensor([0.5, 0.0, 2.0, 0.7], dtype=torch.float64)
    assert_same_function(
        lambda x, beta, gamma: jf.poly_filter(x, graph, beta, BASIS, gamma),
        lambda x, beta, gamma: oracle.jacobi_filter(x, matrix, beta, A, B, gamma),
        {"x": case.x(), "beta": case.steps(5, True), "gamma": gamma},
        target.device,
    )


def test_fixed_strided_coefficients_with_different_dtype(target):
    case = Case(oracle.random_edges(20, 60), 20, K=3)
    graph, matrix = case.operators(target.device)
    beta = torch.rand(5, 4, dtype=torch.float64).T
    assert_same_function(
        lambda x: jf.poly_filter(x, graph, beta.to(target.device), BASIS),
        lambda x: oracle.jacobi_filter(x, matrix, beta, A, B),
        {"x": case.x()},
        target.device,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])
def test_half_types_are_rounded_once(target, dtype):
    case = Case(oracle.random_edges(30, 60, symmetric=True), 30, K=4, dtype=dtype)
    graph, matrix = case.operators(target.device)
    assert_same_function(
        lambda x, beta, gamma: jf.poly_filter(x, graph, beta, BASIS, gamma),
        lambda x, beta, gamma: oracle.jacobi_filter(x, matrix, beta, A, B, gamma),
        {"x": case.x(), "beta": case.steps(5, True), "gamma": case.steps(4, False)},
        target.device,
        tolerance=torch.finfo(dtype).eps / 2 + 1e-4,
    )


@DTYPES
def test_edge_weight_gradients(target, dtype):
    ring = torch.stack([torch.arange(20), torch.arange(20).roll(1)])  # no degree is zero
    edge_index = torch.cat([ring, oracle.random_edges(20, 50)], 1)
    beta = torch.rand(4, dtype=torch.float64)

    def actual(x, weight):
        graph = jf.Graph(edge_index.to(target.device), weight)
        return jf.poly_filter(x, graph, beta.to(target.device), BASIS)

    def expected(x, weight):
        return oracle.jacobi_filter(
            x, oracle.adjacency(edge_index, 20, weight).to_dense(), beta, A, B
        )

    inputs = {"x": torch.randn(2, 20, 3, dtype=dtype), "weight": torch.rand(70, dtype=dtype) + 0.1}
    assert_same_function(actual, expected, inputs, target.device)


@pytest.mark.parametrize("shape", [(25, 70), (70, 9), (16, 16)], ids=str)
def test_rectangular_product(target, shape):
    x = torch.randn(shape) * (torch.rand(shape) < 0.3)
    conv = jf.JacobiConv(shape[1], 5, K=0, bias=False).to(target.device)
    arguments = x.to_sparse_csr().to(target.device), oracle.random_edges(0, 0).to(target.device)
    assert_same_function(
        lambda weight: functional_call(conv, {"lin.weight": weight}, arguments),
        lambda weight: x.double() @ weight.T,
        {"weight": torch.randn(5, shape[1])},
        target.device,
    )


def test_nan_propagates_one_hop_per_step(target):
    path = to_undirected(torch.stack([torch.arange(11), torch.arange(1, 12)]))
    x = torch.ones(12, 3)
    x[0, 1] = torch.nan
    z = jf.poly_filter(*(t.to(target.device) for t in (x, path, torch.ones(4))), BASIS)
    assert z.isnan().nonzero().tolist() == [[node, 1] for node in range(4)]


@pytest.mark.parametrize("width", [7, 70])
@pytest.mark.parametrize("optimize", [False, True], ids=["default", "optimized"])
def test_determinism_across_runs_and_thread_counts(fast_target, threads, width, optimize):
    edge_index = torch.cat([oracle.random_edges(6000, 40_000), oracle.star(5000)], 1)
    edge_index = edge_index.to(fast_target.device)
    prop = jf.JacobiProp(width).to(fast_target.device)
    x, grad = torch.randn(2, 6000, width, device=fast_target.device)

    def run_pass(thread_count):
        threads(thread_count)
        z = prop(x.requires_grad_(), prop.prepare(edge_index, None, 6000, optimize))
        return z, *torch.autograd.grad(z, [x, *prop.parameters()], grad)

    first_results = run_pass(1)
    for thread_count in (1, 2, 3, 8):
        for value, expected in zip(run_pass(thread_count), first_results, strict=True):
            assert_close(value, expected, tolerance=0)
