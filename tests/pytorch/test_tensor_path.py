"""The tensor fallback: devices without a kernel, and ONNX export."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import jacobiconv_fast as jf
from jacobiconv_fast import bases
from tests.pytorch.cases import EDGES, LAYERS, OTHER, WEIGHT, N, X

NON_PYG_LAYERS = {
    **{
        name: LAYERS[name]
        for name in ("JacobiConv", "learnt a and b", "FullCoefConv", "GPRProp", "BernProp")
    },
    "loops": lambda: jf.JacobiProp(4, 3, add_self_loops=True, basis=bases.FlippedJacobi(2, 0)),
    "high order": lambda: jf.ChebIIProp(18, Init=True),
}


@pytest.mark.parametrize("name", NON_PYG_LAYERS)
def test_meta_device(name):
    expected = NON_PYG_LAYERS[name]()(X.float(), EDGES)
    x, edges = X.float().to("meta").requires_grad_(), EDGES.to("meta")
    with torch.device("meta"):
        layer = NON_PYG_LAYERS[name]()
    layer.to("meta")
    for graph in (edges, layer.prepare(edges, num_nodes=N), layer.prepare(EDGES).to("meta")):
        out = layer(x, graph)
        assert (out.shape, out.dtype, out.is_meta) == (expected.shape, expected.dtype, True)
        assert torch.autograd.grad(out.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: jf.APPNP(2, 0.1, normalize=False),
        lambda: jf.LGConv(),
        lambda: jf.SGConv(4, 4, add_self_loops=False),
        lambda: jf.SSGConv(4, 4, 0.1, add_self_loops=False),
        lambda: jf.TAGConv(4, 4),
    ],
)
def test_drop_in_on_meta_device(create_layer):
    out = create_layer().to("meta")(X.float().to("meta"), EDGES.to("meta"))
    assert (out.shape, out.is_meta) == (X.shape, True)


class RejectFloat64(TorchDispatchMode):
    """Rejects float64 tensors on `meta`, as MPS does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(out):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                assert tensor.dtype != torch.float64, func
        return out


@pytest.mark.parametrize("name", NON_PYG_LAYERS)
def test_device_without_float64(name, monkeypatch):
    layer = NON_PYG_LAYERS[name]().to("meta")
    inputs = X.float().to("meta"), EDGES.to("meta"), WEIGHT.float().to("meta")
    monkeypatch.setattr("jacobiconv_fast._utils.modes._FLOAT32_DEVICES", ("meta",))
    with RejectFloat64():
        layer(*inputs).sum().backward()
        gains = layer.frequency_response(torch.linspace(0, 2, 5))
    assert gains.is_meta
    assert all(parameter.grad.is_meta for parameter in layer.parameters())


@pytest.mark.parametrize("name", [*LAYERS, "loops", "high order"])
def test_onnx_export(name, tmp_path):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    layer, path = (LAYERS | NON_PYG_LAYERS)[name]().eval(), str(tmp_path / "layer.onnx")
    names, x, weight = ["x", "edge_index", "edge_weight"], X.float(), WEIGHT.float()
    sizes = [{dim: torch.export.Dim.DYNAMIC} for dim in (0, 1, 0)]
    sizes = dict(zip(names, sizes, strict=True))
    torch.onnx.export(
        layer, (x, EDGES, weight), path, input_names=names, dynamic_shapes=sizes, verbose=False
    )
    inputs = torch.cat([x, x[:2]]), torch.cat([OTHER, OTHER.flip(0)], 1), weight.repeat(2)
    feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    (actual,) = ReferenceEvaluator(path).run(None, feed)
    assert_close(torch.from_numpy(actual), layer(*inputs), rtol=1e-4, atol=1e-5)
