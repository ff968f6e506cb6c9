"""Gradients of edge weights and of explainers' masks, compared with autograd on dense matrices."""

import copy
import itertools
import sys
import weakref
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch_geometric.explain.algorithm.utils import set_masks

import jacobiconv_fast as jf
from jacobiconv_fast.backends import BACKENDS
from jacobiconv_fast.backends.cuda.backend import Cuda
from jacobiconv_fast.bases import Jacobi, Recurrence
from jacobiconv_fast.graph import Convention, weights
from jacobiconv_fast.ops.selection import select_operator
from tests import oracle
from tests.launches import record_cpu_launches
from tests.targets import gpu

N, K, A, B = 40, 4, 1.5, -0.25
EDGES = oracle.random_edges(N, 150)
HUB_EDGES = oracle.ladder(N)
FUNCTIONS = {
    "filter": lambda graph, x, beta, gamma: jf.poly_filter(x, graph, beta, Jacobi(A, B), gamma),
    "stack": lambda graph, x, beta, gamma: jf.poly_stack(x, graph, K, Jacobi(A, B), gamma),
    "sum": lambda graph, x, beta, gamma: jf.poly_sum(
        x.unsqueeze(-2) * beta, graph, Jacobi(A, B), gamma
    ),
    "multiply": lambda graph, x, beta, gamma: graph @ x,
}


def compute_expected(name, matrix, x, beta, gamma):
    if name == "multiply":
        return matrix @ x
    if name == "stack":
        return oracle.jacobi_terms(x, matrix, K, A, B, gamma)
    return oracle.jacobi_filter(x, matrix, beta, A, B, gamma)


def check_function(name, edge_index, shape, dtype, device):
    def run(x, weight, beta, gamma):
        return FUNCTIONS[name](jf.Graph(edge_index.to(device), weight, N), x, beta, gamma)

    def run_dense(x, weight, beta, gamma):
        matrix = oracle.adjacency(edge_index, N, weight).to_dense()
        return compute_expected(name, matrix, x, beta, gamma)

    inputs = {
        "x": torch.randn(shape, dtype=dtype),
        "weight": torch.rand(edge_index.shape[1], dtype=dtype) + 0.2,
        "beta": torch.randn(K + 1, shape[-1], dtype=dtype),
        "gamma": torch.rand(K, dtype=dtype) + 0.3,
    }
    oracle.assert_same_function(run, run_dense, inputs, device)


def create_weight(edge_index=EDGES, dtype=torch.float64):
    return (torch.rand(edge_index.shape[1], dtype=dtype) + 0.2).requires_grad_()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_back_end(target, name):
    check_function(name, EDGES, (2, N, 3), torch.float32, target.device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 8, 13, 16, 37])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_width_with_long_rows(fast_target, name, width, dtype):
    check_function(name, HUB_EDGES, (N, width), dtype, fast_target.device)


def build_dense_operator(edge_index, weight, convention):
    """Â by the definitions of `Convention`, differentiable in `weight`."""
    source, target = edge_index.flip(0) if convention.reverse else edge_index
    is_loop = source == target
    kept = weight.masked_fill(is_loop & (convention.loops not in ("keep", "add")), 0)
    matrix = weight.new_zeros(N, N).index_put((target, source), kept, accumulate=True)
    diagonal = [weight.new_tensor(float(convention.loops not in ("keep", "drop")))] * N
    for edge in is_loop.nonzero()[:, 0].tolist() if convention.loops == "fill" else ():
        diagonal[source[edge]] = weight[edge]
    matrix = matrix + torch.stack(diagonal).diag()
    if convention.normalization is None:
        return matrix
    dim = int(convention.degree.startswith("in"))
    degrees = matrix.sum(dim)
    if "_or_" in convention.degree:
        degrees = degrees.where(degrees != 0, matrix.sum(1 - dim))
    degrees = degrees.where(degrees != 0, torch.inf)
    if convention.normalization == "rw":
        return matrix / degrees.unsqueeze(dim)
    return matrix * degrees.rsqrt() * degrees.rsqrt()[:, None]


def check_conventions(edge_index, device, is_unweighted=False):
    degrees = [(None, "in"), ("rw", "in"), ("rw", "out"), ("sym", "out"), ("sym", "in_or_out")]
    loop_rules = ["keep", "drop", "add", "fill", "reset"]
    for index, ((normalization, degree), loops) in enumerate(
        itertools.product(degrees, loop_rules)
    ):
        convention = Convention(normalization, loops, degree, bool(index % 2))

        def run(x, weight, convention=convention):
            return select_operator(edge_index.to(device), weight, convention, N, x.device).multiply(
                x
            )

        def run_dense(x, weight, convention=convention):
            return build_dense_operator(edge_index, weight, convention) @ x

        weight = create_weight(edge_index) ** (not is_unweighted)
        inputs = {"x": torch.randn(N, 2).double(), "weight": weight}
        oracle.assert_same_function(run, run_dense, inputs, device)


