"""Expected values that share no code with the package: PyG, SciPy and autograd."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.utils import add_remaining_self_loops

DATA = Path(os.environ.get("JACOBICONV_DATA", Path(__file__).parents[2] / "shared" / "data"))
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}


def assert_close(actual, expected, tolerance=None, name="result"):
    """Assert a relative L2 error of at most `tolerance` (default: that of `actual.dtype`)."""
    assert actual.shape == expected.shape, name
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error, expected_norm = (actual - expected).norm(), expected.norm()
    assert error <= tolerance * expected_norm, (
        f"{name}: error {error:.3g}, norm {expected_norm:.3g}"
    )


def real_graph(name):
    """Load the edge list and node count of graph `name` from the data directory."""
    if not (DATA / f"{name}.npz").exists():
        pytest.skip("the data directory is missing")
    with np.load(DATA / f"{name}.npz") as file:
        return torch.from_numpy(file["edge_index"]).long(), int(file["num_nodes"])


def random_edges(num_nodes, num_edges, seed=0, symmetric=False):
    """Sample edges uniformly. Self-loops, duplicates and isolated nodes may occur."""
    generator = torch.Generator().manual_seed(seed)
    edge_index = torch.randint(max(num_nodes, 1), (2, num_edges), generator=generator)
    return torch.cat([edge_index, edge_index.flip(0)], 1) if symmetric else edge_index


def star(leaf_count):
    hub_edges = torch.stack(
        [torch.zeros(leaf_count, dtype=torch.long), torch.arange(1, leaf_count + 1)]
    )
    return torch.cat([hub_edges, hub_edges.flip(0)], 1)


def ladder(num_nodes, degrees=(600, 257, 129, 128, 65, 33, 17, 16, 9, 5, 4)):
    """Build a ring plus multi-edges, with hubs of in- and out-degree at least `degrees`."""
    nodes = torch.arange(num_nodes)
    hubs = torch.repeat_interleave(torch.tensor(degrees)) * 3 % num_nodes
    hub_edges = torch.stack([random_edges(num_nodes, len(hubs))[0], hubs])
    reverse_edges = hub_edges.flip(0) * 7 % num_nodes
    return torch.cat([torch.stack([nodes, nodes.roll(1)]), hub_edges, reverse_edges], 1)


def adjacency(edge_index, num_nodes, weight=None, normalization="sym", add_self_loops=False):
    """Return Â as a sparse float64 matrix."""
    edge_index = edge_index.cpu().long()
    weight = torch.ones(edge_index.shape[1]) if weight is None else weight.cpu()
    weight = weight.double()
    if normalization == "sym":
        if add_self_loops:
            edge_index, weight = add_remaining_self_loops(edge_index, weight, 1.0, num_nodes)
        out_degree, degree = (
            weight.new_zeros(num_nodes).index_add(0, i, weight) for i in edge_index
        )
        degree = degree.where(degree != 0, out_degree)  # at a source-only node
        weight = weight * degree.where(degree != 0, torch.inf).rsqrt()[edge_index].prod(0)
    elif normalization == "rw":
        degree = weight.new_zeros(num_nodes).index_add(0, edge_index[1], weight)
        weight = weight / degree[edge_index[1]]
    return torch.sparse_coo_tensor(edge_index.flip(0), weight, (num_nodes, num_nodes)).coalesce()


def jacobi_terms(x, matrix, K, a, b, gamma=None):
    """Evaluate the paper's equations 11, 13 and 15 directly, stacked as `[..., N, K+1, C]`."""

    def apply_matrix(y):
        node_major = y.movedim(-2, 0)
        return (matrix @ node_major.flatten(1)).reshape(node_major.shape).movedim(0, -2)

    gamma = torch.ones(K, dtype=x.dtype) if gamma is None else gamma
    terms = [x]
    if K >= 1:
        terms.append(gamma[0] * ((a - b) / 2 * x + (a + b + 2) / 2 * apply_matrix(x)))
    for k in range(2, K + 1):
        n = 2 * k + a + b
        theta = n * (n - 1) / (2 * k * (k + a + b))
        theta1 = (n - 1) * (a * a - b * b) / (2 * k * (k + a + b) * (n - 2))
        theta2 = (k + a - 1) * (k + b - 1) * n / (k * (k + a + b) * (n - 2))
        previous_part = theta * apply_matrix(terms[-1]) + theta1 * terms[-1]
        terms.append(gamma[k - 1] * (previous_part - gamma[k - 2] * theta2 * terms[-2]))
    return torch.stack(terms, -2)


def jacobi_filter(x, matrix, coefficients, a, b, gamma=None):
    """Evaluate the paper's equation 12."""
    terms = jacobi_terms(x, matrix, len(coefficients) - 1, a, b, gamma)
    return (terms * (coefficients if coefficients.dim() == 2 else coefficients[:, None])).sum(-2)


def spectral_filter(x, matrix, response):
    """Compute U response(z) Uᵀ x by dense eigendecomposition of the symmetric `matrix`."""
    z, vectors = torch.linalg.eigh(matrix.to_dense())
    gains = torch.as_tensor(response(z.clamp(-1, 1).numpy()))
    return vectors @ (gains[:, None] * (vectors.T @ x.double()))


def assert_same_function(actual, expected, inputs, device="cpu", grad=None, tolerance=None):
    """Assert that `actual` on `device` matches `expected` in float64, in value and gradients."""
    actual_inputs = {
        name: tensor.to(device).detach().requires_grad_() for name, tensor in inputs.items()
    }
    expected_inputs = {
        name: tensor.detach().double().requires_grad_() for name, tensor in inputs.items()
    }
    result, expected_result = actual(**actual_inputs), expected(**expected_inputs)
    assert result.dtype == next(iter(inputs.values())).dtype
    assert_close(result, expected_result, tolerance)
    grad = torch.randn(result.shape).to(result.dtype) if grad is None else grad.expand(result.shape)
    grads = torch.autograd.grad(
        result, list(actual_inputs.values()), grad.to(device), materialize_grads=True
    )
    expected_grads = torch.autograd.grad(
        expected_result, list(expected_inputs.values()), grad.double(), materialize_grads=True
    )
    for name, tensor, expected_grad in zip(inputs, grads, expected_grads, strict=True):
        assert_close(tensor, expected_grad, tolerance, f"the gradient of {name}")
