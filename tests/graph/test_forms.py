"""Column normalisation, flow, transposes, `@` and bipartite graphs."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import jacobiconv_fast as jf
from jacobiconv_fast.backends.cpu.layout import Layout
from tests import oracle
from tests.graph.forms import (
    BASIS,
    EDGES,
    LAYERS,
    NORMALIZATIONS,
    WEIGHT,
    C,
    K,
    N,
    X,
    filter_actual,
    filter_expected,
    normalize,
    run_layer_expected,
    to_adjacency,
)

PAIRS, SIZE = torch.tensor([[0, 0, 1, 2, 2], [0, 3, 1, 1, 2]]), (3, 4)
UNDIRECTED = torch.cat([EDGES, EDGES.flip(0)], 1)
each_normalization = pytest.mark.parametrize("normalization", NORMALIZATIONS)
each_weight = pytest.mark.parametrize("weight", [None, WEIGHT], ids=["unweighted", "weighted"])


def to_bipartite_adjacency(weight):
    adjacency = to_adjacency(PAIRS + torch.tensor([[0], [SIZE[0]]]), weight)
    return adjacency + adjacency.T


@each_weight
@pytest.mark.parametrize("normalization", ["sym", "col"])
def test_transpose_and_product_on_each_backend(target, normalization, weight):
    graph = jf.Graph(EDGES, weight, N, normalization=normalization).to(target.device)
    matrix = normalize(to_adjacency(EDGES, weight), normalization).T
    rebuilt = copy.deepcopy(graph.t())  # It is prepared from the edges, and shares nothing.
    oracle.assert_close(rebuilt @ X.to(target.device), matrix @ X)
    oracle.assert_same_function(
        lambda x: filter_actual(graph @ x, graph.t()),
        lambda x: filter_expected(matrix.T @ x, matrix),
        {"x": X},
        target.device,
    )


@each_weight
@each_normalization
def test_function_keywords(normalization, weight):
    matrix = normalize(to_adjacency(EDGES, weight), normalization)
    keywords = {"edge_weight": weight, "normalization": normalization}
    terms = oracle.jacobi_terms(X, matrix, K, 0.5, 1.5)
    assert_close(filter_actual(X, EDGES, **keywords), filter_expected(X, matrix))
    assert_close(jf.poly_stack(X, EDGES, K, BASIS, **keywords), terms)
    total = jf.poly_sum(X[:, None].expand(N, K + 1, C), EDGES, BASIS, **keywords)
    assert_close(total, terms.sum(1))


def test_only_a_left_product_is_defined():
    graph = jf.Graph(EDGES, num_nodes=N)
    assert_close(torch.matmul(graph, X), normalize(to_adjacency(), "sym") @ X)
    with pytest.raises(TypeError, match="unsupported operand"):
        X.T @ graph


def test_compiled_products_keep_their_operand_order():
    graph, square = jf.Graph(EDGES, num_nodes=N, normalization="rw"), torch.randn(N, N)
    assert_close(torch.compile(lambda x: graph @ x, backend="eager")(square), graph @ square)
    whole = torch.compile(lambda x: torch.matmul(graph, x), backend="eager", fullgraph=True)
    assert_close(whole(square), graph @ square)
    with pytest.raises(TypeError, match="unsupported operand"):
        torch.compile(lambda x: x @ graph, backend="eager")(square)


def test_nonzero_columns_sum_to_one():
    sums = (jf.Graph(EDGES, WEIGHT, N, normalization="col") @ torch.eye(N)).sum(0)
    assert_close(sums, torch.tensor([1.0, 1, 1, 1, 1, 0, 0]))


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("name", LAYERS)
@each_normalization
def test_layer_keywords(name, normalization, flow):
    layer, adjacency = (
        LAYERS[name](normalization=normalization, flow=flow),
        to_adjacency(weight=WEIGHT),
    )
    matrix = normalize(adjacency if flow == "source_to_target" else adjacency.T, normalization)
    expected, graph = run_layer_expected(layer, X, matrix), layer.prepare(EDGES, WEIGHT, N)
    for _ in range(2):
        for arguments in ((EDGES, WEIGHT), (graph,), (adjacency,), (adjacency.to_sparse(),)):
            assert_close(layer(X, *arguments), expected)
        assert_close(layer(X, graph.t()), run_layer_expected(layer, X, matrix.T))
        getattr(layer, "prop", layer).register_message_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    "layer", [jf.GPRProp(K, 0.1), jf.BernProp(K), jf.ChebIIProp(K, True)], ids=str
)
def test_transpose_is_the_adjoint_in_other_layers(layer):
    graph, identity = layer.prepare(EDGES, num_nodes=N), torch.eye(N)
    assert_close(layer(identity, graph.t()), layer(identity, graph).T)


def test_transpose_keeps_the_layers_rule_for_source_only_nodes():
    layer, identity = jf.GPRProp(K, 0.1), torch.eye(N)
    weight = torch.tensor([1.0, 1, 0])  # Node 0 has a loop of weight zero, and only sends.
    edges = torch.tensor([[0, 1, 0], [1, 2, 0]])
    graph = jf.Graph(edges, weight, N, add_self_loops=True)
    assert_close(layer(identity, graph.t()), layer(identity, edges, weight).T)


@pytest.mark.parametrize(
    "setting", [{"normalization": "col"}, {"flow": "target_to_source"}], ids=str
)
def test_cached_plan_sees_changed_attribute(setting):
    layer = LAYERS["JacobiProp"]()
    graph = layer.prepare(EDGES, num_nodes=N)
    for _ in range(3):
        layer(X, graph)
    vars(layer).update(setting)
    with pytest.raises(ValueError, match="prepared as"):
        layer(X, graph)


@pytest.mark.parametrize("edges", [EDGES, UNDIRECTED], ids=["directed", "undirected"])
@each_normalization
def test_transpose_shares_layouts(edges, normalization):
    graph, x = jf.Graph(edges, num_nodes=N, normalization=normalization), X.clone().requires_grad_()
    (graph @ x).sum().backward()
    with mock.patch.object(Layout, "replace_arrays") as build_layout:
        for view in (graph.t(), graph.t().t()):
            (view @ x).sum().backward()
    build_layout.assert_not_called()
    assert torch.equal(graph.t().t() @ X, graph @ X)


def test_transpose_makes_no_reference_cycle():
    graph = jf.Graph(EDGES)
    references = [weakref.ref(each.matrix) for each in (graph, graph.t(), graph.t().t())]
    gc.disable()
    try:
        del graph
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


@each_weight
@each_normalization
def test_transpose_survives_pickling(normalization, weight):
    layer = LAYERS["JacobiProp"](normalization=normalization)
    graph = pickle.loads(pickle.dumps(layer.prepare(EDGES, weight, N).t()))
    matrix = normalize(to_adjacency(EDGES, weight), normalization)
    assert_close(layer(X, graph), run_layer_expected(layer, X, matrix.T))
    assert_close(graph.t() @ X, matrix @ X)
    assert layer.to("meta")(X.to("meta"), graph.to("meta")).shape == X.shape


def test_edge_mask_follows_the_transpose_of_a_symmetric_graph():
    from torch_geometric.explain.algorithm.utils import set_masks

    layer, mask = LAYERS["JacobiProp"](), torch.rand(UNDIRECTED.shape[1]).double()
    graph, scale = layer.prepare(UNDIRECTED, num_nodes=N), to_adjacency(UNDIRECTED).sum(1).clamp(1)
    set_masks(layer, mask, UNDIRECTED, apply_sigmoid=False)
    matrix = to_adjacency(UNDIRECTED, mask) / scale.outer(scale).sqrt()
    assert_close(layer(X, graph.t()), run_layer_expected(layer, X, matrix.T))


@each_normalization
def test_learnt_weights_to_second_order(normalization):
    def run(x, weight):
        graph = jf.Graph(EDGES, weight, N, normalization=normalization).t()
        pairs = jf.Graph.from_bipartite(PAIRS, SIZE, weight[:5], normalization=normalization)
        return filter_actual(pairs @ x, graph)

    def run_expected(x, weight):
        matrix = normalize(to_adjacency(EDGES, weight), normalization).T
        return filter_expected(
            normalize(to_bipartite_adjacency(weight[:5]), normalization) @ x, matrix
        )

    oracle.assert_same_function(run, run_expected, {"x": X, "weight": WEIGHT})
    assert_close(
        torch.func.jacrev(run, 1)(X, WEIGHT), torch.func.jacrev(run_expected, 1)(X, WEIGHT)
    )
    inputs = [value.clone().requires_grad_() for value in (X, WEIGHT)]
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("weight", [None, WEIGHT[:5]], ids=["unweighted", "weighted"])
def test_bipartite(target, weight):
    graph = jf.Graph.from_bipartite(PAIRS, SIZE, weight, add_self_loops=True).to(target.device)
    matrix = normalize(to_bipartite_adjacency(weight) + torch.eye(N), "sym")
    oracle.assert_close(graph @ X.to(target.device), matrix @ X)


def test_changed_weights_are_detected():
    weight = torch.nn.Parameter(WEIGHT[:5].clone())
    graphs = [jf.Graph.from_bipartite(PAIRS, SIZE, weight), jf.Graph(PAIRS, weight, N).t()]
    weight_copy, graph_copies = copy.deepcopy((weight, graphs))
    weight.data[0] = weight_copy.data[1] = 9
    for graph in graphs + graph_copies:
        with pytest.raises(ValueError, match="edge_weight has changed"):
            graph @ X


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (IndexError, r"edge_index\[0\] holds node 2, but size\[0\] is 2", (PAIRS, (2, 5))),
        (IndexError, r"edge_index\[1\] holds node -1", (PAIRS - torch.tensor([[0], [1]]), SIZE)),
        (TypeError, "size must be the node counts", (PAIRS, 7)),
        (ValueError, r"edge_weight must have shape \[5\]", (PAIRS, SIZE, torch.ones(10))),
        (TypeError, "edge_index must be a", (torch.eye(3).to_sparse(), SIZE)),
    ],
)
def test_bipartite_errors(error, message, arguments):
    with pytest.raises(error, match=message):
        jf.Graph.from_bipartite(*arguments)


class Diffusion(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.graph = jf.Graph(EDGES, WEIGHT, N)
        self.transpose = jf.Graph(EDGES, num_nodes=N, normalization="col").t()

    def forward(self, x, pairs):
        return self.transpose @ (self.graph.t() @ (jf.Graph.from_bipartite(pairs, SIZE) @ x))


@pytest.mark.parametrize("mode", ["compile", "export"])
def test_traced_forms(mode):
    if mode == "compile":
        traced = torch.compile(Diffusion(), fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(Diffusion(), (X, PAIRS)).module()
    matrix = normalize(to_adjacency(weight=WEIGHT), "sym") @ normalize(to_adjacency(), "col")
    matrix = matrix.T @ normalize(to_bipartite_adjacency(None), "sym")
    oracle.assert_same_function(lambda x: traced(x, PAIRS), lambda x: matrix @ x, {"x": X})
    with pytest.raises(IndexError):
        traced(X, PAIRS + torch.tensor([[1], [0]]))


@pytest.mark.parametrize("in_channels", [C, -1])
@pytest.mark.parametrize("kind", [jf.JacobiConv, jf.FullCoefConv])
def test_identity_init(kind, in_channels):
    conv = kind(in_channels, 2, K, init="identity").double()
    for _ in range(2):
        out = conv(X, EDGES)
        assert_close(out, conv.lin(X)[:, :2])
        higher = conv.lin.weight if conv.prop.beta is None else conv.prop.beta
        assert torch.autograd.grad(out.square().sum(), higher)[0].all()
        conv.reset_parameters()


def test_identity_init_keeps_weights_loaded_into_a_lazy_layer():
    source, lazy = jf.FullCoefConv(C, 2, K), jf.FullCoefConv(-1, 2, K, init="identity")
    lazy.load_state_dict(source.state_dict())
    assert_close(lazy(X.float(), EDGES), source(X.float(), EDGES))


@pytest.mark.parametrize(
    "setting",
    [{"normalization": "col"}, {"normalization": None}, {"flow": "target_to_source"}],
    ids=str,
)
def test_state_dict_records_setting(setting):
    default, other, (name,) = jf.JacobiProp(C), jf.JacobiProp(C, **setting), setting
    with pytest.raises(RuntimeError, match=f"{name} is {setting[name]!r} in the state dict"):
        default.load_state_dict(other.state_dict())
    earlier = default.state_dict()
    del earlier._metadata[""]["filter"][name]
    default.load_state_dict(earlier)
    with pytest.raises(RuntimeError, match=f"{setting[name]!r} in the layer"):
        other.load_state_dict(earlier)


def test_normalize_false_is_normalization_none():
    first, second = jf.JacobiProp(C, K, normalize=False), jf.JacobiProp(C, K, normalization=None)
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(X, EDGES), second(X, EDGES))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"normalization": "row"}, "normalization must be"),
        ({"normalize": False, "normalization": "rw"}, "contradicts"),
        ({"flow": "up"}, "flow"),
        ({"init": "zeros"}, "init must be"),
    ],
)
def test_bad_layer_keywords(keywords, message):
    with pytest.raises(ValueError, match=message):
        jf.JacobiConv(C, 2, **keywords)
