import pytest
import torch
from scipy import stats

import jacobiconv_fast as jf
from jacobiconv_fast.backends import masks
from jacobiconv_fast.graph import Matrix, SparsityPattern
from jacobiconv_fast.ops.dispatch import DispatchContext
from jacobiconv_fast.ops.dropout import dropout, dropped_product


def make_random_matrix(rows, cols, density, device):
    """Return a random float64 matrix with a full first row, both dense and as a `Matrix`."""
    dense = torch.randn(rows, cols, dtype=torch.float64) * (torch.rand(rows, cols) < density)
    dense[:1] = 1
    i, j = dense.nonzero().T.int().contiguous().to(device)
    dense = dense.to(device)
    return dense, Matrix(SparsityPattern(i, j, (rows, cols)), dense[i, j])


def compute_keep_masks(count, keys, p):
    """Evaluate the mask definition with Python integers, as `[len(keys), count]`."""
    tags = masks.compute_tags(torch.arange(count)).tolist()
    hashes = [[(tag ^ key) * (key >> 32 | 1) % 2**32 for tag in tags] for key in keys.tolist()]
    return (torch.tensor(hashes).view(len(keys), count) >= p * 2**32).to(keys.device)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize(
    ("rows", "cols", "groups", "width"),
    [(40, 23, 1, 1), (37, 37, 3, 7), (3, 2500, 2, 3), (130, 9, 10, 5), (0, 4, 2, 2), (4, 0, 2, 2)],
)
@pytest.mark.parametrize("ones", [False, True])
def test_product_matches_dense(fast_target, rows, cols, groups, width, dtype, rtol, ones):
    check_product(fast_target.device, rows, cols, groups, width, dtype, rtol, ones)


def test_each_kernel_drops_the_same_entries(target):
    check_product(target.device, 5, 150, 3, 3, torch.float32, 1e-5, False)
    check_dense(target.device, (20, 3, 5), torch.float32)


def check_product(device, rows, cols, groups, width, dtype, rtol, ones):
    p = 0.375
    dense, matrix = make_random_matrix(rows, cols, 0.3, device)
    if ones:
        dense, matrix = (dense != 0).double(), Matrix(matrix.pattern)
    keys = masks.generate_keys(groups, device=device)
    dropped = dense * compute_keep_masks(rows * cols, keys, p).view(groups, rows, cols) / (1 - p)
    x = torch.randn(cols, groups, width, dtype=dtype, device=device, requires_grad=True)
    out = dropped_product(x, keys, p, rows, cols, False, DispatchContext(matrix))
    grad = torch.randn_like(out)
    expected = torch.einsum("gij,jgc->igc", dropped, x.double())
    pairs = [(out, expected), [torch.autograd.grad(y, x, grad)[0] for y in (out, expected)]]
    for actual_value, expected_value in pairs:
        assert (actual_value - expected_value).norm() <= rtol * expected_value.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1500, 1, 1), (70, 10, 7), (3, 2, 700), (0, 2, 3)])
def test_dense_dropout_matches_definition(fast_target, shape, dtype):
    check_dense(fast_target.device, shape, dtype)


def check_dense(device, shape, dtype):
    rows, groups, width = shape
    keys = masks.generate_keys(groups, device=device)
    x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
    factors = 4 * compute_keep_masks(rows * width, keys, 0.75).view(groups, rows, width).transpose(
        0, 1
    )
    out = dropout(x, keys, 0.75, DispatchContext(make_random_matrix(1, 1, 1, device)[1]))
    assert torch.equal(out, x * factors)
    assert torch.equal(torch.autograd.grad(out, x, x)[0], x * factors)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_masks_are_independent_bernoulli_draws(p):
    """Within one key's stream, draws must be uncorrelated across entries and across epochs."""
    key, tags, draws = masks.generate_keys(1), masks.compute_tags(torch.arange(2000)), []
    for _ in range(1000):
        masks.advance_keys(key)
        draws.append(masks.compute_factors(tags, key, p, torch.float64) == 0)
    z = (torch.stack(draws).double() - p) / (p * (1 - p)) ** 0.5
    assert abs(z.mean()) * z.numel() ** 0.5 < 4
    for samples in (z, z.T):
        assert samples.mean(1).var() * samples.shape[1] == pytest.approx(1, abs=0.15)
        correlations = (samples[1:] * samples[:-1]).mean(1) * samples.shape[1] ** 0.5
        assert abs(correlations.mean()) * len(correlations) ** 0.5 < 4
        assert correlations.var() == pytest.approx(1, abs=0.2)


def make_identity_layer(size, p):
    conv = jf.JacobiConv(size, size, K=0, input_dropout=p, bias=False)
    conv.lin.weight.data = torch.eye(size)
    return lambda x: conv(x, torch.empty(2, 0, dtype=torch.long))


def test_layer_drops_stored_values_reproducibly():
    x, layer = (torch.rand(500, 64) < 0.4).float(), make_identity_layer(64, 0.2)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(layer(x.to_sparse_csr()))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    assert not torch.equal(runs[2], layer(x.to_sparse_csr()))
    assert runs[0].unique().tolist() == [0, 1.25]
    assert not runs[0][x == 0].any()
    assert stats.binomtest(int(runs[0].count_nonzero()), int(x.sum()), 0.8).pvalue > 1e-3


def test_layer_dropout_rate_one():
    assert not make_identity_layer(8, 1.0)(torch.ones(5, 8).to_sparse()).any()


def test_layer_with_modified_and_nan_values():
    x, layer = torch.eye(4).to_sparse_csr(), make_identity_layer(4, 0.0)
    layer(x)
    x.values()[1] = 3
    assert layer(x)[1, 1] == 3
    x.values()[2] = torch.nan
    assert layer(x).isnan().any(1).tolist() == [False, False, True, False]


def test_determinism_across_thread_counts(threads):
    _, matrix = make_random_matrix(900, 300, 0.3, "cpu")
    x, keys, results = torch.randn(300, 10, 7), masks.generate_keys(10), []
    for count in (1, 3):
        threads(count)
        results.append(dropped_product(x, keys, 0.5, 900, 300, False, DispatchContext(matrix)))
    assert torch.equal(*results)


def test_operators_pass_opcheck():
    graph = jf.Graph(torch.randint(9, (2, 30)), num_nodes=9)
    handle = torch.ops.jacobiconv_fast.bind(graph.handle, None)
    x, keys = torch.randn(9, 2, 3, requires_grad=True), masks.generate_keys(2)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for operator, extra_arguments in ((dropout, ()), (dropped_product, (9, 9, False))):
        torch.library.opcheck(
            operator.registered, (x, keys, 0.5, *extra_arguments, handle), test_utils=checks
        )
