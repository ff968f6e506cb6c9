"""What `accelerate` swaps and reports."""

import inspect

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import nn as pyg

import jacobiconv_fast as jf
from jacobiconv_fast import nn
from tests import oracle

NAMES = [name for name in nn.__all__ if hasattr(pyg, name)]


class UserConv(pyg.GCNConv):
    pass


@pytest.mark.parametrize("name", NAMES)
def test_signatures_match(name):
    def list_parameters(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    for method in ("__init__", "forward"):
        actual, expected = (getattr(getattr(package, name), method) for package in (jf, pyg))
        assert list_parameters(actual) == list_parameters(expected)


def test_verbose_report(capsys):
    layers = {"first": pyg.GCNConv(2, 2), "act": torch.nn.ReLU(), "mean": pyg.LGConv(aggr="mean")}
    layers |= {"hooked": pyg.LGConv(), "user": UserConv(2, 2), "attention": pyg.GATConv(2, 2)}
    layers["hooked"].register_message_forward_hook(lambda *call: None)
    model = torch.nn.ModuleDict(layers | {"fused": jf.APPNP(2, 0.1)})
    assert jf.accelerate(model, verbose=True) is model
    assert capsys.readouterr().out.splitlines() == [
        "swapped first (GCNConv)",
        "swapped mean (LGConv), but it runs PyG's code because aggr is 'mean'",
        "swapped hooked (LGConv), but it runs PyG's code while its message passing is hooked or"
        " overridden",
        "left user (UserConv): it is a subclass of PyG's GCNConv; derive it from"
        " jacobiconv_fast.GCNConv",
        "left attention (GATConv): there is no drop-in for it",
        "left fused (APPNP): it is already a layer of jacobiconv_fast",
    ]


def test_warning_if_nothing_is_swapped():
    model = pyg.GATConv(2, 2)
    with pytest.warns(UserWarning, match="swapped no layer of GATConv"):
        assert jf.accelerate(model) is model


@pytest.mark.filterwarnings("error:accelerate")
def test_model_from_pyg(takes_path, capsys):
    model, inputs = pyg.GCN(4, 8, 2), (torch.randn(9, 4), oracle.random_edges(9, 30))
    expected = model(*inputs)
    with takes_path("fused"):
        assert_close(jf.accelerate(model)(*inputs), expected)
    assert capsys.readouterr().out == ""
