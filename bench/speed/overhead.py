"""A call's overhead: each layer on three nodes, against a layer that computes nothing."""

from collections.abc import Callable
from functools import cache

import pytest
import torch

import jacobiconv_fast as jf
from bench.limits import EmptyLayer
from bench.store import Cases
from bench.tables import format_table
from bench.timing import Measure, format_speedup, get_seconds

CHANNELS, K, REPETITIONS = 4, 10, 9
LAYERS = {
    "empty": lambda: EmptyLayer(CHANNELS, K),
    "JacobiProp": lambda: jf.JacobiProp(CHANNELS, K),
    "APPNP": lambda: jf.APPNP(K, 0.1),
    "GPRProp": lambda: jf.GPRProp(K, 0.1),
    "BernProp": lambda: jf.BernProp(K),
    "ChebIIProp": lambda: jf.ChebIIProp(K),
}


@cache
def build_pass(name: str, device: torch.device) -> Callable[[], object]:
    layer = LAYERS[name]().to(device)
    edge_index = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]], device=device)
    graph = [] if name == "empty" else [layer.prepare(edge_index)]
    x, grad = torch.randn(2, 3, CHANNELS, device=device)
    inputs = [x.requires_grad_(), *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x, *graph), inputs, grad)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("repetition", range(REPETITIONS))
def test_overhead(measure: Measure, device: torch.device, name: str, repetition: int) -> None:
    measure(build_pass(name, device), "three nodes", name, 0.02)


def build_tables(cases: Cases) -> dict[str, str]:
    (records,) = cases.values()
    times = (f"{get_seconds(record) * 1e6:.0f}" for record in records.values())
    ratios = (format_speedup(records["empty"], record, digits=2) for record in records.values())
    rows = ["µs", *times], ["multiple", *ratios]
    return {"overhead": format_table(["forward and backward", *records], rows)}
