"""`torch.export`, and the registered operators that it records."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import jacobiconv_fast as jf
from tests.pytorch.cases import EDGES, OTHER, WEIGHT, E, N, X, assert_like_eager, learnt, traced


def test_export_with_dynamic_edge_list(layer):
    sizes = {0: torch.export.Dim("N")}, {1: torch.export.Dim("E")}
    module = torch.export.export(layer, (X, EDGES), dynamic_shapes=sizes).module()
    for edges in (EDGES, OTHER[:, :20]):
        assert_like_eager(module, layer, edges)


@traced
def test_export_under_no_grad_keeps_gradients(layer):
    inputs = X, EDGES, learnt()
    with torch.no_grad():
        module = torch.export.export(layer, inputs).module()
    assert_like_eager(module, layer, OTHER, learnt())


def test_fixed_weight_program_rejects_learnable_weights():
    module = torch.export.export(jf.LGConv(), (X, EDGES, WEIGHT)).module()
    with pytest.raises(RuntimeError, match="traced with a fixed edge_weight"):
        module(X, EDGES, learnt())


class ModelWithGraph(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.prop = jf.JacobiConv(4, 2, 3), jf.APPNP(3, 0.1)
        self.graph = self.conv.prepare(EDGES, WEIGHT, N)

    def forward(self, x, edge_index):
        return self.prop(self.conv(x, self.graph), edge_index)


def test_exported_program_loads_in_subprocess(tmp_path):
    model = ModelWithGraph().double()
    torch.export.save(torch.export.export(model, (X, EDGES)), tmp_path / "model.pt2")
    torch.save((X, OTHER, model(X, OTHER)), tmp_path / "case.pt")
    script = """
import sys, torch, jacobiconv_fast.ops
x, edges, expected = torch.load(sys.argv[1] + "/case.pt")
module = torch.export.load(sys.argv[1] + "/model.pt2").module()
torch.testing.assert_close(module(x, edges), expected)
assert "torch_geometric" not in sys.modules
"""
    root = Path(jf.__file__).parents[1]
    subprocess.run([sys.executable, "-c", script, str(tmp_path)], cwd=root, check=True)


@pytest.mark.parametrize(
    "name", ["filter", "filter_backward", "stack", "sum", "product", "sampled"]
)
def test_opcheck(name):
    def make_leaf(*shape):
        return torch.rand(shape, dtype=torch.float64, requires_grad=True)

    ops = torch.ops.jacobiconv_fast
    handle = ops.look_up(*EDGES, None, N, N, "sym", "keep", "in", False)
    table = jf.bases.Jacobi(1, 0.5).table(3)
    arguments = {
        "filter": (make_leaf(N, 2), make_leaf(4, 2), make_leaf(3), 1.5, table),
        "filter_backward": (make_leaf(N, 2), make_leaf(N, 2), make_leaf(4, 2), None, None, table),
        "stack": (make_leaf(N, 2), make_leaf(3), table),
        "sum": (make_leaf(N, 4, 2), make_leaf(3), table),
        "product": (make_leaf(N, 2), make_leaf(E), N, N),
        "sampled": (make_leaf(N, 2), make_leaf(N, 2), N, E),
    }
    report = torch.library.opcheck(getattr(ops, name), (*arguments[name], False, handle))
    assert set(report.values()) == {"SUCCESS"}


def test_opcheck_handle_operators():
    ops, graph = torch.ops.jacobiconv_fast, jf.Graph(EDGES, WEIGHT)
    edges = *EDGES, WEIGHT, N, N, "sym", "fill", "in", False
    for op, arguments in ((ops.look_up, edges), (ops.bind, (graph.handle, None))):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
