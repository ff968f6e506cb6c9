"""`LabelPropagation` and `CorrectAndSmooth` against the installed PyG."""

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
from tests.nn.comparison import EDGE_LISTS, SparseTensor, draw_graph, make_layer_pair

N = 12
EDGES = oracle.random_edges(N, 40)
WEIGHT = torch.arange(40).cos() / 4 + 0.3
LABELS = torch.arange(N) % 3
SCORES = torch.arange(N * 3).sin().view(N, 3).softmax(1)
MASK = torch.arange(N) % 4 < 2
FORMS = st.sampled_from(list(EDGE_LISTS))


def make_layers(num_layers=3, alpha=0.8):
    return make_layer_pair("LabelPropagation", num_layers=num_layers, alpha=alpha)


def make_models(**options):
    correction = {"num_correction_layers": 3, "correction_alpha": 0.7}
    smoothing = {"num_smoothing_layers": 2, "smoothing_alpha": 0.6}
    return make_layer_pair("CorrectAndSmooth", **correction, **smoothing, **options)


@settings(max_examples=120)
@given(data=st.data(), graph=draw_graph(), form=FORMS)
def test_label_propagation(takes_path, data, graph, form):
    edge_index, weight, node_count = graph
    weight = None if weight is None else weight.float()
    alpha = data.draw(st.sampled_from([0.0, 0.9, 1, torch.tensor(0.5)]))
    jf_layer, pyg_layer = make_layers(data.draw(st.integers(1, 4)), alpha)
    labels, is_known = torch.randint(3, (node_count,)), torch.rand(node_count) < 0.5
    scores = torch.randn(node_count, 2)
    y = data.draw(st.sampled_from([labels, labels[:, None], scores, (scores > 0).long()]))
    mask = data.draw(st.sampled_from([None, is_known, is_known.nonzero().flatten()]))
    post_step = data.draw(st.sampled_from([None, torch.tanh, torch.relu_, torch.Tensor.double]))
    original = y.clone()
    given_edges, *given_weight = EDGE_LISTS[form](jf_layer, edge_index, weight, node_count)
    with takes_path("fused"):
        actual = jf_layer(y, given_edges, mask, *given_weight, post_step=post_step)
    expected = pyg_layer(y, edge_index, mask, weight, post_step)
    assert actual.dtype == expected.dtype
    assert_close(actual.float(), expected.float())  # PyG normalises in float32.
    assert not actual.requires_grad
    assert torch.equal(y, original)


@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_sparse_matrix(takes_path, weight):
    jf_layer, pyg_layer = make_layers()
    matrix = torch.sparse_coo_tensor(EDGES, WEIGHT, (N, N)).to_sparse_csr()
    with takes_path("fused"):
        actual = jf_layer(LABELS, matrix, MASK, weight)
    assert_close(actual, pyg_layer(LABELS, matrix, MASK, weight))


@pytest.mark.parametrize("has_values", [False, True])
def test_sparse_tensor_is_normalised_only_without_values(has_values):
    jf_layer, pyg_layer = make_layers()
    matrix = (torch.rand(N, N) - 0.7).relu()
    edges = matrix.T.to_sparse()
    expected = pyg_layer(LABELS, edges.indices(), MASK, edges.values() if has_values else None)
    assert_close(jf_layer(LABELS, SparseTensor(matrix, has_values), MASK), expected)


CHANGES = {
    "hook": lambda layer: layer.register_message_forward_hook(lambda *call: call[-1].tanh()),
    "explainer": lambda layer: set_masks(layer, torch.linspace(-2, 2, 40), EDGES),
    "no layers": lambda layer: setattr(layer, "num_layers", 0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_pyg_path(change, weight):
    jf_layer, pyg_layer = layers = make_layers()
    for layer in layers:
        CHANGES[change](layer)
    expected = pyg_layer(LABELS, EDGES, MASK, weight)
    assert_close(jf_layer(LABELS, EDGES, MASK, weight), expected)
    assert_close(jf_layer(LABELS, jf_layer.prepare(EDGES, weight, N), MASK), expected)


def test_post_step_that_drops_rows_is_rejected():
    layer = make_layers()[0]
    with pytest.raises(ValueError, match="x has 5 rows but the Graph has 12 nodes"):
        layer(LABELS, layer.prepare(EDGES, num_nodes=N), post_step=lambda y: y[:5])


def test_compile_export_vmap_and_meta():
    jf_layer, pyg_layer = make_layers()
    edges = oracle.random_edges(N, 40, 1)
    expected = pyg_layer(SCORES, edges)
    torch.compiler.reset()
    assert_close(
        torch.compile(jf_layer, fullgraph=True, backend="aot_eager")(SCORES, edges), expected
    )
    assert_close(torch.export.export(jf_layer, (SCORES, EDGES)).module()(SCORES, edges), expected)
    batch = torch.func.vmap(lambda y: jf_layer(y, edges))(torch.stack([-SCORES, SCORES]))
    assert_close(batch[1], expected)
    assert jf_layer(SCORES.to("meta"), edges.to("meta")).shape == expected.shape


@pytest.mark.parametrize("autoscale", [False, True])
@settings(max_examples=30)
@given(graph=draw_graph(), form=FORMS, has_indices=st.booleans(), has_soft_labels=st.booleans())
def test_correct_and_smooth(takes_path, autoscale, graph, form, has_indices, has_soft_labels):
    edge_index, weight, node_count = graph
    weight = None if weight is None else weight.float() / 4
    jf_layer, pyg_layer = make_models(autoscale=autoscale, scale=2.0)
    mask = MASK[:node_count].nonzero().flatten().flip(0) if has_indices else MASK[:node_count]
    y_true = (SCORES.flip(0) if has_soft_labels else LABELS)[:node_count][mask]
    y_soft = torch.randn(node_count, 3).softmax(1).requires_grad_()
    given_graph = EDGE_LISTS[form](jf_layer, edge_index, weight, node_count)
    for method in ("correct", "smooth", "forward"):
        with takes_path("fused"):
            actual = getattr(jf_layer, method)(y_soft, y_true, mask, *given_graph)
        expected = getattr(pyg_layer, method)(y_soft, y_true, mask, edge_index, weight)
        assert_close(actual, expected)
        assert actual.requires_grad == expected.requires_grad


@pytest.mark.parametrize("autoscale", [False, True])
def test_each_backend(target, autoscale):
    pyg_layer = make_models(autoscale=autoscale)[1]
    jf_layer = pickle.loads(pickle.dumps(jf.accelerate(copy.deepcopy(pyg_layer))))
    assert [type(jf_layer), type(jf_layer.prop1)] == [jf.CorrectAndSmooth, jf.LabelPropagation]
    inputs = SCORES, LABELS[MASK], MASK, EDGES
    assert_close(
        jf_layer(*(tensor.to(target.device) for tensor in inputs)).cpu(), pyg_layer(*inputs)
    )