# With 70 edges there are source-only and isolated nodes.
SPARSE_EDGES = oracle.random_edges(N, 70)
CONVENTION_EDGES = pytest.mark.parametrize(
    "edge_index",
    [
        torch.cat([SPARSE_EDGES, torch.tensor([[3, 5, 3]] * 2)], 1),
        SPARSE_EDGES[:, SPARSE_EDGES[0] != SPARSE_EDGES[1]],
    ],
    ids=["repeated loops", "no loops"],
)


@CONVENTION_EDGES
@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("is_unweighted", [False, True])
def test_each_convention(edge_index, is_native, is_unweighted):
    with mock.patch.object(weights, "_is_native", return_value=is_native):
        check_conventions(edge_index, "cpu", is_unweighted)


@pytest.mark.skipif(sys.platform != "linux", reason="the GPU kernels require Linux")
@CONVENTION_EDGES
def test_each_convention_after_cuda_scan(edge_index):
    cuda = gpu.targets()[0]
    with cuda.activate():
        check_conventions(edge_index, cuda.device)


@pytest.mark.parametrize("s", [0.0, 1e-6, 1.0])
def test_table_that_is_no_basis(fast_target, s):
    """With s near zero the terms are dependent, and have no accurate Bezoutian."""
    basis = Recurrence(*torch.tensor([[1, s, 2, 1], [0.5, -1, 0.25, 1], [0, 0.5, 1, 0.5]]))
    device, beta = fast_target.device, torch.arange(5.0).cos()

    def run_dense(x, weight):
        matrix, terms = oracle.adjacency(EDGES, N, weight).to_dense(), [0 * x, x]
        for s, t, u in zip(basis.s, basis.t, basis.u, strict=True):
            terms.append(s * matrix @ terms[-1] + t * terms[-1] - u * terms[-2])
        return torch.stack(terms[1:], -1) @ beta.double()

    oracle.assert_same_function(
        lambda x, weight: jf.poly_filter(
            x, EDGES.to(device), beta.to(device), basis, edge_weight=weight
        ),
        run_dense,
        {"x": torch.randn(N, 3), "weight": create_weight(dtype=torch.float32)},
        device,
    )


@pytest.mark.parametrize("is_weighted", [False, True])
def test_explainer_mask(target, is_weighted):
    edge_index = EDGES[:, EDGES[0] != EDGES[1]]
    layer = jf.JacobiProp(3, K, A, B, gamma_max=1.5, add_self_loops=True).to(target.device)
    beta, gamma = layer.beta.detach().cpu(), 1.5 * layer.theta.detach().cpu().tanh()

    def run(x, mask, weight=None):
        set_masks(layer, mask, edge_index, apply_sigmoid=False)
        return layer(x, edge_index.to(target.device), weight)

    def run_dense(x, mask, weight=None):
        weight = torch.ones_like(mask) if weight is None else weight
        scale = (weight.new_ones(N).index_add(0, edge_index[1], weight)).rsqrt()
        matrix = torch.eye(N).double().index_put(tuple(edge_index.flip(0)), weight * mask, True)
        return oracle.jacobi_filter(x, scale[:, None] * matrix * scale, beta, A, B, gamma)

    inputs = {"x": torch.randn(N, 3), "mask": torch.rand(edge_index.shape[1])}
    inputs |= {"weight": create_weight(edge_index, torch.float32)} if is_weighted else {}
    oracle.assert_same_function(run, run_dense, inputs, target.device)


def test_second_derivatives_with_a_shared_operator():
    edge_index = oracle.random_edges(5, 12)

    def run(x, weight, mask):
        convention = Convention(loops="fill")
        operator = select_operator(edge_index, weight, convention, 5, x.device, mask)
        return operator.multiply(operator.multiply(x).sin())

    x = torch.randn(5, 2).double().requires_grad_()
    inputs = x, create_weight(edge_index), create_weight(edge_index)
    assert gradcheck(run, inputs, check_batched_grad=True)
    assert gradgradcheck(run, inputs)
    out = run(*inputs).sum()
    expected = torch.autograd.grad(out, inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(out, inputs, create_graph=True), expected)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_inputs_may_change_before_backward(name, create_graph):
    x, beta = torch.randn(N, 2).double().requires_grad_(), torch.randn(K + 1, 2).double()
    weight = create_weight()

    def differentiate(edits):
        signal, values, edge_index = x.clone(), weight.clone(), EDGES.clone()
        out = FUNCTIONS[name](jf.Graph(edge_index, values, N), signal, beta, None).square().sum()
        for tensor in (signal, values, edge_index) if edits else ():
            tensor.zero_()
        grads = torch.autograd.grad(out, [x, weight], create_graph=create_graph)
        return torch.autograd.grad(grads[1].square().sum(), [x, weight]) if create_graph else grads

    torch.testing.assert_close(differentiate(True), differentiate(False))


