"""Files written by version 0.1.0 load and reproduce their recorded outputs."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.fixtures.layers.write_fixtures import LAYERS

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "layers"
EXPECTED = torch.load(FIXTURE_DIRECTORY / "expected.pt")
X, EDGES = EXPECTED["x"], EXPECTED["edge_index"]


def load_pickle(name):
    return torch.load(FIXTURE_DIRECTORY / name, weights_only=False)


@pytest.mark.parametrize("name", LAYERS)
def test_state_dict(name):
    layer = LAYERS[name]().eval()
    layer.load_state_dict(torch.load(FIXTURE_DIRECTORY / "states.pt")[name])
    assert_close(layer(X, EDGES), EXPECTED[name])


@pytest.mark.parametrize("name", LAYERS)
def test_pickled_layer(name):
    layer, new_layer = load_pickle("layers.pt")[name], LAYERS[name]().eval()
    assert_close(layer(X, EDGES), EXPECTED[name])
    assert_close(layer(X, layer.prepare(EDGES, num_nodes=len(X))), EXPECTED[name])
    new_layer.load_state_dict(layer.state_dict())
    layer.load_state_dict(new_layer.state_dict())
    assert_close(new_layer(X, EDGES), EXPECTED[name])


@pytest.mark.parametrize("name", ["undirected", "weighted", "source-only"])
def test_pickled_graph(name):
    conv = load_pickle("layers.pt")["JacobiConv"]
    assert_close(conv(X, load_pickle("graphs.pt")[name]), EXPECTED[name])


def test_exported_program():
    program = torch.export.load(FIXTURE_DIRECTORY / "program.pt2")
    assert_close(program.module()(X, EDGES), EXPECTED["JacobiConv"])
