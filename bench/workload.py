"""A filter's benchmark case, and its implementations, for the suites that time `JacobiProp`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import jacobiconv_fast as jf
from bench import baselines, graphs

A, B = 1.5, -0.25
MODELS = "APPNP", "GPRGNN", "BernNet"
MODEL_VARIANTS = [f"{model} {form}" for model in MODELS for form in ("ours", "edges", "csr")]


@dataclass(frozen=True)
class Case:
    graph: str
    width: int
    K: int = 10
    variant: str = ""  # weighted, directed, float64 or forward

    @property
    def repetitions(self) -> int:
        """Machine speed drifts, so short runs of ours and unfused are interleaved this often."""
        work = graphs.SIZES[self.graph].edge_count * max(self.width, 8) * self.K
        return 5 if work < 1e8 else 3 if work < 1e9 else 1

    def __str__(self) -> str:
        return f"{self.graph}, width {self.width}, K={self.K}{self.variant and ', '}{self.variant}"


def list_default_cases(names: Iterable[str]) -> list[Case]:
    return [Case(name, graphs.SIZES[name].width) for name in names]


class Workload:
    """One case's inputs, and each implementation's forward and backward pass on them."""

    def __init__(self, case: Case, device: torch.device) -> None:
        torch.manual_seed(0)
        self.case, self.device, is_directed = case, device, case.variant == "directed"
        self.edge_index, self.node_count = graphs.load_graph(case.graph, is_directed, device)
        self.dtype = torch.float64 if case.variant == "float64" else torch.float32
        edge_count, shape = self.edge_index.shape[1], (self.node_count, case.width)
        self.weight = torch.rand(edge_count, device=device) if case.variant == "weighted" else None
        self.x, self.grad = torch.randn(2, *shape, dtype=self.dtype, device=device)
        self.x.requires_grad_(case.variant != "forward")
        self._runs: dict[str, Callable[[], object]] = {}
        self._expected: dict[str, tuple[Tensor, ...]] = {}

    @cached_property
    def matrices(self) -> tuple[Tensor, Tensor]:
        edges = self.edge_index, self.weight
        return baselines.normalize_adjacency(*edges, self.node_count, self.dtype)

    def build_pass(self, layer: torch.nn.Module, *graph: Any) -> Callable[[], tuple[Tensor, ...]]:
        """A forward and backward pass that returns the result and every gradient."""
        x, grad = self.x, self.grad
        inputs = [x, *layer.to(self.device, self.dtype).parameters()]

        def run_pass() -> tuple[Tensor, ...]:
            z = layer(x, *graph)
            return z, *torch.autograd.grad(z, inputs, grad)

        return run_pass if x.requires_grad else torch.no_grad()(lambda: (layer(x, *graph),))

    def build_run(self, implementation: str) -> Callable[[], tuple[Tensor, ...]]:
        name, _, form = implementation.partition(" ")
        settings = self.case.width, self.case.K, A, B
        if name == "unfused":
            product = form if form in baselines.PRODUCTS else "addmm"
            return self.build_pass(baselines.Unfused(self.matrices, *settings, product=product))
        if name == "plain":
            return self.build_pass(baselines.Plain(self.matrices, *settings))
        if implementation in MODEL_VARIANTS:
            return self._build_model_run(name, form)
        layer, edges = jf.JacobiProp(*settings), (self.edge_index, self.weight)
        if form == "raw":
            return self.build_pass(layer, *edges)
        optimize = "optimized" in form
        return self.build_pass(layer, layer.prepare(*edges, self.node_count, optimize=optimize))

    def _build_model_run(self, name: str, form: str) -> Callable[[], tuple[Tensor, ...]]:
        K = self.case.K
        if form == "ours":
            layer_class = {"APPNP": jf.APPNP, "GPRGNN": jf.GPRProp}.get(name)
            layer = layer_class(K, 0.1) if layer_class else jf.BernProp(K)
            graph = [layer.prepare(self.edge_index, None, self.node_count)]
        else:
            # Normalised once, as `cached=True` does. BernNet's Laplacian drops the loops.
            edges = self.edge_index
            edges = edges[:, edges[0] != edges[1]] if name == "BernNet" else edges
            graph = list(gcn_norm(edges, None, self.node_count, add_self_loops=name != "BernNet"))
            graph = [baselines.to_csr(*graph, self.node_count)] if form == "csr" else graph
            appnp = torch_geometric.nn.APPNP(K, 0.1, normalize=False)
            layer = appnp if name == "APPNP" else getattr(baselines, name)(K)
        for parameter in layer.parameters():
            parameter.data = torch.linspace(1, 0.1, K + 1)
        return self.build_pass(layer, *graph)

    def get_checked_run(self, implementation: str) -> Callable[[], object]:
        """Return the cached pass of `implementation`. The first call builds and checks it."""
        if implementation not in self._runs:
            self._runs[implementation] = run = self.build_run(implementation)
            self._check_results(implementation, run())
            if implementation.endswith("replayed"):
                with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
                    results = run()
                captured.replay()
                self._check_results(implementation, results)
                self._runs[implementation] = lambda _inputs=run: captured.replay()
        return self._runs[implementation]

    def _check_results(self, implementation: str, results: tuple[Tensor, ...]) -> None:
        """Compare `results` with those of the first implementation of the same filter."""
        family = implementation.split()[0] if implementation in MODEL_VARIANTS else "Jacobi"
        # A retained autograd graph would bind x to this stream, and break a later capture.
        results = tuple(result.detach() for result in results)
        first_results = self._expected.setdefault(family, results)
        for result, expected in zip(results, first_results, strict=True):
            assert (result - expected).norm() <= 1e-3 * expected.norm()


@lru_cache(maxsize=1)
def get_workload(case: Case, device: torch.device) -> Workload:
    return Workload(case, device)