def test_saved_signal_must_not_change():
    x = torch.randn(N, 2)
    out = jf.JacobiProp(2)(x, EDGES, create_weight())
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_matrix_that_was_cached_in_inference_mode():
    layer, x, weight = jf.APPNP(3, 0.1), torch.randn(N, 2).double(), create_weight()
    set_masks(layer, mask := create_weight(), EDGES)
    expected = torch.autograd.grad(layer(x, EDGES, weight).square().sum(), [weight, mask])
    jf.clear_cache()
    with torch.inference_mode():
        layer(x, EDGES, weight)
    for create_graph in (False, True):
        loss = layer(x, EDGES, weight).square().sum()
        actual = torch.autograd.grad(loss, [weight, mask], create_graph=create_graph)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(fast_target, dtype):
    layer = jf.JacobiProp(3, K).to(fast_target.device, dtype)
    x, weight = (t.to(layer.beta).detach() for t in (torch.randn(N, 3), create_weight()))

    def differentiate(weight):
        out = layer(x.to(weight.dtype), EDGES.to(x.device), weight.requires_grad_())
        return torch.autograd.grad(out.sum(), weight)[0]

    actual = differentiate(weight.clone())
    layer.float()
    assert actual.dtype == dtype
    oracle.assert_close(actual, differentiate(weight.float()), torch.finfo(dtype).eps)


def test_bits_do_not_depend_on_threads(threads):
    edge_index = oracle.random_edges(3000, 70_000)
    layer, x = jf.JacobiProp(20, K), torch.randn(3000, 20, requires_grad=True)
    weight, results = create_weight(edge_index, torch.float32), []
    for thread_count in (1, 2):
        threads(thread_count)
        jf.clear_cache()
        loss = layer(x, edge_index, weight).square().sum()
        results.append(torch.autograd.grad(loss, [x, weight, *layer.parameters()]))
    assert all(map(torch.equal, *results))


def test_learnt_weights_do_not_fill_the_cache():
    def find_matrix(weight):
        return select_operator(EDGES, weight, Convention(), N, EDGES.device).handle.matrix

    fixed_weight = create_weight().detach()
    matrix = find_matrix(fixed_weight)
    references = [weakref.ref(find_matrix(create_weight())) for _ in range(20)]
    assert find_matrix(fixed_weight) is matrix
    assert [reference() is not None for reference in references] == [False] * 19 + [True]


def test_forward_pass_is_one_launch_and_saves_no_term():
    x, saved = torch.randn(N, 50), []
    with (
        record_cpu_launches() as launches,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        jf.JacobiProp(50)(x, EDGES, create_weight())
    assert len(launches) == 1
    assert [t.data_ptr() for t in saved if t.numel() >= x.numel()] == [x.data_ptr()]


# Allocations and views, which launch nothing unless they copy.
METADATA_OPERATIONS = """empty empty_like new_empty detach view slice select unsqueeze unbind split
    flatten movedim to contiguous promote_types alias resolve_conj resolve_neg"""


def launches_kernel(event):
    name = event.name.removeprefix("aten::")
    return name not in METADATA_OPERATIONS.split() or contains_copy(event)


def contains_copy(event):
    return event.name == "aten::copy_" or any(map(contains_copy, event.cpu_children))


def list_tensor_operations(events):
    """The outermost ATen calls that read or write a tensor's elements."""
    for event in events:
        if not event.name.startswith("aten::"):
            yield from list_tensor_operations(event.cpu_children)
        elif launches_kernel(event):
            yield event.name


@pytest.mark.skipif(sys.platform != "linux", reason="the GPU kernels require Linux")
@pytest.mark.parametrize("option", ["weights", "mask"])
@pytest.mark.parametrize("layer", [jf.JacobiProp(3), jf.APPNP(10, 0.1)], ids=["Jacobi", "APPNP"])
def test_cuda_pass_takes_at_most_25_launches(layer, option):
    cuda = gpu.targets()[0]
    edge_index = torch.cat([EDGES, EDGES.flip(0), oracle.star(N - 1)], 1)
    edge_index = edge_index[:, edge_index[0] != edge_index[1]].to(cuda.device)
    x, grad = torch.randn(2, N, 3, device=cuda.device)
    weight = torch.rand(edge_index.shape[1], device=cuda.device, requires_grad=True)
    layer, graph = copy.deepcopy(layer).to(cuda.device), [edge_index, weight]
    inputs = [x.requires_grad_(), weight, *layer.parameters()]
    if option == "mask":
        set_masks(layer, graph.pop(), edge_index)
    with cuda.activate(), ExitStack() as stack:
        torch.autograd.grad(layer(x, *graph), inputs, grad)
        weight.detach().add_(0.1)
        backend = BACKENDS["cuda"]
        # The emulation's own `allocate_workspace` fills its result.
        stack.enter_context(
            mock.patch.object(backend, "allocate_workspace", Cuda().allocate_workspace)
        )
        kernels = [
            stack.enter_context(
                mock.patch.object(backend.kernels, name, wraps=getattr(backend.kernels, name))
            )
            for name in (
                f"jc_cuda_{n}" for n in ("scan_edges", "remove_loops", "build_layout", "run")
            )
        ]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.autograd.grad(layer(x, *graph), inputs, grad)
    roots = [event for event in profile.events() if event.cpu_parent is None]
    operations = list(list_tensor_operations(roots))
    native_call_count = sum(kernel.call_count for kernel in kernels)
    assert operations
    assert native_call_count
    assert len(operations) + native_call_count <= 25, operations
