"""The layers with modified submodules, in heterogeneous models, and around in-place updates."""

import copy

import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg

import jacobiconv_fast as jf
from tests import oracle
from tests.pytorch.cases import EDGES, LAYERS, WEIGHT, E, N, X

SPARSE_FEATURES = X * (X > 0.3)


class LowRankAdapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_channels, 1, bias=False, dtype=torch.float64)

    def forward(self, x):
        return self.base(x) + self.down(x)


def add_hooks(lin):
    lin.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    lin.register_forward_hook(lambda _, inputs, out: out.tanh())
    return lin


def replace_forward(lin):
    lin.forward = lambda x: x @ lin.weight.T * 2 + lin.bias
    return lin


MODIFICATIONS = {
    "spectral norm": torch.nn.utils.spectral_norm,
    "parametrization": parametrizations.weight_norm,
    "pruning": lambda lin: prune.l1_unstructured(lin, "weight", 0.5),
    "adapter": LowRankAdapter,
    "sequential": lambda lin: torch.nn.Sequential(torch.nn.LayerNorm(4).double(), lin),
    "hooks": add_hooks,
    "forward": replace_forward,
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
@pytest.mark.parametrize("layer", [jf.JacobiConv, jf.FullCoefConv])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_modified_lin_applies_to_sparse_features(modification, layer, layout):
    conv = layer(4, 3, K=2).double()
    conv.lin = MODIFICATIONS[modification](conv.lin)
    conv.eval()
    for _ in range(2):  # A weight computed by a hook must be recomputed after an update.
        results = []
        for x in (SPARSE_FEATURES.to_sparse(layout=layout), SPARSE_FEATURES):
            out = conv(x, EDGES)
            results.append([out, *torch.autograd.grad(out.square().sum(), list(conv.parameters()))])
        assert_close(*results)
        for parameter in conv.parameters():
            parameter.data.add_(0.1)


def test_adapter_keeps_features_sparse():
    node_count = feature_count = 2**18  # A dense copy would take 512 GB.
    index = torch.arange(node_count).expand(2, -1)
    x = torch.sparse_coo_tensor(index, torch.ones(node_count).double())
    conv = jf.JacobiConv(feature_count, 1, K=0, input_dropout=0.5, bias=False).double()
    conv.lin = LowRankAdapter(conv.lin)
    out, weight = conv(x, EDGES)[:, 0], (conv.lin.base.weight + conv.lin.down.weight)[0]
    assert (out == 0).double().mean() == pytest.approx(0.5, abs=0.01)
    assert_close(out[out != 0], 2 * weight[out != 0])


class Wrapper(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index).relu()


@pytest.mark.parametrize("name", [*LAYERS, "lazy"])
def test_to_hetero(name):
    conv = jf.JacobiConv(-1, 2) if name == "lazy" else LAYERS[name]()
    graphs = {("n", "a", "n"): EDGES, ("n", "b", "n"): EDGES.flip(0)[:, :20]}
    model = pyg.to_hetero(Wrapper(conv), (["n"], list(graphs)))
    actual = model({"n": X.float()}, graphs)["n"]
    outputs = [model.conv["__".join(key)](X.float(), edges) for key, edges in graphs.items()]
    assert_close(actual, sum(outputs).relu())


def test_two_node_types_are_rejected():
    with pytest.raises(TypeError, match="one node type"):
        jf.JacobiConv(4, 2)((X, X), EDGES)


@pytest.mark.parametrize("weight_needs_grad", [False, True])
@pytest.mark.parametrize("x_needs_grad", [False, True])
@pytest.mark.parametrize("channels", [4, 5000])
@pytest.mark.parametrize(
    "create_layer",
    [
        lambda channels: pyg.SGConv(channels, 2),
        lambda channels: pyg.SGConv(channels, 2, K=2, cached=True),
        lambda channels: pyg.SSGConv(channels, 2, 0.1, K=2),
        lambda channels: pyg.APPNP(2, 0.1),
        lambda channels: pyg.LGConv(),
    ],
)
def test_in_place_updates_before_backward(create_layer, channels, x_needs_grad, weight_needs_grad):
    edges = oracle.random_edges(N, E, symmetric=True)
    edges = edges[:, edges[0] != edges[1]]

    def compute_gradients(layer):
        torch.manual_seed(0)
        x, weight = torch.randn(N, channels).double(), torch.rand(edges.shape[1]).double()
        scale = torch.ones((), dtype=torch.float64, requires_grad=True)
        inputs = [scale, *layer.parameters(), *[weight.requires_grad_()] * weight_needs_grad]
        hidden, loss = x * scale if x_needs_grad else x, 0
        for _ in range(2):
            out = layer(hidden, edges, weight if weight_needs_grad else None)
            hidden.add_(1)
            loss = loss + (out.mul_(2) * scale).square().sum()
        return torch.autograd.grad(loss, inputs)

    expected = create_layer(channels).double()
    actual = jf.accelerate(copy.deepcopy(expected))
    assert_close(compute_gradients(actual), compute_gradients(expected))


def test_gradient_after_numpy_write():
    x, expected = torch.randn(N, 5000).double(), pyg.SGConv(5000, 2).double()
    actual = jf.accelerate(copy.deepcopy(expected))
    for _ in range(2):
        assert_close(
            *(
                torch.autograd.grad(layer(x, EDGES).square().sum(), layer.lin.weight)
                for layer in (actual, expected)
            )
        )
        x.numpy()[:] += 1


@pytest.mark.parametrize("name", LAYERS)
def test_edge_weight_column(name):
    layer, column = LAYERS[name]().double(), WEIGHT[:, None].clone().requires_grad_()
    expected = layer(X, EDGES, column[:, 0])
    assert_close(layer(X, layer.prepare(EDGES, column, N)), expected)
    assert_close(actual := layer(X, EDGES, column), expected)
    assert_close(*(torch.autograd.grad(out.sum(), column) for out in (actual, expected)))


@pytest.mark.parametrize("name", [*LAYERS, "cached"])
@pytest.mark.parametrize("size", [(5, 5), (5, None)])
def test_edge_index_size_below_node_count(name, size):
    layer = jf.APPNP(3, 0.1, cached=True) if name == "cached" else LAYERS[name]().double()
    edge_index, expected = (
        EdgeIndex(EDGES % 5, sparse_size=size),
        copy.deepcopy(layer)(X, EDGES % 5),
    )
    assert_close(layer(X, edge_index), expected)
    assert_close(layer(X, layer.prepare(edge_index, num_nodes=N)), expected)


@pytest.mark.parametrize("options", [{}, {"cached": True}, {"normalize": False}], ids=str)
@pytest.mark.parametrize("form", ["edges", "coo", "csr", "csc", "graph"])
def test_appnp_dropout_is_unbiased(form, options):
    nodes = torch.arange(20_000)
    edges = torch.stack([nodes, nodes.roll(1)])
    layer = jf.APPNP(6, 0.1, dropout=0.2, **options)
    if form == "graph":
        edges = layer.prepare(edges)
    elif form != "edges":
        matrix = torch.sparse_coo_tensor(edges, torch.ones(len(nodes)))
        edges = matrix.to_sparse(layout=getattr(torch, f"sparse_{form}"))
    out = layer(torch.ones(len(nodes), 1), edges)
    assert out.mean().item() == pytest.approx(1, abs=0.03)
    assert out.std() > 0.3
