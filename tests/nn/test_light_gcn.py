"""`LightGCN` against the installed PyG."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.explain.algorithm.utils import set_masks

import jacobiconv_fast as jf
from tests import oracle
from tests.launches import record_cpu_launches
from tests.nn.comparison import (
    EDGE_LISTS,
    FLOWS,
    assert_matches_pyg,
    compute_results,
    draw_graph,
    make_layer_pair,
)

N = 12
EDGES = oracle.random_edges(N, 40)
PAIRS = {"few": oracle.random_edges(N, 3, 1), "many": oracle.random_edges(N, 50, 2)}


def make_models(**options):
    return make_layer_pair(
        "LightGCN", **{"num_nodes": N, "embedding_dim": 4, "num_layers": 3} | options
    )


@settings(max_examples=80)
@given(data=st.data(), graph=draw_graph(), flow=FLOWS, normalize=st.booleans())
def test_scores(takes_path, data, graph, flow, normalize):
    edge_index, weight, node_count = graph
    alpha = data.draw(st.sampled_from([None, 1, 0.25, torch.rand(4), torch.rand(4, 4)]))
    jf_model, pyg_model = make_models(
        num_nodes=node_count, alpha=alpha, flow=flow, normalize=normalize
    )
    pairs = data.draw(st.sampled_from([None, *PAIRS.values()]))
    if pairs is not None:
        pairs = pairs % node_count - data.draw(st.sampled_from([0, 1]))
    given_edges, *given_weight = EDGE_LISTS[data.draw(st.sampled_from(list(EDGE_LISTS)))](
        jf_model, *graph
    )
    with takes_path("fused"):
        actual = compute_results(jf_model, jf_model(given_edges, pairs, *given_weight), weight)
    assert_matches_pyg(
        actual, compute_results(pyg_model, pyg_model(edge_index, pairs, weight), weight)
    )


def test_sparse_matrix():
    matrix = (torch.rand(N, N).double() - 0.6).relu().to_sparse_csr()
    jf_model, pyg_model = make_models()
    assert_close(jf_model(matrix), pyg_model(matrix))
    assert_close(jf_model(jf_model.prepare(matrix)), pyg_model(matrix))


def test_embedding_is_one_launch():
    with record_cpu_launches() as shapes:
        jf.LightGCN(N, 4, 3).get_embedding(EDGES)
    assert shapes == [(N, 4)]


@pytest.mark.parametrize("shape", [(4,), (4, N, 1)])
def test_learnt_alpha(shape):
    alpha = torch.rand(shape).double().requires_grad_()
    models = make_models()
    for model in models:
        model.alpha = alpha
    for _ in range(3):  # Later calls reuse a plan.
        assert_matches_pyg(*(compute_results(model, model(EDGES), alpha) for model in models))
        alpha.data.mul_(2)


CHANGES = {
    "forward hook": lambda m: m.convs[1].register_forward_hook(lambda *call: call[-1].tanh()),
    "message hook": lambda m: m.convs[1].register_message_forward_hook(lambda *call: -call[-1]),
    "one layer unnormalised": lambda m: setattr(m.convs[2], "normalize", False),
    "fewer layers": lambda m: setattr(m, "num_layers", 2),
    "no layers": lambda m: setattr(m, "num_layers", 0),
    "explainer": lambda m: set_masks(m, torch.linspace(-2, 2, 40).double(), EDGES),
}


@pytest.mark.parametrize("change", CHANGES)
def test_modified_layers(change):
    models = make_models()
    for model in models:
        CHANGES[change](model)
    assert_matches_pyg(*(compute_results(model, model(EDGES)) for model in models))


def test_inherited_methods():
    jf_model, pyg_model = make_models()
    graph = jf_model.prepare(EDGES)
    assert_close(jf_model.recommend(graph, k=1), pyg_model.recommend(EDGES, k=1))
    assert_close(jf_model.predict_link(graph, prob=True), pyg_model.predict_link(EDGES, prob=True))


@pytest.mark.parametrize("pairs", PAIRS)
def test_each_backend(target, pairs):
    jf_model, pyg_model = make_models()
    scores = jf_model.to(target.device)(EDGES.to(target.device), PAIRS[pairs].to(target.device))
    expected = compute_results(pyg_model, pyg_model(EDGES, PAIRS[pairs]))
    assert_matches_pyg([value.cpu() for value in compute_results(jf_model, scores)], expected)


@pytest.mark.parametrize("pairs", PAIRS)
def test_second_order_gradients(pairs):
    def differentiate_twice(model):
        loss = model(EDGES, PAIRS[pairs]).sin().sum()
        (grad,) = torch.autograd.grad(loss, model.embedding.weight, create_graph=True)
        return compute_results(model, grad)

    assert_matches_pyg(*map(differentiate_twice, make_models()))


def test_compile_export_and_func():
    jf_model, pyg_model = make_models()
    edges, pairs = oracle.random_edges(N, 40, 3), PAIRS["many"]
    expected = compute_results(pyg_model, pyg_model(edges, pairs))
    torch.compiler.reset()
    compiled = torch.compile(jf_model, fullgraph=True, backend="aot_eager")
    for module in (compiled, torch.export.export(jf_model, (EDGES, pairs)).module()):
        assert_matches_pyg(compute_results(module, module(edges, pairs)), expected)

    def compute_gradient(model):
        def compute_loss(state):
            return torch.func.functional_call(model, state, (edges, pairs)).sum()

        return torch.func.grad(compute_loss)(dict(model.state_dict()))

    assert_close(compute_gradient(jf_model), compute_gradient(pyg_model))


def test_meta_device():
    scores = jf.LightGCN(N, 4, 2).to("meta")(EDGES.to("meta"))
    assert (scores.shape, scores.is_meta) == ((40,), True)


@pytest.mark.parametrize("pairs", PAIRS)
def test_pair_out_of_range(pairs):
    with pytest.raises(IndexError):
        make_models()[0](EDGES, PAIRS[pairs] + N)


def test_accelerated_model_follows_the_same_loss_curve(takes_path):
    def train(model):
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
        for _ in range(10):
            optimizer.zero_grad()
            loss = model.recommendation_loss(*model(EDGES, PAIRS["many"]).chunk(2))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    pyg_model = make_models()[1]
    jf_model = pickle.loads(pickle.dumps(jf.accelerate(copy.deepcopy(pyg_model))))
    assert type(jf_model) is jf.LightGCN
    with takes_path("fused"):
        losses = train(jf_model)
    assert losses == pytest.approx(train(pyg_model), rel=1e-9)
