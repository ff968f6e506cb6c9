"""Writing the terms of a graph of 60 million edges to a file, against MKL's sparse product."""

import os
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.lib.format import open_memmap
from torch import Tensor

import jacobiconv_fast as jf
from bench import graphs, limits
from bench.store import Cases
from bench.tables import format_table
from bench.timing import get_seconds

NODE_COUNT, EDGE_COUNT, FEATURE_COUNT, K = 2_500_000, 60_000_000, 100, 10
BATCH_SIZES = (10_000, 40_000, 160_000)


@cache
def generate_inputs() -> tuple[Tensor, Tensor]:
    half = graphs.generate_power_law(NODE_COUNT, EDGE_COUNT // 2).int()
    return torch.randn(NODE_COUNT, FEATURE_COUNT), torch.cat([half, half.flip(0)], 1)


def build_ours(path: Path) -> Callable[[], object]:
    (x, edge_index), conv = generate_inputs(), jf.JacobiConv(FEATURE_COUNT, 2, K)
    graph = conv.prepare(edge_index, num_nodes=NODE_COUNT)
    return lambda: conv.precompute_terms(x, graph, out=path)


def build_mkl(path: Path, is_node_major: bool) -> Callable[[], object]:
    """The file is ours, or else `[K+1, N, F+1]`, in which each term is one sequential write."""
    x, edge_index = generate_inputs()
    source, target = edge_index.numpy()
    degrees = np.bincount(target, minlength=NODE_COUNT).clip(1).astype(np.float32)
    entries = (degrees[source] * degrees[target]) ** -0.5, (target, source)
    csr = scipy.sparse.csr_array(entries, (NODE_COUNT, NODE_COUNT))
    arrays = map(torch.from_numpy, (csr.indptr, csr.indices, csr.data))
    matrix = torch.sparse_csr_tensor(*arrays, csr.shape)

    def compute_terms() -> Iterator[np.ndarray]:
        term = torch.nn.functional.pad(x, (0, 1), value=1.0)
        previous = torch.zeros_like(term)
        yield term.numpy()
        for s, _, u in jf.bases.Jacobi().table(K).tolist():  # t is zero for a = b.
            previous, term = term, previous.addmm_(matrix, term, beta=-u, alpha=s)
            yield term.numpy()

    def write_node_major() -> None:
        out = open_memmap(path, "w+", np.float32, (NODE_COUNT, K + 1, FEATURE_COUNT + 1))
        for k, term in enumerate(compute_terms()):
            out[:, k] = term

    def write_term_major() -> None:
        with path.open("wb") as file:
            for term in compute_terms():
                term.tofile(file)

    return write_node_major if is_node_major else write_term_major


IMPLEMENTATIONS = {
    "ours": build_ours,
    "MKL, to the same file": partial(build_mkl, is_node_major=True),
    "MKL, one term after another": partial(build_mkl, is_node_major=False),
}


def train_steps(path: Path, batch_size: int) -> None:
    terms, conv = np.load(path, mmap_mode="r"), jf.JacobiConv(FEATURE_COUNT, 47, K)
    for _ in range(3):
        batch = np.sort(np.random.default_rng().integers(NODE_COUNT, size=batch_size))
        conv.forward_terms(terms[batch]).logsumexp(1).mean().backward()


def measure_anonymous_bytes(run: Callable[[], object]) -> int:
    """The peak growth of memory during `run`, apart from the file's cached pages."""
    samples, finished = [limits.read_status_bytes("RssAnon")], threading.Event()

    def sample() -> None:
        while not finished.wait(0.01):
            samples.append(limits.read_status_bytes("RssAnon"))

    threading.Thread(target=sample, daemon=True).start()
    run()
    finished.set()
    return max(samples) - samples[0]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_terms(benchmark: Any, tmp_path: Path, implementation: str) -> None:
    path = tmp_path / "terms.npy"
    run = IMPLEMENTATIONS[implementation](path)
    os.sync()  # Earlier writes would compete for the disk.
    peak = benchmark.pedantic(measure_anonymous_bytes, (run,))
    if implementation == "ours":
        peaks = (measure_anonymous_bytes(partial(train_steps, path, n)) for n in BATCH_SIZES)
        benchmark.extra_info["training_megabytes"] = [round(peak / 1e6) for peak in peaks]
    path.unlink()
    memory = round(peak / generate_inputs()[0].nbytes, 2)
    benchmark.extra_info.update(case="terms", implementation=implementation, memory=memory)


def build_tables(cases: Cases) -> dict[str, str]:
    rows = [
        [name, f"{get_seconds(record):.0f}", f"{record['memory']:.2f}"]
        for name, record in cases["terms"].items()
    ]
    megabytes = map(str, cases["terms"]["ours"]["training_megabytes"])
    header = ["nodes in a batch", *(f"{size:,}" for size in BATCH_SIZES)]
    return {
        "terms": format_table(["terms by", "seconds", "peak memory / that of x"], rows),
        "terms-training": format_table(header, [["peak memory of a step, MB", *megabytes]]),
    }
