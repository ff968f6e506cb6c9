"""Each option that affects speed, against the same call without it on the same graph."""

from collections.abc import Callable
from functools import lru_cache

import pytest
import torch
from torch_geometric.explain.algorithm.utils import set_masks

import jacobiconv_fast as jf
from bench import graphs
from bench.store import Cases, Record
from bench.tables import format_table
from bench.timing import Measure, format_ms, format_speedup

GRAPHS, REPETITIONS = ("cora", "coauthor_cs", "email_enron"), 5
# Each column of the table, and the option whose time it is a multiple of.
BASELINES = {
    "learn_ab": "default",
    "Favard": "default",
    "OptBasis": "default",
    "raw weights": "default",
    "learnt weights": "raw weights",
    "edge mask": "raw weights",
    "APPNP with dropout": "APPNP",
    "compiled": "default",
}
OPTIONS = tuple(dict.fromkeys([*BASELINES.values(), *BASELINES]))
# The layer for a width. Every other option runs `JacobiProp(width)`.
LAYERS: dict[str, Callable[[int], torch.nn.Module]] = {
    "learn_ab": lambda width: jf.JacobiProp(width, learn_ab=True),
    "Favard": jf.FavardProp,
    "OptBasis": jf.OptBasisProp,
    "APPNP": lambda width: jf.APPNP(10, 0.1),
    "APPNP with dropout": lambda width: jf.APPNP(10, 0.1, dropout=0.5),
}


@lru_cache(maxsize=len(OPTIONS))
def build_pass(name: str, option: str, device: torch.device) -> Callable[[], None]:
    edge_index, nodes = graphs.load_graph(name, False, device)
    width = graphs.SIZES[name].width
    layer = LAYERS.get(option, jf.JacobiProp)(width).to(device)
    x, grad = torch.randn(2, nodes, width, device=device)
    inputs, graph = [x.requires_grad_(), *layer.parameters()], [layer.prepare(edge_index)]
    learnt = None  # a tensor with a value for each edge, which changes in each step
    if "raw weights" in (option, BASELINES.get(option)):
        graph = [edge_index, torch.rand(edge_index.shape[1], device=device) + 0.5]
    if option == "learnt weights":
        learnt = graph[1]
    elif option == "edge mask":
        learnt = torch.nn.Parameter(torch.randn_like(graph[1]))
        set_masks(layer, learnt, edge_index)
    elif option == "compiled":
        torch.compiler.reset()
        layer = torch.compile(layer, mode="reduce-overhead" if device.type == "cuda" else None)
    if learnt is not None:
        inputs.append(learnt.requires_grad_())

    def run() -> None:
        if learnt is not None:
            learnt.detach().add_(1e-3)
        torch.autograd.grad(layer(x, *graph), inputs, grad)

    for _ in range(4):  # The compiler warms up and records before it replays.
        run()
    return run


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("repetition", range(REPETITIONS))
@pytest.mark.parametrize("name", GRAPHS)
def test_option(
    measure: Measure, device: torch.device, name: str, repetition: int, option: str
) -> None:
    measure(build_pass(name, option, device), name, option, 0.03)


def format_ratio(records: dict[str, Record], option: str) -> str:
    """The time of `option` as a multiple of its baseline's. A dash if either was not measured."""
    if not {option, BASELINES[option]} <= records.keys():
        return "-"
    return format_speedup(records[BASELINES[option]], records[option], digits=2)


def build_tables(cases: Cases) -> dict[str, str]:
    rows = [["default, ms", "", *(format_ms(records["default"]) for records in cases.values())]]
    for option, baseline in BASELINES.items():
        rows.append([option, baseline, *(format_ratio(r, option) for r in cases.values())])
    return {"options": format_table(["option", "as a multiple of", *cases], rows)}
