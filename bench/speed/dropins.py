"""The drop-ins against PyG's layers: default arguments and a raw `edge_index` on both sides."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from itertools import cycle, product
from statistics import geometric_mean
from types import ModuleType
from typing import Any

import pytest
import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.utils import to_undirected

import jacobiconv_fast as jf
from bench import graphs
from bench.store import Cases
from bench.tables import format_table
from bench.timing import Measure, compute_speedup
from jacobiconv_fast.graph.cache import CAPACITY

Batch = tuple[Any, ...]  # a layer's arguments after x, and then the node count
Step = Callable[[], tuple[Tensor, ...]]
Speedups = dict[tuple[str, str], float]  # by row and layer

LIBRARIES = {"PyG": pyg, "ours": jf}
# The arguments that have no default, from the widths of the input and the output.
LAYERS = {
    "APPNP": lambda inputs, outputs: (10, 0.1),
    "SGConv": lambda inputs, outputs: (inputs, outputs),
    "SSGConv": lambda inputs, outputs: (inputs, outputs, 0.1),
    "TAGConv": lambda inputs, outputs: (inputs, outputs),
    "ChebConv": lambda inputs, outputs: (inputs, outputs, 3),
    "LGConv": lambda inputs, outputs: (),
}
GRAPHS = [name for name in graphs.PAPER if name != "grid_images"]
HIDDEN = 64
FEATURES = {"texas": 1703, "cora": 1433, "pubmed": 500}  # as in the data sets
WIDTHS = (4, 16, 32, 64)
ATOMS = 25


def generate_molecules(count: int, seed: int, atoms: int = ATOMS) -> Batch:
    """A mini-batch of chains with three more bonds each, sorted as PyG collates them."""
    generator = torch.Generator().manual_seed(seed)
    chain = torch.arange(atoms).unfold(0, 2, 1).T.expand(count, 2, atoms - 1)
    start = torch.randint(atoms - 5, (count, 1, 3), generator=generator)
    bonds = torch.cat([chain, torch.cat([start, start + 5], 1)], 2)
    edge_index = (bonds + atoms * torch.arange(count)[:, None, None]).movedim(1, 0).flatten(1)
    return to_undirected(edge_index), count * atoms


def sample_neighbours(seeds: int, seed: int) -> Batch:
    """Two hops of ten directed edges into each node, as `NeighborLoader` samples them."""
    generator = torch.Generator().manual_seed(seed)
    target, nodes = torch.arange(10 * seeds).repeat_interleave(10), 40 * seeds
    return torch.stack([torch.randint(nodes, target.shape, generator=generator), target]), nodes


def add_weights(edge_index: Tensor, nodes: int, is_learnt: bool = False) -> Batch:
    return edge_index, (torch.rand(edge_index.shape[1]) + 0.5).requires_grad_(is_learnt), nodes


def add_lambda_max(edge_index: Tensor, nodes: int) -> Batch:
    """`ChebConv`'s arguments, with a `lambda_max` for each molecule."""
    batch = torch.arange(nodes) // ATOMS
    return edge_index, None, batch, 2 - torch.rand(nodes // ATOMS) / 10, nodes


STREAMS = {
    "32 molecules": lambda seed: generate_molecules(32, seed),
    "128 molecules": lambda seed: generate_molecules(128, seed),
    "256 molecules": lambda seed: generate_molecules(256, seed),
    "sampled neighbours": lambda seed: sample_neighbours(256, seed),
    "32 molecules with weights": lambda seed: add_weights(*generate_molecules(32, seed)),
    "32 molecules with learnt weights": lambda s: add_weights(*generate_molecules(32, s), True),
}
CHEB_STREAMS = {
    "128 molecules with `lambda_max`": lambda seed: add_lambda_max(*generate_molecules(128, seed))
}


@lru_cache(maxsize=1)
def get_stream(name: str) -> list[Batch]:
    """More graphs than the cache holds, so that cycling through them always misses it."""
    return [(STREAMS | CHEB_STREAMS)[name](seed) for seed in range(2 * CAPACITY)]


@lru_cache(maxsize=1)
def build_steps(table: str, row: Any, layer: str, device: torch.device) -> dict[str, Step]:
    """Each library's forward and backward pass on the row's graphs, checked for equality."""
    is_first = table in ("first", "cached")  # The input is the features, which need no gradient.
    if table == "new-graph":
        batches, widths = get_stream(row[0]), (row[1], row[1])
    else:
        batches = [graphs.load_graph(row)]
        widths = (FEATURES[row], graphs.SIZES[row].width) if is_first else (HIDDEN, HIDDEN)
    node_count = batches[0][-1]
    batches = [[t if t is None else t.to(device) for t in graph] for *graph, _ in batches]
    x = torch.randn(node_count, widths[0], device=device, requires_grad=not is_first)
    grad = torch.randn(node_count, widths[1], device=device)
    is_learnt = any(t is not None and t.requires_grad for t in batches[0])
    options = {"cached": True} if table == "cached" else {}

    def build_step(library: ModuleType) -> Step:
        torch.manual_seed(0)
        module = getattr(library, layer)(*LAYERS[layer](*widths), **options).to(device)
        leaves, iterator = [x] * x.requires_grad + list(module.parameters()), cycle(batches)

        def run_step() -> tuple[Tensor, ...]:
            out = module(x, *(graph := next(iterator)))
            return out, *torch.autograd.grad(out, leaves + graph[1:2] * is_learnt, grad)

        return run_step

    jf.clear_cache()
    steps = {name: build_step(library) for name, library in LIBRARIES.items()}
    for actual, expected in zip(steps["ours"](), steps["PyG"](), strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()
    return steps


RUNS = [
    (table, row, layer, library)
    for table, rows, layers, repetition_count in [
        ("hidden", GRAPHS, LAYERS, 1),
        ("first", FEATURES, ("SGConv", "SSGConv", "TAGConv", "ChebConv"), 1),
        ("cached", FEATURES, ("SGConv", "SSGConv"), 3),
        ("new-graph", product(STREAMS, WIDTHS), LAYERS, 2),
        ("new-graph", product(CHEB_STREAMS, WIDTHS), ("ChebConv",), 2),
    ]
    for row, layer, _, library in product(rows, layers, range(repetition_count), LIBRARIES)
]


@pytest.mark.parametrize(("table", "row", "layer", "library"), RUNS, ids=str)
def test_layer(
    measure: Measure, device: torch.device, table: str, row: Any, layer: str, library: str
) -> None:
    title, seconds = (f"{row[0]}, width {row[1]}", 0.02) if table == "new-graph" else (row, 0.06)
    run, case = build_steps(table, row, layer, device)[library], f"{table}: {layer}, {title}"
    measure(run, case, library, seconds, table=table, layer=layer, row=title)


def _build_grid(title: str, speedups: Speedups) -> str:
    rows, layers = (list(dict.fromkeys(keys)) for keys in zip(*speedups, strict=True))
    cells = {case: f"{speedup:.2f}×" for case, speedup in speedups.items()}
    lines = ([row, *(cells.get((row, layer), "") for layer in layers)] for row in rows)
    return format_table([title, *layers], lines)


def _build_summary(hidden: Speedups, first: Speedups) -> str:
    cases = {"hidden layer": [*hidden.items()], "first layer": [*first.items()]}
    cases["both"] = [*hidden.items(), *first.items()]

    def format_mean(speedups: list[tuple[tuple[str, str], float]], column: str) -> str:
        selected = [speedup for (_, layer), speedup in speedups if column in (layer, "all")]
        return f"{geometric_mean(selected):.1f}×" if selected else ""

    columns = [*dict.fromkeys(layer for _, layer in hidden), "all"]
    lines = ([title, *(format_mean(cases[title], c) for c in columns)] for title in cases)
    return format_table(["geometric mean", *columns], lines)


def build_tables(cases: Cases) -> dict[str, str]:
    speedups: dict[str, Speedups] = defaultdict(dict)
    for records in cases.values():
        ours = records["ours"]
        speedups[ours["table"]][ours["row"], ours["layer"]] = compute_speedup(ours, records["PyG"])
    return {
        "drop-ins": _build_summary(speedups["hidden"], speedups["first"]),
        "drop-ins-hidden": _build_grid("hidden layer", speedups["hidden"]),
        "drop-ins-first": _build_grid("first layer", speedups["first"]),
        "drop-ins-cached": _build_grid("`cached=True`", speedups["cached"]),
        "drop-ins-new-graph": _build_grid("new graph on each call", speedups["new-graph"]),
    }
