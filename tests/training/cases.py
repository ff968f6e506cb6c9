"""Graphs for the tests of training."""

import pytest
import torch
from torch_geometric.data import Data

from jacobiconv_fast.data.datasets import generate_graph


@pytest.fixture
def data():
    return generate_graph(nodes=150, classes=3, words=60)


def make_graph(x, y):
    """Random edges, which carry no information about `y`."""
    return Data(x=x, y=y, edge_index=torch.randint(len(y), (2, 2 * len(y))))


def add_masks(data):
    """Three nodes in five train, the fourth validates and the fifth tests."""
    remainder = torch.arange(data.num_nodes) % 5
    data.train_mask, data.val_mask, data.test_mask = remainder < 3, remainder == 3, remainder == 4
    return data


def assert_no_host_synchronization(experiment):
    """What a CUDA graph needs. The CPU's fused Adam reads its step count, and CUDA's does not."""
    group = experiment.create_group(experiment.settings, [0, 1])
    group.train(1)
    with torch.profiler.profile() as profile:
        group.train(1)
    reads = {"aten::item", "aten::nonzero", "aten::equal", "aten::lift_fresh"}
    parents = {
        event.cpu_parent and event.cpu_parent.name
        for event in profile.events()
        if event.name in reads
    }
    assert parents <= {"aten::_fused_adam_"}
