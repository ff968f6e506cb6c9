"""`GCNConv`, `GCN2Conv`, `MixHopConv` and `ARMAConv` against the installed PyG."""

import copy
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import prune
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn.conv import arma_conv

import jacobiconv_fast as jf
from jacobiconv_fast.ops.linear import apply_dropout
from tests import oracle
from tests.launches import record_cpu_launches
from tests.nn.comparison import (
    EDGE_LISTS,
    FLOWS,
    SparseTensor,
    assert_matches_pyg,
    compute_results,
    draw_graph,
    make_layer_pair,
)

FLAG, WIDTH = st.booleans(), st.integers(1, 7)
LINEAR = {"in_channels": WIDTH, "out_channels": st.integers(1, 3), "bias": FLAG}
OPTIONS = {
    "GCNConv": {
        **LINEAR,
        "improved": FLAG,
        "cached": FLAG,
        "normalize": FLAG,
        "add_self_loops": st.sampled_from([None, False]),
    },
    "GCN2Conv": {
        "channels": WIDTH,
        "alpha": st.sampled_from([0.0, 0.1, 0.7, 1.0]),
        "theta": st.just(0.5),
        "layer": st.integers(1, 3),
        **dict.fromkeys(["shared_weights", "cached", "add_self_loops", "normalize"], FLAG),
    },
    "MixHopConv": {
        **LINEAR,
        "powers": st.sampled_from([None, [1], [3, 1], [0, 2, 2], [0, 2, -1]]),
        "add_self_loops": FLAG,
    },
    "ARMAConv": {
        **LINEAR,
        "num_stacks": st.integers(1, 3),
        "num_layers": st.integers(1, 3),
        "shared_weights": FLAG,
        "act": st.sampled_from([None, torch.nn.ReLU(inplace=True), lambda x: x.softmax(-3)]),
        "dropout": st.sampled_from([0.0, 0.5]),
    },
}
VARIANTS = {
    "GCNConv": ("GCNConv", {"in_channels": 4, "out_channels": 3}),
    "improved": ("GCNConv", {"in_channels": 4, "out_channels": 6, "improved": True}),
    "GCN2Conv": ("GCN2Conv", {"channels": 4, "alpha": 0.2, "theta": 0.5, "layer": 2}),
    "MixHopConv": ("MixHopConv", {"in_channels": 4, "out_channels": 3}),
    "narrow MixHopConv": ("MixHopConv", {"in_channels": 4, "out_channels": 1}),
    "ARMAConv": (
        "ARMAConv",
        {"in_channels": 4, "out_channels": 3, "num_stacks": 2, "num_layers": 2},
    ),
}
parametrize_variants = pytest.mark.parametrize("variant", VARIANTS)

N = 12
EDGES, OTHER_EDGES = oracle.random_edges(N, 40), oracle.random_edges(N, 40, seed=1)
X = torch.arange(N * 4).double().sin().view(N, 4)
WEIGHT = torch.arange(40).double().cos() + 1.5


def make_variant(variant, **options):
    name, arguments = VARIANTS[variant]
    return make_layer_pair(name, **arguments | options)


# PyG generates a class's `propagate` from its first instance, which must use the default `aggr`.
_ = [make_variant(variant) for variant in VARIANTS]


def list_signals(layer, x):
    return (x, x.cos()) if isinstance(layer, pyg.GCN2Conv) else (x,)


def run_layer(layer, x, *graph):
    torch.manual_seed(1)
    return layer(*list_signals(layer, x), *graph)


@pytest.fixture(scope="module", autouse=True)
def share_dropout_masks():
    """PyG's `ARMAConv` draws the drop-in's masks, so that results with dropout are comparable."""
    functional = SimpleNamespace(dropout=lambda x, p, training: apply_dropout(x, p * training))
    with mock.patch.object(arma_conv, "F", functional):
        yield


def run_with_gradients(layer, *graph, x=X, weight=None):
    x = x.clone().requires_grad_()
    return compute_results(layer, run_layer(layer, x, *graph), x, weight)


