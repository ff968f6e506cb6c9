"""Dense adjacencies against `torch.matmul`, and PageRank against SciPy's power iteration."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import pytest
import scipy.sparse
import torch
from torch import Tensor

import jacobiconv_fast as jf
from bench import graphs
from bench.store import Cases
from bench.tables import format_table
from bench.timing import Measure, format_ms, format_speedup

Runs = dict[str, Callable[[], Tensor]]
K, ALPHA, TOLERANCE, QUERY_COUNT = 10, 0.15, 1e-6, 64
# By name: the shapes of the adjacency and of x.
DENSE = {
    "207 nodes, batch of 64": ((207, 207), (64, 207, 16)),
    "32 graphs of 100 nodes": ((32, 100, 100), (32, 100, 32)),
    "2,000 nodes": ((2000, 2000), (2000, 32)),
}
PAGERANK = ("actor", "dblp", "as_caida", "email_enron", "slashdot")


@lru_cache(maxsize=1)
def build_dense_runs(name: str, is_learnt: bool, device: torch.device) -> Runs:
    matrix_shape, x_shape = DENSE[name]
    adjacency = torch.rand(matrix_shape, device=device).requires_grad_(is_learnt)
    x, beta = (torch.randn(shape, device=device) for shape in (x_shape, (K + 1, x_shape[-1])))
    inputs = [x.requires_grad_(), beta.requires_grad_()] + [adjacency] * is_learnt
    basis, grad = jf.bases.Jacobi(1.0, 1.0), torch.randn_like(x)
    steps = basis.table(K).tolist()

    def filter_with_matmul() -> Tensor:
        scale = adjacency.sum(-1).rsqrt()
        matrix = scale[..., :, None] * adjacency * scale[..., None, :]
        previous, term, z = None, x, beta[0] * x
        for k, (s, _, u) in enumerate(steps, 1):  # t is zero for a = b.
            product = s * torch.matmul(matrix, term)
            previous, term = term, product if previous is None else product - u * previous
            z = z + beta[k] * term
        return z

    def differentiate(z: Tensor) -> Tensor:
        return torch.autograd.grad(z, inputs, grad)[-1]

    return {
        "baseline": lambda: differentiate(filter_with_matmul()),
        "ours": lambda: differentiate(jf.poly_filter(x, adjacency, beta, basis)),
    }


@lru_cache(maxsize=1)
def build_pagerank_runs(name: str, device: torch.device) -> Runs:
    """One-hot queries. SciPy gets a prepared CSR matrix, and stops at the same error bound."""
    edge_index, node_count = graphs.load_graph(name, True)
    restart = torch.zeros(node_count, QUERY_COUNT)
    restart[torch.randint(node_count, (QUERY_COUNT,)), torch.arange(QUERY_COUNT)] = 1
    (source, target), start = edge_index.numpy(), restart.double().numpy()
    degrees = np.bincount(source, minlength=node_count)
    entries = (1 - ALPHA) / degrees[source], (target, source)
    matrix = scipy.sparse.csr_array(entries, (node_count, node_count))
    dangling, inputs = np.flatnonzero(degrees == 0), (edge_index.to(device), restart.to(device))

    def iterate() -> Tensor:
        ranks = start
        while True:
            previous, ranks = ranks, matrix @ ranks
            ranks += start * (ALPHA + (1 - ALPHA) * previous[dangling].sum(0))
            if np.abs(ranks - previous).sum(0).max() * (1 - ALPHA) / ALPHA <= TOLERANCE:
                return torch.from_numpy(ranks)

    return {
        "baseline": iterate,
        "ours": lambda: jf.spectral.compute_pagerank(*inputs, ALPHA, TOLERANCE),
    }


def measure_runs(measure: Measure, runs: Runs, case: str, table: str, implementation: str) -> None:
    result = runs[implementation]().cpu()
    expected = _expected.setdefault(case, result)
    assert (result - expected).norm() <= 1e-3 * expected.norm()
    measure(runs[implementation], case, implementation, 0.1, table=table)


_expected: dict[str, Tensor] = {}  # the first result of each case, which is the baseline's


@pytest.mark.parametrize("implementation", ["baseline", "ours"])
@pytest.mark.parametrize("repetition", range(3))
@pytest.mark.parametrize("is_learnt", [False, True])
@pytest.mark.parametrize("name", DENSE)
def test_dense(
    measure: Measure,
    device: torch.device,
    name: str,
    is_learnt: bool,
    repetition: int,
    implementation: str,
) -> None:
    case = f"{name}, {'learnt' if is_learnt else 'fixed'}"
    measure_runs(measure, build_dense_runs(name, is_learnt, device), case, "dense", implementation)


@pytest.mark.parametrize("implementation", ["baseline", "ours"])
@pytest.mark.parametrize("name", PAGERANK)
def test_pagerank(measure: Measure, device: torch.device, name: str, implementation: str) -> None:
    measure_runs(measure, build_pagerank_runs(name, device), name, "pagerank", implementation)


def build_tables(cases: Cases) -> dict[str, str]:
    rows: dict[str, list[list[str]]] = {"dense": [], "pagerank": []}
    for case, records in cases.items():
        baseline, ours = records["baseline"], records["ours"]
        times = format_ms(baseline), format_ms(ours), format_speedup(ours, baseline, digits=2)
        rows[ours["table"]].append([case, *times])
    headers = {"dense": ["adjacency", "`matmul`, ms"], "pagerank": ["graph", "SciPy, ms"]}
    return {key: format_table([*headers[key], "ours, ms", "speed-up"], rows[key]) for key in rows}
