"""`DropoutLinear` against a dense float64 product with the masks' definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.utils.checkpoint import checkpoint

import jacobiconv_fast as jf
from jacobiconv_fast.backends import masks
from jacobiconv_fast.backends.cpu import features

LAYOUTS = {
    "dense": lambda x: x,
    "strided": lambda x: x.T.contiguous().T,
    "coo": torch.Tensor.to_sparse_coo,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
}


def create_features(rows, cols, density, dtype=torch.float32, device="cpu"):
    return (torch.randn(rows, cols, dtype=dtype) * (torch.rand(rows, cols) < density)).to(device)


def compute_expected(layer, x, seed):
    torch.manual_seed(seed)
    factors = 1
    if layer.p:
        tags = masks.compute_tags(torch.arange(x.numel(), device=x.device)).view(x.shape)
        keys = masks.generate_keys(1, device=x.device)
        factors = masks.compute_factors(tags, keys, layer.p, torch.float64)
    out = (x.double() * factors) @ layer.weight.double().T
    return out if layer.bias is None else out + layer.bias


def run_seeded(layer, x, seed):
    torch.manual_seed(seed)
    return layer(x)


def assert_near(actual, expected):
    tolerance = 1e-12 if actual.dtype == torch.float64 else 1e-5
    assert (actual - expected).norm() <= tolerance * expected.norm()


def check_layer(layer, x, layout="dense"):
    out, expected = run_seeded(layer, LAYOUTS[layout](x), 3), compute_expected(layer, x, 3)
    assert_near(out, expected)
    grad, parameters = torch.rand_like(out), list(layer.parameters())
    grads = (torch.autograd.grad(y, parameters, grad.to(y.dtype)) for y in (out, expected))
    for actual, reference in zip(*grads, strict=True):
        assert_near(actual, reference)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("p", [0.0, 0.4])
def test_layouts_agree(fast_target, layout, dtype, p):
    layer = jf.DropoutLinear(533, 7, p).to(fast_target.device, dtype)
    check_layer(layer, create_features(150, 533, 0.05, dtype, fast_target.device), layout)


@pytest.mark.parametrize("layout", ["dense", "csr"])
def test_masks_agree_on_each_kernel(target, layout):
    layer = jf.DropoutLinear(21, 3, 0.5).to(target.device)
    check_layer(layer, create_features(9, 21, 0.4, device=target.device), layout)


@given(
    rows=st.sampled_from([0, 1, 5, 130, 700]),
    cols=st.sampled_from([1, 3, 8, 64, 301]),
    channels=st.sampled_from([1, 2, 7, 16, 33, 64, 150]),
    density=st.sampled_from([0, 0.02, 0.3, 1]),
    p=st.sampled_from([0, 0.1, 0.9, 1]),
    bias=st.booleans(),
    layout=st.sampled_from(["dense", "csr"]),
)
def test_any_shape(fast_target, rows, cols, channels, density, p, bias, layout):
    layer = jf.DropoutLinear(cols, channels, p, bias).to(fast_target.device)
    check_layer(layer, create_features(rows, cols, density, device=fast_target.device), layout)


@pytest.mark.parametrize(("rows", "cols"), [(3, 9000), (70_000, 4)])
def test_long_rows_and_columns(rows, cols):
    check_layer(jf.DropoutLinear(cols, 5, 0.5), create_features(rows, cols, 0.3))


def test_second_scan_after_underestimate(monkeypatch):
    """Nonzeros between the sampled elements overflow the first allocation."""
    x, capacities, create = torch.ones(4000, 64), [], features.CpuFeatureEntries
    positions = (torch.arange(128) * 0x9E3779B9 % 2**32 / 2**32 * (x.numel() - 15)).long()
    x.view(-1)[(positions[:, None] + torch.arange(-1, 18)).clamp(0, x.numel() - 1)] = 0
    monkeypatch.setattr(
        features, "CpuFeatureEntries", lambda *a: capacities.append(a[2]) or create(*a)
    )
    check_layer(jf.DropoutLinear(64, 5, 0.5), x)
    assert len(capacities) == 2


def test_initial_values_match_linear():
    expected = torch.nn.Linear(9, 4).state_dict()
    torch.manual_seed(0)
    layer = jf.DropoutLinear(9, 4, 0.5)
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)
    x = torch.randn(2, 3, 9)
    torch.testing.assert_close(layer.eval()(x), torch.nn.functional.linear(x, *expected.values()))


def test_mask_statistics():
    layer, x = jf.DropoutLinear(64, 64, 0.2, bias=False), (torch.rand(500, 64) < 0.1).float()
    layer.weight.data = torch.eye(64)
    first, second = layer(x), layer(x)
    assert first.unique().tolist() == [0, 1.25]
    assert not torch.equal(first, second)
    assert stats.binomtest(int(first.count_nonzero()), int(x.sum()), 0.8).pvalue > 1e-3


@pytest.mark.parametrize("shape", [(9,), (2, 30, 9)])
def test_input_gradient_at_zeros(shape):
    layer = jf.DropoutLinear(9, 4, 0.5)
    x = (torch.rand(shape) < 0.2).float().requires_grad_()
    out, expected = run_seeded(layer, x, 1), compute_expected(layer, x, 1)
    assert_near(run_seeded(layer, x.detach(), 1), expected)
    assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (out, expected)))


def test_sparse_input_gradient():
    layer, x = jf.DropoutLinear(9, 4, 0.5), create_features(20, 9, 0.4).requires_grad_()
    out, expected = run_seeded(layer, x.to_sparse(), 1), compute_expected(layer, x, 1)
    actual, reference = (torch.autograd.grad(y.square().sum(), x)[0] for y in (out, expected))
    assert_near(actual, reference * (x != 0))


@pytest.mark.parametrize("is_learnt", [False, True])
def test_second_derivatives(is_learnt):
    layer = jf.DropoutLinear(6, 3, 0.3).double()
    x = create_features(8, 6, 0.3, torch.float64).requires_grad_(is_learnt)

    def run(x, weight, bias):
        torch.manual_seed(1)
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x).square()

    inputs = x, layer.weight, layer.bias
    assert torch.autograd.gradcheck(run, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, inputs, check_batched_grad=True)


def test_func_transforms():
    layer, x = jf.DropoutLinear(6, 3, 0.3), create_features(8, 6, 0.3)

    def compute_loss(weight):
        torch.manual_seed(1)
        return torch.func.functional_call(layer, {"weight": weight}, x).square().sum()

    expected = torch.autograd.functional.hessian(compute_loss, layer.weight)
    assert_near(torch.func.jacrev(torch.func.grad(compute_loss))(layer.weight), expected)
    outs = torch.func.vmap(layer, randomness="different")(x.expand(2, 8, 6))
    assert not torch.equal(*outs)


@pytest.mark.parametrize("is_learnt", [False, True])
@pytest.mark.parametrize("trace", ["compile", "export"])
def test_traced(trace, is_learnt):
    layer, x = jf.DropoutLinear(40, 3, 0.3), create_features(30, 40, 0.1)
    if trace == "export":
        traced = torch.export.export(layer, (x,)).module()
    else:
        traced = torch.compile(layer, fullgraph=True, backend="aot_eager")
    inputs = [layer.weight, *[x.requires_grad_(is_learnt)] * is_learnt]
    out, expected = run_seeded(traced, x, 1), compute_expected(layer, x, 1)
    assert_near(out, expected)
    grads = (torch.autograd.grad(y.square().sum(), inputs) for y in (out, expected))
    for actual, reference in zip(*grads, strict=True):
        assert_near(actual, reference)


def test_checkpoint_and_in_place_update():
    layer, x = jf.DropoutLinear(40, 3, 0.3), create_features(30, 40, 0.1)
    expected = torch.autograd.grad(compute_expected(layer, x, 1).square().sum(), layer.weight)[0]
    torch.manual_seed(1)
    out = checkpoint(lambda x: layer(x).square(), x, use_reentrant=False)
    assert_near(torch.autograd.grad(out.sum(), layer.weight)[0], expected)
    out = run_seeded(layer, x, 1)
    x.zero_()
    assert_near(torch.autograd.grad(out.square().sum(), layer.weight)[0], expected)


def test_thread_count_invariance(threads):
    layer, x, results = jf.DropoutLinear(300, 70, 0.5), create_features(9000, 300, 0.1), []
    for count in (1, 3):
        threads(count)
        out = run_seeded(layer, x, 1)
        results.append([out, *torch.autograd.grad(out, list(layer.parameters()), out)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["dense", "csr"])
def test_nan_survives_dropout(layout):
    x = torch.eye(40)
    x[::2, 3] = torch.nan
    out = jf.DropoutLinear(40, 3, 0.9)(LAYOUTS[layout](x))
    assert out.isnan().all(1).tolist() == [True, False] * 20


def test_other_devices_and_dtypes():
    layer, x = jf.DropoutLinear(40, 3, 0.3), create_features(30, 40, 0.1)
    expected = compute_expected(layer, x, 1)
    with torch.autocast("cpu"):
        out = run_seeded(layer, x, 1)
    for half in (out, run_seeded(layer.bfloat16(), x.bfloat16(), 1)):
        assert half.dtype == torch.bfloat16
        assert (half - expected).norm() < 0.02 * expected.norm()
    assert layer.to("meta")(x.bfloat16().to("meta")).shape == (30, 3)


def test_errors():
    layer = jf.DropoutLinear(4, 3, 0.5)
    malformed = torch.sparse_csr_tensor([0, 1], [4], [1.0], (1, 4), check_invariants=False)
    for x, error, message in [
        (torch.ones(2, 5), ValueError, "5 features, but in_channels is 4"),
        (torch.ones(2, 4, dtype=torch.long), TypeError, r"use x.float\(\)"),
        (torch.ones(2, 2, 4).to_sparse(), ValueError, "a sparse x must have shape"),
        (malformed, IndexError, "malformed sparse matrix"),
        ([1.0], TypeError, "x must be a tensor"),
    ]:
        with pytest.raises(error, match=message):
            layer(x)
    with pytest.raises(ValueError, match="p must be from 0 to 1"):
        jf.DropoutLinear(4, 3, 1.5)
