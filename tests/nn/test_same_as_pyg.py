"""The drop-in layers compared with the installed PyG, over arguments and input formats."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data
from torch_geometric.utils import coalesce

import jacobiconv_fast as jf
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

FLAG, WIDTH = st.booleans(), st.integers(1, 5)
STEPS, ALPHA = st.integers(1, 5), st.sampled_from([0.0, 0.1, 0.7, 1.0])
LINEAR = {"in_channels": WIDTH, "out_channels": WIDTH, "bias": FLAG}
ARGUMENTS = {
    "APPNP": {
        "K": STEPS,
        "alpha": ALPHA,
        "add_self_loops": FLAG,
        "normalize": FLAG,
        "cached": FLAG,
    },
    "SGConv": {**LINEAR, "K": STEPS, "add_self_loops": FLAG, "cached": FLAG},
    "SSGConv": {**LINEAR, "K": STEPS, "alpha": ALPHA, "add_self_loops": FLAG, "cached": FLAG},
    "TAGConv": {**LINEAR, "K": STEPS, "normalize": FLAG},
    "ChebConv": {**LINEAR, "K": STEPS, "normalization": st.sampled_from(["sym", "rw", None])},
    "LGConv": {"normalize": FLAG},
}
parametrize_layers = pytest.mark.parametrize("name", ARGUMENTS)


@parametrize_layers
@settings(max_examples=70)
@given(data=st.data(), graph=draw_graph(), flow=FLOWS, batch=st.sampled_from([(), (2,)]))
def test_edge_lists(takes_path, name, data, graph, flow, batch):
    arguments = data.draw(st.fixed_dictionaries(ARGUMENTS[name]))
    form = EDGE_LISTS[data.draw(st.sampled_from(list(EDGE_LISTS)))]
    jf_layer, pyg_layer = make_layer_pair(name, flow=flow, **arguments)
    edge_index, weight, nodes = graph
    x = torch.randn(*batch, nodes, arguments.get("in_channels", 3)).double().requires_grad_()
    is_one_term = name == "ChebConv" and arguments["K"] == 1
    with torch.enable_grad() if is_one_term else takes_path("fused"):
        actual = compute_results(jf_layer, jf_layer(x, *form(jf_layer, *graph)), x, weight)
    assert_matches_pyg(
        actual, compute_results(pyg_layer, pyg_layer(x, edge_index, weight), x, weight)
    )


@pytest.mark.filterwarnings("ignore:Converting sparse")
@pytest.mark.parametrize("name", [name for name in ARGUMENTS if name != "ChebConv"])
@settings(max_examples=30)
@given(data=st.data(), graph=draw_graph(), layout=st.sampled_from(["coo", "csr", "csc", "Graph"]))
def test_sparse_matrices(takes_path, name, data, graph, layout):
    arguments = data.draw(st.fixed_dictionaries(ARGUMENTS[name]))
    jf_layer, pyg_layer = make_layer_pair(name, **arguments)
    edge_index, weight, nodes = graph
    weight = torch.ones(edge_index.shape[1]).double() if weight is None else weight
    x = torch.randn(nodes, arguments.get("in_channels", 3)).double().requires_grad_()

    def make_adj_t(layout):
        coo = torch.sparse_coo_tensor(edge_index.flip(0), weight, (nodes, nodes)).coalesce()
        return jf_layer.prepare(coo) if layout == "Graph" else getattr(coo, f"to_sparse_{layout}")()

    with takes_path("fused"):
        actual = compute_results(jf_layer, jf_layer(x, make_adj_t(layout)), x, weight)
    # PyG rejects CSC, and has no gradient for the values of COO.
    assert_matches_pyg(
        actual, compute_results(pyg_layer, pyg_layer(x, make_adj_t("csr")), x, weight)
    )


def test_sparse_tensor_diagonal_is_replaced():
    jf_layer, pyg_layer = make_layer_pair("APPNP", K=3, alpha=0.1)
    matrix, x = torch.rand(6, 6).double(), torch.randn(6, 2).double()
    replaced = matrix.clone().fill_diagonal_(1).T.to_sparse()
    assert_matches_pyg(
        [jf_layer(x, SparseTensor(matrix))], [pyg_layer(x, replaced.indices(), replaced.values())]
    )


def test_sparse_matrix_ignores_edge_weight():
    jf_layer, pyg_layer = make_layer_pair("LGConv")
    inputs = torch.randn(6, 2), torch.rand(6, 6).to_sparse_csr(), torch.rand(36)
    torch.testing.assert_close(jf_layer(*inputs), pyg_layer(*inputs))


@settings(max_examples=100)
@given(
    data=st.data(),
    graph=draw_graph(),
    flow=FLOWS,
    kind=st.sampled_from(["number", "tensor", "learnt", "each graph", "each learnt", "default"]),
)
def test_lambda_max(takes_path, data, graph, flow, kind):
    arguments = data.draw(st.fixed_dictionaries({**ARGUMENTS["ChebConv"], "K": st.integers(2, 4)}))
    jf_layer, pyg_layer = make_layer_pair("ChebConv", flow=flow, **arguments)
    edge_index, weight, nodes = graph
    x, batch = torch.randn(nodes, jf_layer.in_channels).double(), torch.randint(3, (nodes,))
    values = torch.rand(3 if kind.startswith("each") else ()).double() + 1
    lambda_max = {"number": 1.5, "default": None}.get(kind, values)
    leaves = x.requires_grad_(), weight, values.requires_grad_(kind.endswith("learnt"))
    with takes_path("fused"):
        actual = compute_results(
            jf_layer, jf_layer(x, edge_index, weight, batch, lambda_max), *leaves
        )
    assert_matches_pyg(
        actual,
        compute_results(pyg_layer, pyg_layer(x, edge_index, weight, batch, lambda_max), *leaves),
    )


@pytest.mark.parametrize("normalization", ["sym", "rw", None])
@pytest.mark.parametrize("is_block_diagonal", [True, False])
def test_lambda_max_of_each_graph_takes_one_launch(normalization, is_block_diagonal):
    jf_layer, pyg_layer = make_layer_pair(
        "ChebConv", in_channels=2, out_channels=3, K=4, normalization=normalization
    )
    edges = oracle.random_edges(10, 30, symmetric=True)
    edge_index, x = torch.cat([edges, edges + 10], 1), torch.randn(20, 2).double().requires_grad_()
    edge_index = coalesce(edge_index)  # In sorted edges the symmetry is detected.
    batch = torch.arange(20) // 10 if is_block_diagonal else torch.arange(20) % 2
    lambda_max = torch.tensor([1.5, 1.9]).double()
    for _ in range(2):
        inputs = x, edge_index, None, batch, lambda_max.add_(0.25)
        with record_cpu_launches() as shapes:
            actual = compute_results(jf_layer, jf_layer(*inputs), x)
        assert len(shapes) == 2  # forward and backward
        assert_matches_pyg(actual, compute_results(pyg_layer, pyg_layer(*inputs), x))


@pytest.mark.parametrize("normalization", ["sym", "rw", None])
def test_default_lambda_max_with_negative_weights(normalization):
    jf_layer, pyg_layer = make_layer_pair(
        "ChebConv", in_channels=2, out_channels=2, K=3, normalization=normalization
    )
    edge_index = torch.tensor([[0, 0, 1, 1, 2, 2], [1, 2, 0, 2, 0, 1]])
    weight = torch.tensor([-5.0, 6, -4, 5, 1, 2]).double().requires_grad_()
    x = torch.randn(3, 2).double()
    assert_matches_pyg(
        *(
            compute_results(layer, layer(x, edge_index, weight), weight)
            for layer in (jf_layer, pyg_layer)
        )
    )


DEFAULTS = {
    "APPNP": {"K": 3, "alpha": 0.2},
    "SGConv": {"in_channels": 4, "out_channels": 2, "K": 2},
    "SSGConv": {"in_channels": 4, "out_channels": 2, "K": 2, "alpha": 0.2},
    "TAGConv": {"in_channels": 4, "out_channels": 2},
    "ChebConv": {"in_channels": 4, "out_channels": 2, "K": 3},
    "LGConv": {},
}


@pytest.mark.parametrize("name", [name for name in DEFAULTS if name != "ChebConv"])
def test_edge_weight_column(name):
    x, weight = torch.randn(5, 4).double(), torch.rand(9, 1).double() + 0.1
    edge_index = oracle.random_edges(5, 9)
    assert_matches_pyg(
        *([layer(x, edge_index, weight)] for layer in make_layer_pair(name, **DEFAULTS[name]))
    )


@parametrize_layers
def test_mini_batches(takes_path, name):
    jf_layer, pyg_layer = make_layer_pair(name, **DEFAULTS[name])
    for seed in range(12):
        batch = Batch.from_data_list(
            [Data(torch.randn(n, 4).double(), oracle.random_edges(n, 9, seed)) for n in (5, 1, 7)]
        )
        x = batch.x.requires_grad_()
        with takes_path("fused"):
            actual = compute_results(jf_layer, jf_layer(x, batch.edge_index), x)
        assert_matches_pyg(actual, compute_results(pyg_layer, pyg_layer(x, batch.edge_index), x))


@parametrize_layers
@pytest.mark.parametrize(("nodes", "edges"), [(5, 0), (1, 2)])
def test_empty_and_self_loop_only_graphs(name, nodes, edges):
    x, edge_index = torch.randn(nodes, 4).double(), torch.zeros(2, edges, dtype=torch.long)
    assert_matches_pyg(
        *([layer(x, edge_index)] for layer in make_layer_pair(name, **DEFAULTS[name]))
    )


@pytest.mark.parametrize("name", ["APPNP", "SGConv", "SSGConv", "TAGConv"])
def test_order_zero(name):
    x, edge_index = torch.randn(5, 4).double(), oracle.random_edges(5, 9)
    assert_matches_pyg(
        *([layer(x, edge_index)] for layer in make_layer_pair(name, **{**DEFAULTS[name], "K": 0}))
    )


@pytest.mark.parametrize("name", ["APPNP", "SSGConv"])
@pytest.mark.parametrize("shape", [(), (1,), (4,)])
def test_learnable_alpha(name, shape):
    alpha = torch.nn.Parameter(torch.rand(shape).double(), requires_grad=True)
    layers = [getattr(package, name)(**{**DEFAULTS[name], "alpha": alpha}) for package in (jf, pyg)]
    layers[0].double().load_state_dict(layers[1].double().state_dict())
    x, edge_index = torch.randn(5, 4).double(), oracle.random_edges(5, 9)
    assert_matches_pyg(*(compute_results(layer, layer(x, edge_index)) for layer in layers))


@pytest.mark.parametrize("name", ["SGConv", "SSGConv", "TAGConv", "ChebConv"])
def test_lazy_sizes(name):
    jf_layer = getattr(jf, name)(**{**DEFAULTS[name], "in_channels": -1}).double()
    pyg_layer = getattr(pyg, name)(**DEFAULTS[name]).double()
    x, edge_index = torch.randn(5, 4).double(), oracle.random_edges(5, 9)
    first_output = jf_layer(x, edge_index)
    pyg_layer.load_state_dict(jf_layer.state_dict())
    assert_matches_pyg([first_output, jf_layer(x, edge_index)], [pyg_layer(x, edge_index)] * 2)


@pytest.mark.parametrize("name", ["APPNP", "SGConv", "SSGConv"])
def test_cached_input_persists_until_reset(name):
    layers = make_layer_pair(name, cached=True, **DEFAULTS[name])
    for seed in range(4):
        x, edge_index = torch.randn(5, 4).double(), oracle.random_edges(5, 9, seed)
        assert_matches_pyg(*([layer(x, edge_index)] for layer in layers))
        for layer in layers if seed == 1 else ():
            torch.manual_seed(0)
            layer.reset_parameters()


@pytest.mark.parametrize("name", ["SGConv", "SSGConv", "TAGConv", "ChebConv"])
@pytest.mark.parametrize(("in_channels", "out_channels"), [(40, 3), (3, 40)])
def test_propagation_uses_smaller_channel_count(name, in_channels, out_channels):
    layer = getattr(jf, name)(
        **{**DEFAULTS[name], "in_channels": in_channels, "out_channels": out_channels}
    )
    with record_cpu_launches() as shapes:
        layer(torch.randn(5, in_channels), oracle.random_edges(5, 9))
    assert [shape[-1] for shape in shapes] == [3]