@pytest.mark.parametrize("name", OPTIONS)
@settings(max_examples=80)
@given(data=st.data(), graph=draw_graph(), flow=FLOWS, is_batched=FLAG)
def test_edge_lists(takes_path, name, data, graph, flow, is_batched):
    options = data.draw(st.fixed_dictionaries(OPTIONS[name]))
    convert = EDGE_LISTS[data.draw(st.sampled_from(list(EDGE_LISTS)))]
    jf_layer, pyg_layer = make_layer_pair(name, flow=flow, **options)
    edge_index, weight, node_count = graph
    batch = (2,) if is_batched and name != "GCN2Conv" else ()
    x = torch.randn(*batch, node_count, options.get("in_channels") or options["channels"]).double()
    with takes_path("fused"):
        actual = run_with_gradients(jf_layer, *convert(jf_layer, *graph), x=x, weight=weight)
    assert_matches_pyg(
        actual, run_with_gradients(pyg_layer, edge_index, weight, x=x, weight=weight)
    )


@pytest.mark.parametrize("name", ["GCNConv", "GCN2Conv", "MixHopConv"])
@settings(max_examples=40)
@given(data=st.data(), graph=draw_graph(), layout=st.sampled_from(["coo", "csr", "csc", "Graph"]))
def test_sparse_matrices(takes_path, name, data, graph, layout):
    options = data.draw(st.fixed_dictionaries(OPTIONS[name]))
    jf_layer, pyg_layer = make_layer_pair(name, **options)
    edge_index, weight, node_count = graph
    weight = torch.ones(edge_index.shape[1]).double() if weight is None else weight
    x = torch.randn(node_count, options.get("in_channels") or options["channels"]).double()

    def build_matrix(layout):
        coo = torch.sparse_coo_tensor(edge_index.flip(0), weight, (node_count,) * 2).coalesce()
        return jf_layer.prepare(coo) if layout == "Graph" else getattr(coo, f"to_sparse_{layout}")()

    with takes_path("fused"):
        actual = run_with_gradients(jf_layer, build_matrix(layout), x=x, weight=weight)
    assert_matches_pyg(
        actual, run_with_gradients(pyg_layer, build_matrix("csr"), x=x, weight=weight)
    )


@pytest.mark.parametrize("has_values", [False, True])
def test_improved_sets_the_diagonal_of_a_sparse_tensor(has_values):
    jf_layer, pyg_layer = make_variant("improved")
    matrix = torch.rand(N, N).double() if has_values else (torch.rand(N, N) < 0.3).double()
    expected = matrix.clone().fill_diagonal_(2).T.to_sparse()
    actual = jf_layer(X, SparseTensor(matrix, has_values))
    assert_close(actual, pyg_layer(X, expected.indices(), expected.values()))


def test_arma_takes_a_sparse_matrix_only_when_prepared():
    jf_layer, pyg_layer = make_variant("ARMAConv")
    matrix = torch.sparse_coo_tensor(EDGES.flip(0), WEIGHT, (N, N)).to_sparse_csr()
    for layer in (jf_layer, pyg_layer):
        with pytest.raises(RuntimeError):
            layer(X, matrix)
    assert_close(jf_layer(X, jf_layer.prepare(matrix)), pyg_layer(X, EDGES, WEIGHT))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("in_channels", [4, -1])
def test_sparse_features(takes_path, layout, in_channels):
    jf_layer, pyg_layer = jf.GCNConv(in_channels, 6).double(), pyg.GCNConv(4, 6).double()
    with takes_path("fused"):
        actual = compute_results(jf_layer, jf_layer(X.relu().to_sparse(layout=layout), EDGES))
    pyg_layer.load_state_dict(jf_layer.state_dict())
    assert_matches_pyg(actual, compute_results(pyg_layer, pyg_layer(X.relu(), EDGES)))


@pytest.mark.parametrize("variant", ["GCNConv", "MixHopConv", "ARMAConv"])
def test_lazy_sizes(variant):
    name, arguments = VARIANTS[variant]
    jf_layer, pyg_layer = (
        getattr(jf, name)(**arguments | {"in_channels": -1}),
        make_variant(variant)[1],
    )
    first = jf_layer.double()(X, EDGES)
    pyg_layer.load_state_dict(jf_layer.state_dict())
    assert_matches_pyg([first, jf_layer(X, EDGES)], [pyg_layer(X, EDGES)] * 2)


