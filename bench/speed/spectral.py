"""The analysis against a forward pass on a million nodes, and designed filters against PyGSP's."""

from functools import lru_cache, partial
from itertools import product

import numpy as np
import pygsp
import pytest
import scipy.sparse
import torch
from torch import Tensor

import jacobiconv_fast as jf
from bench import graphs
from bench.store import Cases
from bench.tables import format_table
from bench.timing import Measure, compute_speedup, format_ms, format_speedup, get_seconds
from jacobiconv_fast import spectral

ORDER = 30  # PyGSP's default
TIMES = [1.0, 2.0, 4.0, 8.0, 16.0]  # of the heat kernels
ANALYSES = "signal_density", "suggest_ab"
FILTERED = [*product(["cora", "pubmed", "squirrel", "deezer_hu"], (1, 5), (1, 16))]


@lru_cache(maxsize=1)
def prepare_graph(name: str, device: torch.device) -> jf.Graph:
    edge_index, nodes = graphs.load_graph(name)
    return jf.Graph(edge_index.to(device), num_nodes=nodes)


def generate_signal(graph: jf.Graph, width: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(graph.num_nodes, width, dtype=torch.float64, generator=generator)
    return x.to(graph.device)


def run_forward(x: Tensor, graph: jf.Graph, K: int = 10) -> Tensor:
    return jf.poly_filter(x, graph, x.new_ones(K + 1), jf.bases.Jacobi())


@pytest.mark.parametrize("name", ["forward", *ANALYSES])
@pytest.mark.parametrize("repetition", range(2))
@pytest.mark.parametrize("width", [1, 16])
def test_analysis(
    measure: Measure, device: torch.device, width: int, repetition: int, name: str
) -> None:
    graph = prepare_graph("powerlaw_1m", device)
    x = generate_signal(graph, width)
    run = partial(run_forward if name == "forward" else getattr(spectral, name), x, graph)
    if (repetition, name) == (0, "signal_density"):
        torch.testing.assert_close(run().cumulative()[-1], x.square().sum(0))
    measure(run, f"analysis/{width}", name, width=width)


@pytest.mark.parametrize("implementation", ["prepare", "prepare and check"])
def test_symmetry_check(measure: Measure, device: torch.device, implementation: str) -> None:
    """The check runs once for each graph, so it is timed as what it adds to a new graph.

    The graph has weights, because without them its preparation already shows it to be symmetric.
    """
    edge_index, nodes = graphs.load_graph("powerlaw_1m")
    weight = (1.0 + edge_index.sum(0) % 7).to(device)
    edge_index, x = edge_index.to(device), torch.ones(nodes, 1, dtype=torch.float64, device=device)
    function = run_forward if implementation == "prepare" else spectral.chebyshev_moments
    measure(lambda: function(x, jf.Graph(edge_index, weight, nodes), 1), "check", implementation)


@lru_cache(maxsize=1)
def prepare_pygsp_graph(name: str) -> pygsp.graphs.Graph:
    edge_index, nodes = graphs.load_graph(name)
    entries = np.ones(edge_index.shape[1]), edge_index.numpy()
    graph = pygsp.graphs.Graph(scipy.sparse.csr_matrix(entries, (nodes, nodes)), "normalized")
    graph.estimate_lmax("bounds")
    return graph


@pytest.mark.parametrize("implementation", ["ours", "PyGSP"])
@pytest.mark.parametrize("repetition", range(3))
@pytest.mark.parametrize("case", FILTERED, ids=str)
def test_filtering(
    measure: Measure, device: torch.device, case: tuple, repetition: int, implementation: str
) -> None:
    """Both sides fit their coefficients in the call, in float64, on a graph that is prepared."""
    name, filters, width = case
    graph, pygsp_graph = prepare_graph(name, device), prepare_pygsp_graph(name)
    # An isolated node has λ = 1 here, and λ = 0 in PyGSP.
    x = generate_signal(graph, width) * torch.from_numpy(pygsp_graph.d > 0).to(device)[:, None]
    responses = [spectral.heat_kernel(t) for t in TIMES[:filters]]
    kernels = [lambda lam, t=t: np.exp(-t * lam) for t in TIMES[:filters]]
    bank = pygsp.filters.Filter(pygsp_graph, kernels)
    runs = {
        "ours": partial(spectral.filter_bank, x, graph, responses, ORDER),
        "PyGSP": partial(bank.filter, x.cpu().numpy(), method="chebyshev", order=ORDER),
    }
    if (repetition, implementation) == (0, "ours"):
        expected = runs["PyGSP"]().reshape(-1, width, filters)
        np.testing.assert_allclose(runs["ours"]().movedim(0, -1).cpu(), expected, atol=1e-9)
    run, metadata = runs[implementation], {"graph": name, "width": width, "filters": filters}
    measure(run, f"filtering/{name}/{width}/{filters}", implementation, 0.08, **metadata)


def _build_analysis(cases: Cases) -> str:
    checked, unchecked = cases["check"]["prepare and check"], cases["check"]["prepare"]
    check, rows = get_seconds(checked) - get_seconds(unchecked), []
    for case, records in cases.items():
        if case.startswith("analysis/"):
            forward = records["forward"]
            passes = [compute_speedup(forward, records[name]) for name in ANALYSES]
            cells = (f"{count:.1f}" for count in [*passes, check / get_seconds(forward)])
            rows.append([str(forward["width"]), f"{get_seconds(forward):.2f}", *cells])
    header = ["channels", "forward pass, s", "`signal_density`", "`suggest_ab`", "symmetry check"]
    return format_table(header, rows)


def _build_filtering(cases: Cases) -> str:
    rows: dict[str, dict[str, str]] = {}
    for case, records in cases.items():
        if case.startswith("filtering/"):
            ours = records["ours"]
            column = f"C = {ours['width']}, F = {ours['filters']}"
            cell = f"{format_ms(ours)} ms, {format_speedup(ours, records['PyGSP'])}"
            rows.setdefault(ours["graph"], {})[column] = cell
    header = ["graph", *next(iter(rows.values()))]
    return format_table(header, ([graph, *cells.values()] for graph, cells in rows.items()))


def build_tables(cases: Cases) -> dict[str, str]:
    return {
        "spectral-analysis": _build_analysis(cases),
        "spectral-filtering": _build_filtering(cases),
    }
