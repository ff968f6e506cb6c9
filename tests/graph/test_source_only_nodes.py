"""Source-only nodes, such as the outermost hop of a sampled batch, send messages."""

import pickle

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import nn as pyg

import jacobiconv_fast as jf
from tests.pytorch.cases import compiled

STAR = torch.tensor([[1, 2, 3], [0, 0, 0]])
X = torch.tensor([[0.0], [1], [1], [1]])
WEIGHTS = {
    "unweighted": lambda: None,
    "weighted": lambda: torch.tensor([1.0, 4, 4]),
    "learnt": lambda: torch.tensor([1.0, 4, 4], requires_grad=True),
}


def create_one_hop_layer():
    layer = jf.JacobiProp(1, K=1, basis=jf.bases.Monomial())
    layer.load_state_dict({"beta": torch.tensor([[0.0], [1]]), "theta": torch.tensor([50.0])})
    return layer


@pytest.mark.parametrize("form", WEIGHTS)
def test_source_only_nodes_use_out_degree(target, form):
    edge_index, x, weight = (
        t if t is None else t.to(target.device) for t in (STAR, X, WEIGHTS[form]())
    )
    expected = 3**0.5 if weight is None else (1 + 2 + 2) / 3
    layer, graph = create_one_hop_layer().to(target.device), jf.Graph(edge_index, weight)
    functional_output = jf.poly_stack(x, graph, 1, jf.bases.Monomial())[:, 1]
    for z in (layer(x, edge_index, weight), layer(x, graph), functional_output):
        assert z.flatten().tolist() == pytest.approx([expected, 0, 0, 0])


@pytest.mark.parametrize("wrap", [lambda layer: layer, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("form", WEIGHTS)
def test_layer_degree_convention_overrides_graph(form, wrap):
    jacobi_layer, drop_in, weight = create_one_hop_layer(), jf.LGConv(), WEIGHTS[form]()
    for graph in (jacobi_layer.prepare(STAR, weight), drop_in.prepare(STAR, weight)):
        for _ in range(2):
            assert_close(wrap(drop_in)(X, graph), pyg.LGConv()(X, STAR, weight))
            assert_close(wrap(jacobi_layer)(X, graph), jacobi_layer(X, STAR, weight))


def test_graph_is_reused_without_source_only_nodes():
    graph = jf.Graph(torch.cat([STAR, STAR.flip(0)], 1), num_nodes=5)
    assert graph.with_degree("in") is graph


def test_format_1_graph_keeps_operator():
    state = jf.LGConv().prepare(STAR).__getstate__()
    del state["format"]
    graph = jf.Graph.__new__(jf.Graph)
    graph.__setstate__(state)
    for candidate in (graph, pickle.loads(pickle.dumps(graph))):
        assert create_one_hop_layer()(X, candidate).count_nonzero() == 0