@pytest.mark.parametrize("variant", ["GCNConv", "improved", "GCN2Conv"])
def test_cache_keeps_the_first_graph_until_reset(variant):
    jf_layer, pyg_layer = layers = make_variant(variant, cached=True)
    for seed in range(5):
        edges = oracle.random_edges(N, 40, seed)
        assert_matches_pyg(*([run_layer(layer, X, edges, WEIGHT)] for layer in layers))
        assert_close(jf_layer._cached_edge_index, pyg_layer._cached_edge_index)
        for layer in layers:
            layer.cached = seed < 3  # PyG reads a filled cache whatever this says.
            if seed == 1:
                torch.manual_seed(0)
                layer.reset_parameters()


@pytest.mark.parametrize("shape", [(), (4,)])
@pytest.mark.parametrize("shared_weights", [False, True])
def test_gcn2_with_tensor_alpha_and_longer_x_0(shape, shared_weights):
    alpha, x_0 = (torch.rand(size).double().requires_grad_() for size in (shape, (N + 3, 4)))
    layers = make_variant("GCN2Conv", alpha=alpha, shared_weights=shared_weights)
    assert_matches_pyg(
        *(compute_results(layer, layer(X, x_0, EDGES), alpha, x_0) for layer in layers)
    )


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (jf.GCNConv(40, 3), 3),
        (jf.GCNConv(3, 40), 3),
        (jf.MixHopConv(40, 3), 9),
        (jf.MixHopConv(3, 40), 3),
        (jf.ARMAConv(40, 3, num_stacks=2), 6),
        (jf.ARMAConv(3, 40), 3),
    ],
    ids=str,
)
def test_one_launch_on_the_narrower_side(layer, expected):
    with record_cpu_launches() as shapes:
        layer(torch.randn(N, layer.in_channels), EDGES)
    assert [shape[-1] for shape in shapes] == [expected]


@parametrize_variants
@pytest.mark.parametrize("cause", ["aggr", "hook"])
def test_pyg_path(takes_path, variant, cause):
    jf_layer, pyg_layer = layers = make_variant(variant, aggr="max" if cause == "aggr" else "add")
    for layer in layers if cause == "hook" else ():
        layer.register_message_forward_hook(lambda layer, inputs, out: out.tanh())
    for weight in (None, WEIGHT):
        expected = run_layer(pyg_layer, X, EDGES, weight)
        with takes_path("messages"):
            assert_close(run_layer(jf_layer, X, EDGES, weight), expected)
            assert_close(run_layer(jf_layer, X, jf_layer.prepare(EDGES, weight, N)), expected)


@pytest.mark.parametrize("variant", ["improved", "narrow MixHopConv"])
def test_hooks_on_linear_layers(takes_path, variant):
    jf_layer, pyg_layer = layers = make_variant(variant)
    for layer in layers:
        for lin in [layer.lin] if hasattr(layer, "lin") else layer.lins:
            prune.l1_unstructured(lin, "weight", 0.5)
            lin.register_forward_hook(lambda lin, inputs, out: out + inputs[0].square().sum())
    with takes_path("fused"):
        actual = jf_layer(X, EDGES)
    assert_close(actual, pyg_layer(X, EDGES))


class Wrapper(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index, edge_weight=None):
        return self.layer(*list_signals(self.layer, x), edge_index, edge_weight)


@parametrize_variants
def test_explainer_masks(takes_path, variant):
    def explain(layer):
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(Wrapper(layer), GNNExplainer(4), "model", config, None, "object")
        torch.manual_seed(0)
        return explainer(X, EDGES, edge_weight=WEIGHT, index=3).edge_mask

    jf_layer, pyg_layer = make_variant(variant)
    with takes_path("fused"):
        mask = explain(jf_layer)
    assert mask.any()
    assert_close(mask, explain(pyg_layer))


@parametrize_variants
def test_each_backend(target, variant):
    jf_layer, pyg_layer = make_variant(variant)
    x, edges, weight = (tensor.to(target.device) for tensor in (X, EDGES, WEIGHT))
    actual = run_with_gradients(jf_layer.to(target.device), edges, weight, x=x)
    assert_matches_pyg(
        [value.cpu() for value in actual], run_with_gradients(pyg_layer, EDGES, WEIGHT)
    )


@parametrize_variants
def test_second_order_gradients(variant):
    def differentiate_twice(layer):
        x = X.clone().requires_grad_()
        loss = run_layer(layer, x, EDGES, WEIGHT).square().sum()
        return compute_results(layer, torch.autograd.grad(loss, x, create_graph=True)[0], x)

    assert_matches_pyg(*map(differentiate_twice, make_variant(variant)))


