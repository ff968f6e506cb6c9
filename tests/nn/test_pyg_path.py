"""The fallback to PyG's message passing, `accelerate`, and the explainers."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import prune
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.graphmask_explainer import explain_message
from torch_geometric.utils import add_self_loops, remove_self_loops

import jacobiconv_fast as jf
from tests import oracle

N = 12
EDGES = oracle.random_edges(N, 40)
X = torch.randn(N, 4, dtype=torch.float64)
ARGUMENTS = {
    "APPNP": (3, 0.2),
    "SGConv": (4, 3, 2),
    "SSGConv": (4, 3, 0.2, 2),
    "TAGConv": (4, 3),
    "ChebConv": (4, 3, 3),
    "LGConv": (),
}
parametrize_layers = pytest.mark.parametrize("name", ARGUMENTS)


def make_layer_pair(name, **options):
    pyg_layer = getattr(pyg, name)(*ARGUMENTS[name], **options).double()
    jf_layer = getattr(jf, name)(*ARGUMENTS[name], **options).double()
    jf_layer.load_state_dict(pyg_layer.state_dict())
    return jf_layer, pyg_layer


def call_with_seed(layer, *inputs):
    torch.manual_seed(1)
    return layer(*inputs)


@parametrize_layers
@pytest.mark.parametrize("aggr", ["mean", "max", pyg.SoftmaxAggregation()], ids=str)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_non_default_aggregation(takes_path, name, aggr, flow):
    jf_layer, pyg_layer = make_layer_pair(name, aggr=aggr, flow=flow)
    weight = torch.rand(40).double()
    with takes_path("messages"):
        assert_close(jf_layer(X, EDGES, weight), pyg_layer(X, EDGES, weight))
        assert_close(jf_layer(X, jf_layer.prepare(EDGES, weight, N)), pyg_layer(X, EDGES, weight))


@parametrize_layers
@pytest.mark.parametrize("stage", ["propagate", "message", "aggregate"])
def test_hook_forces_fallback_until_removed(takes_path, name, stage):
    jf_layer, pyg_layer = make_layer_pair(name)
    unhooked_output = pyg_layer(X, EDGES)
    handles = [
        getattr(layer, f"register_{stage}_forward_hook")(lambda layer, inputs, out: out.tanh())
        for layer in (jf_layer, pyg_layer)
    ]
    assert_close(jf_layer(X, EDGES), pyg_layer(X, EDGES))
    handles[0].remove()
    with takes_path("fused"):
        assert_close(jf_layer(X, EDGES), unhooked_output)


def test_fallback_keeps_self_loops_of_prepared_matrix():
    jf_layer, pyg_layer = make_layer_pair("APPNP")
    jf_layer.register_message_forward_pre_hook(lambda layer, inputs: None)
    matrix = torch.rand(N, N).double().to_sparse_csr()
    assert_close(jf_layer(X, jf_layer.prepare(matrix)), pyg_layer(X, matrix))


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: jf.JacobiProp(4, K=3),
        lambda: jf.GPRProp(3, 0.1),
        lambda: jf.BernProp(3),
        lambda: jf.ChebIIProp(3, Init=True),
    ],
)
def test_hook_on_non_pyg_layer(takes_path, create_layer):
    layer, calls = create_layer().double(), []
    fused = layer(X, EDGES)
    layer.register_message_forward_hook(lambda layer, inputs, out: calls.append(out))
    with takes_path("messages"):
        assert_close(layer(X, EDGES), fused)
    assert len(calls) == 3


class TanhUpdateMixin:
    def update(self, inputs):
        return inputs.tanh()


class FusedTanhAPPNP(TanhUpdateMixin, jf.APPNP):
    pass


class PygTanhAPPNP(TanhUpdateMixin, pyg.APPNP):
    pass


class UnmodifiedSubclass(jf.APPNP):
    pass


def test_subclass_method_override(takes_path):
    assert_close(FusedTanhAPPNP(3, 0.2)(X, EDGES), PygTanhAPPNP(3, 0.2)(X, EDGES))
    with takes_path("fused"):
        UnmodifiedSubclass(3, 0.2)(X, EDGES)


def test_instance_method_override():
    jf_layer, pyg_layer = make_layer_pair("LGConv")
    jf_layer.update = pyg_layer.update = lambda inputs: inputs.tanh()
    assert_close(jf_layer(X, EDGES), pyg_layer(X, EDGES))


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("modes", [(True, False, True), (False, True, False)])
def test_edge_dropout_in_training(takes_path, cached, modes):
    jf_layer, pyg_layer = make_layer_pair("APPNP", dropout=0.5, cached=cached)
    for seed, training in enumerate(modes):
        edges = oracle.random_edges(N, 40, seed)
        # With a hook the masks are PyG's. tests/ops/test_pagerank.py checks those of the kernel.
        hook = jf_layer.register_propagate_forward_hook(lambda *_: None)
        if not training:
            hook.remove()
        with hook, takes_path("messages" if training else "fused"):
            actual = call_with_seed(jf_layer.train(training), X, edges)
        if not training:
            assert_close(actual, pyg_layer.eval()(X, edges))
            continue
        # PyG's layer drops cumulatively, so the expected value takes one call per step.
        pyg_layer.K, pyg_layer.alpha, expected = 1, 0.0, X
        torch.manual_seed(1)
        for _ in range(jf_layer.K):
            expected = (1 - jf_layer.alpha) * pyg_layer.train()(
                expected, edges
            ) + jf_layer.alpha * X
        pyg_layer.K, pyg_layer.alpha = jf_layer.K, jf_layer.alpha
        assert_close(actual, expected)


@pytest.mark.parametrize(
    "inputs",
    [
        ((X, X[:5]), torch.stack([EDGES[0], EDGES[1] % 5])),
        (X, torch.rand(5, N).double().to_sparse_csr()),
        (X * 1j, EDGES),
        (X.long(), EDGES),
    ],
    ids=["pair", "rectangular", "complex", "integer"],
)
def test_unsupported_signals_fall_back_to_pyg(inputs):
    assert_close(*(layer(*inputs) for layer in make_layer_pair("LGConv", normalize=False)))


def test_non_default_node_dim():
    x = torch.randn(N, 2, 4).double()
    assert_close(
        *(layer(x, EDGES) for layer in make_layer_pair("APPNP", normalize=False, node_dim=0))
    )


@pytest.mark.parametrize("name", ["SGConv", "SSGConv", "TAGConv", "ChebConv"])
def test_linear_hooks_match_pyg(takes_path, name):
    jf_layer, pyg_layer = make_layer_pair(name)
    for layer in (jf_layer, pyg_layer):
        lin = layer.lin if hasattr(layer, "lin") else layer.lins[0]
        prune.l1_unstructured(lin, "weight", 0.5)
        lin.weight_orig.data.mul_(2)
        lin.register_forward_hook(lambda lin, inputs, out: out + inputs[0].square().sum())
    with takes_path("fused"):
        actual = jf_layer(X, EDGES)
    assert_close(actual, pyg_layer(X, EDGES))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = [pyg.ChebConv(4, 8, 3), pyg.TAGConv(8, 6), pyg.SGConv(6, 6, 2), pyg.LGConv()]
        self.layers = torch.nn.ModuleList([*layers, pyg.SSGConv(6, 3, 0.1, 3)])
        self.last = pyg.APPNP(5, 0.1, cached=True)

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = torch.dropout(layer(x, edge_index).tanh(), 0.2, self.training)
        return self.last(x, edge_index)


def test_accelerate_preserves_loss_curve(takes_path):
    def train(transform):
        torch.manual_seed(0)
        model, losses = Model().double(), []
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        assert transform(model) is model
        for _ in range(40):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(X, EDGES), torch.arange(N) % 3)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    with takes_path("fused"):
        losses = train(jf.accelerate)
    assert losses == pytest.approx(train(lambda model: model), rel=1e-8)
    assert losses[-1] < losses[0]


def test_accelerate_changes_only_class(takes_path):
    model, hook_calls = Model().double().eval(), []
    model.other = PygTanhAPPNP(3, 0.2)
    model.layers[0].register_forward_hook(lambda *_: hook_calls.append(1))
    expected, parameters = model(X, EDGES), list(model.parameters())
    jf.accelerate(model)
    with pytest.warns(UserWarning, match="swapped no layer"):
        jf.accelerate(model)
    assert [type(layer) for layer in model.layers[:2]] == [jf.ChebConv, jf.TAGConv]
    assert type(model.other) is PygTanhAPPNP
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert not any(module.training for module in model.layers)
    with takes_path("fused"):
        assert_close(model(X, EDGES), expected)
        assert_close(model.last(X, EDGES[:, :3]), jf.APPNP(5, 0.1)(X, EDGES))  # PyG's cache
    assert len(hook_calls) == 2


@parametrize_layers
def test_accelerate_single_layer(takes_path, name):
    pyg_layer = make_layer_pair(name)[1]
    jf_layer = pickle.loads(pickle.dumps(jf.accelerate(copy.deepcopy(pyg_layer))))
    with takes_path("fused"):
        actual = jf_layer(X, EDGES)
    assert_close(actual, pyg_layer(X, EDGES))


def compute_edge_mask(model, edge_index):
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(model, GNNExplainer(epochs=8), "model", config, edge_mask_type="object")
    torch.manual_seed(0)
    return explainer(X, edge_index, index=3).edge_mask


@parametrize_layers
@pytest.mark.parametrize("loops", ["some", "all"])
def test_gnn_explainer_masks_match_pyg(takes_path, name, loops):
    pyg_layer = make_layer_pair(name)[1]
    jf_layer, edges = make_layer_pair(name)[0], EDGES
    jf_layer.load_state_dict(pyg_layer.state_dict())
    if loops == "all":
        edges = add_self_loops(remove_self_loops(EDGES)[0], num_nodes=N)[0].flip(1)
    with takes_path("fused") if loops == "some" else torch.enable_grad():
        mask = compute_edge_mask(jf_layer, edges)
    assert mask.any()
    assert_close(mask, compute_edge_mask(pyg_layer, edges))
    assert_close(jf_layer(X, edges), pyg_layer(X, edges))


def test_explainer_with_custom_messages(takes_path):
    layers = make_layer_pair("TAGConv")
    for layer in layers:  # Patch each layer as `GraphMaskExplainer` does.
        layer.explain_message = explain_message.__get__(layer)
        layer.explain, layer.message_scale = True, torch.linspace(0, 1, 40).double()
        layer.message_replacement = None
    with takes_path("messages"):
        assert_close(*(layer(X, EDGES) for layer in layers))


def test_gnn_explainer_selects_incoming_edges(takes_path):
    with takes_path("fused"):
        mask = compute_edge_mask(jf.JacobiConv(4, 1, K=1).double(), EDGES)
    assert torch.equal(mask > 0, EDGES[1] == 3)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"the layer's prepare\(\)", lambda: jf.APPNP(2, 0.1)(X, jf.Graph(EDGES))),
        (r"the layer's prepare\(\)", lambda: jf.APPNP(2, 0.1, aggr="max")(X, jf.Graph(EDGES))),
        (r"the layer's prepare\(\)", lambda: jf.ChebConv(4, 2, 2, None)(X, jf.Graph(EDGES))),
        ("x has 4 features, but in_channels is 5", lambda: jf.TAGConv(5, 2)(X, EDGES)),
        ("x has 4 features, but in_channels is 5", lambda: jf.SGConv(5, 9)(X, EDGES)),
        ("batch must give", lambda: jf.ChebConv(4, 2, 2)(X, EDGES, lambda_max=torch.ones(3))),
        ("K must be from 0", lambda: jf.APPNP(10**9, 0.1)(X, EDGES)),
        ("x must have shape", lambda: jf.APPNP(2, 0.1, cached=True)(X[:, 0], EDGES)),
    ],
)
def test_invalid_input(message, call):
    with pytest.raises(ValueError, match=message):
        call()
