"""`SIGN` and `FeaturePropagation` against the installed PyG."""

import pickle

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import transforms as pyg
from torch_geometric.data import Data
from torch_geometric.utils import coalesce

import jacobiconv_fast as jf
from tests import oracle
from tests.launches import record_cpu_launches

N = 20
# It has repeated edges, loops, an isolated node, and a node with no incoming edge.
EDGES = torch.cat([oracle.random_edges(N - 2, 60) + 2, torch.tensor([[0, 4, 4], [2, 19, 19]])], 1)
WEIGHT = torch.arange(63).cos() + 1.5
X = torch.arange(N * 70).sin().view(N, 70)  # wider than one block of columns
MASKS = {"entries": X.roll(5) > 0, "nodes": (torch.arange(N) % 3 > 0)[:, None].expand_as(X)}
GRAPHS = {
    "unweighted": {"edge_index": EDGES},
    "edge_weight": {"edge_index": EDGES, "edge_weight": WEIGHT, "edge_attr": WEIGHT.flip(0)},
    "edge_attr": {"edge_index": EDGES, "edge_attr": WEIGHT},
    "no edges": {"edge_index": EDGES[:, :0]},
    "adj_t": {"adj_t": torch.sparse_coo_tensor(EDGES.flip(0), WEIGHT, (N, N)).to_sparse_csr()},
}


def assert_same_data(actual, expected):
    assert sorted(actual.keys()) == sorted(expected.keys())
    for key, value in expected:
        assert_close(actual[key].cpu(), value, equal_nan=True)


@pytest.mark.parametrize("graph", [name for name in GRAPHS if name != "adj_t"])
@pytest.mark.parametrize("K", [0, 3])
def test_sign(graph, K):
    data, jf_transform = Data(X, **GRAPHS[graph]), pickle.loads(pickle.dumps(jf.SIGN(K)))
    actual = jf_transform(data)
    assert_same_data(actual, pyg.SIGN(K)(data))
    assert repr(jf_transform) == repr(pyg.SIGN(K))
    assert all(actual[f"x{k + 1}"].is_contiguous() for k in range(K))
    assert "x1" not in data


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("iteration_count", [0, 2, 40])
def test_feature_propagation(graph, mask, iteration_count):
    data = Data(X.masked_fill(MASKS[mask], torch.nan), **GRAPHS[graph])
    jf_transform, pyg_transform = (
        package.FeaturePropagation(MASKS[mask], iteration_count) for package in (jf, pyg)
    )
    assert_same_data(jf_transform(data), pyg_transform(data))
    assert repr(jf_transform) == repr(pyg_transform)
    assert torch.equal(data.x.isnan(), MASKS[mask])


def test_missing_nodes_take_one_launch():
    with record_cpu_launches() as shapes:
        jf.FeaturePropagation(MASKS["nodes"])(Data(X, EDGES))
    assert shapes.count(X.shape) == 1
    assert len(shapes) <= 2  # The other estimates the growth of the terms.


@pytest.mark.parametrize("mask", MASKS)
def test_known_features_that_are_not_finite(mask):
    data = Data(X.index_fill(0, torch.tensor([3]), torch.inf), EDGES)
    assert_same_data(*(package.FeaturePropagation(MASKS[mask], 9)(data) for package in (jf, pyg)))


TRANSFORMS = {
    "SIGN": lambda package: package.SIGN(2),
    "entries": lambda package: package.FeaturePropagation(MASKS["entries"], 9),
    "nodes": lambda package: package.FeaturePropagation(MASKS["nodes"], 9),
}
parametrize_transforms = pytest.mark.parametrize("name", TRANSFORMS)


def get_features(data):
    return data.x2 if "x2" in data else data.x


@parametrize_transforms
def test_gradients(name):
    def compute_gradient(package):
        x = X.clone().requires_grad_()
        out = get_features(TRANSFORMS[name](package)(Data(x, EDGES, edge_weight=WEIGHT)))
        return torch.autograd.grad(out, x, X.cos())

    assert_close(compute_gradient(jf), compute_gradient(pyg))


@parametrize_transforms
def test_prepared_graph(name):
    edges, transform = coalesce(EDGES), TRANSFORMS[name](jf)
    expected = get_features(TRANSFORMS[name](pyg)(Data(X, edges)))
    assert_close(get_features(transform(Data(X, jf.Graph(edges, num_nodes=N)))), expected)
    with pytest.raises(ValueError, match="build it with the defaults of Graph"):
        transform(Data(X, jf.Graph(edges, num_nodes=N, add_self_loops=True)))


@parametrize_transforms
def test_each_backend(target, name):
    actual = TRANSFORMS[name](jf)(Data(X, EDGES).to(target.device))
    assert_same_data(actual, TRANSFORMS[name](pyg)(Data(X, EDGES)))


@parametrize_transforms
def test_meta_device(name):
    actual = get_features(TRANSFORMS[name](jf)(Data(X, EDGES, edge_weight=WEIGHT).to("meta")))
    assert (actual.shape, actual.is_meta) == (X.shape, True)


def test_mask_of_another_shape():
    with pytest.raises(AssertionError, match=r"data.x has shape \[20, 70\], but missing_mask"):
        jf.FeaturePropagation(MASKS["nodes"][:, :1])(Data(X, EDGES))