@parametrize_variants
def test_func_transforms(variant):
    def transform(layer):
        function = torch.func.grad(lambda x: Wrapper(layer)(x, EDGES, WEIGHT).square().sum())
        tangent = torch.func.jvp(lambda x: Wrapper(layer)(x, EDGES, WEIGHT), (X,), (X.cos(),))[1]
        return torch.func.vmap(function)(torch.stack([X, X.exp()])), tangent

    assert_matches_pyg(*map(transform, make_variant(variant)))


@parametrize_variants
def test_compile_and_export(variant):
    jf_layer, pyg_layer = map(Wrapper, make_variant(variant))
    torch.compiler.reset()
    compiled = torch.compile(jf_layer, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(jf_layer, (X, EDGES, WEIGHT)).module()
    expected = run_with_gradients(pyg_layer, OTHER_EDGES, WEIGHT)
    for module in (compiled, exported):
        assert_matches_pyg(run_with_gradients(module, OTHER_EDGES, WEIGHT), expected)
    assert_matches_pyg(
        run_with_gradients(compiled, jf_layer.layer.prepare(OTHER_EDGES, WEIGHT, N)), expected
    )


def test_compile_fills_the_cache():
    jf_layer, pyg_layer = make_variant("improved", cached=True)
    torch.compiler.reset()
    compiled = torch.compile(jf_layer, fullgraph=True, backend="aot_eager")
    for edges in (EDGES, OTHER_EDGES):
        assert_close(compiled(X, edges, WEIGHT), pyg_layer(X, edges, WEIGHT))


@parametrize_variants
def test_autocast(variant):
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (run_layer(m.float(), X.float(), EDGES) for m in make_variant(variant))
    assert actual.dtype == expected.dtype
    oracle.assert_close(actual, expected, 0.02)


@parametrize_variants
def test_inputs_and_results_may_be_overwritten(variant):
    def run_and_overwrite(layer):
        edges, weight = EDGES.clone(), WEIGHT.clone()
        run_layer(layer, X, edges, weight)
        edges.numpy()[0, :5], weight.numpy()[5:9] = 0, 7
        return compute_results(layer, run_layer(layer, X, edges, weight).mul_(2))

    assert_matches_pyg(*map(run_and_overwrite, make_variant(variant)))


def test_improved_rejects_a_graph_with_changed_weights():
    layer, weight = make_variant("improved")[0], WEIGHT.clone().requires_grad_()
    graph = layer.prepare(EDGES, weight, N)
    layer(X, graph)
    weight.data[0] = 9
    with pytest.raises(ValueError, match="edge_weight has changed"):
        layer(X, graph)


@parametrize_variants
def test_accelerate_and_pickle(takes_path, variant):
    options = {"cached": True} if VARIANTS[variant][0].startswith("GCN") else {}
    pyg_layer = make_variant(variant, **options)[1]
    expected = run_layer(pyg_layer, X, EDGES, WEIGHT)
    jf_layer = jf.accelerate(copy.deepcopy(pyg_layer))
    for _ in range(2):
        with takes_path("fused"):
            assert_close(run_layer(jf_layer, X, EDGES, WEIGHT), expected)
        jf_layer = pickle.loads(pickle.dumps(jf_layer))


@parametrize_variants
def test_meta_device(variant):
    jf_layer, pyg_layer = make_variant(
        variant, **{"add_self_loops": False} if variant != "ARMAConv" else {}
    )
    out = run_layer(jf_layer.to("meta"), X.to("meta"), EDGES.to("meta"))
    assert (out.shape, out.is_meta) == (run_layer(pyg_layer, X, EDGES).shape, True)


@parametrize_variants
def test_invalid_input(variant):
    layer = make_variant(variant)[0]
    with pytest.raises(ValueError, match="x has 3 features, but in_channels is 4"):
        run_layer(layer, X[:, :3], EDGES)
    with pytest.raises(ValueError, match=r"the layer's prepare\(\)"):
        run_layer(layer, X, jf.Graph(EDGES, WEIGHT, N, normalization="rw"))
    with pytest.raises(IndexError):
        run_layer(layer, X[:5], EDGES, WEIGHT)
