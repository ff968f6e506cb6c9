"""`apply_block_linear` against a product with the whole block-diagonal matrix."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jacobiconv_fast._native import cpu_library
from jacobiconv_fast.backends.cpu import block_linear as kernel
from jacobiconv_fast.ops.block_linear import apply_block_linear
from tests import oracle
from tests.nn.comparison import assert_matches_pyg, compute_results, make_layer_pair
from tests.targets.cpu import force_isa

FLAG = st.booleans()


@pytest.fixture(params=[None, *cpu_library.list_instruction_sets()])
def uses_kernel(request):
    """Run the test on tensor operations, and on each build of the kernel at any size."""
    with (
        force_isa(request.param or cpu_library.instruction_set),
        mock.patch.object(kernel, "is_kernel_faster", return_value=bool(request.param)),
        mock.patch.object(kernel, "_run", wraps=kernel._run) as run,
    ):
        yield
    assert run.called == bool(request.param)


def compute_expected(x, weight, bias=0, addend=0, rectify=False):
    out = x @ torch.block_diag(*weight.reshape(-1, *weight.shape[-2:])).T + bias + addend
    return out.relu() if rectify else out


@settings(max_examples=40)
@given(
    st.sampled_from([1, 7, 97, 1500]),
    st.sampled_from([(), (1,), (3,)]),
    st.tuples(*[st.sampled_from([1, 5, 16, 37])] * 2),
    st.sets(st.sampled_from(["bias", "addend"])),
    st.sampled_from([torch.float32, torch.float64]),
    FLAG,
    FLAG,
)
def test_results(uses_kernel, row_count, blocks, channels, optional, dtype, rectify, is_strided):
    torch.manual_seed(0)
    out_width, in_width = ((blocks or (1,))[0] * count for count in channels)
    shapes = {"x": (row_count, in_width + is_strided), "weight": (*blocks, *channels)}
    shapes |= {name: (row_count, out_width)[name == "bias" :] for name in optional}
    # Sums of small integers are exact, so rounding cannot change the side of ReLU.
    inputs = {name: torch.randint(-3, 4, shape).to(dtype) for name, shape in shapes.items()}
    grad = torch.randint(-3, 4, (out_width, row_count)).to(dtype).T
    if is_strided:
        inputs |= {"x": inputs["x"][:, 1:], "weight": inputs["weight"].mT.contiguous().mT}
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]
    outs = [run(**inputs, rectify=rectify) for run in (apply_block_linear, compute_expected)]
    grad = grad if is_strided else grad.contiguous()
    actual, expected = ([out, *torch.autograd.grad(out, leaves, grad)] for out in outs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_higher_derivatives(uses_kernel):
    shapes = (5, 12), (3, 2, 4), (6,), (5, 6)
    inputs = [*(torch.randn(shape).double().requires_grad_() for shape in shapes), True]
    assert torch.autograd.gradcheck(
        apply_block_linear, inputs, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(apply_block_linear, inputs)


@pytest.mark.parametrize("index", [0, 1])
def test_unread_factor_may_be_updated(uses_kernel, index):
    factors = torch.randn(9, 4), torch.randn(3, 4)
    leaf = factors[index].requires_grad_()
    (expected,) = torch.autograd.grad(compute_expected(*factors).sum(), leaf)
    out = apply_block_linear(*factors)
    leaf.detach().zero_()
    oracle.assert_close(torch.autograd.grad(out.sum(), leaf)[0], expected)


def test_nan_passes_relu(uses_kernel):
    x = torch.tensor([[torch.nan], [-1.0], [2.0]])
    out = apply_block_linear(x, torch.ones(1, 1), rectify=True)
    torch.testing.assert_close(out, x.relu(), equal_nan=True)


def test_batched_and_empty_signals():
    for shape in [(2, 5, 12), (0, 12)]:
        x, weight = torch.randn(shape), torch.randn(3, 2, 4)
        torch.testing.assert_close(apply_block_linear(x, weight), compute_expected(x, weight))


def test_bits_do_not_depend_on_thread_count(threads):
    leaves, results = [torch.randn(s).requires_grad_() for s in [(3000, 128), (2, 64, 64)]], []
    for thread_count in (1, 3):
        threads(thread_count)
        out = apply_block_linear(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, out)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("name", ["GCNConv", "MixHopConv", "ARMAConv", "TAGConv"])
def test_layers(uses_kernel, name):
    options = {"num_stacks": 2, "num_layers": 2} if name == "ARMAConv" else {}
    layers = make_layer_pair(name, in_channels=20, out_channels=20, **options)
    x, edge_index = torch.randn(30, 20).double().requires_grad_(), oracle.random_edges(30, 90)
    assert_matches_pyg(*(compute_results(layer, layer(x, edge_index), x) for layer in layers))
