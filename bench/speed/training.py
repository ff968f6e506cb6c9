"""An epoch of training and validation, against the model as it is written without this package."""

from collections.abc import Callable
from functools import lru_cache
from statistics import geometric_mean

import pytest
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout

from bench import baselines
from bench.paper import nodes
from bench.store import Cases, Record, ResultCache
from bench.tables import format_table
from bench.timing import Measure, compute_speedup, format_ms, get_seconds
from jacobiconv_fast.data.edges import get_adjacency, preprocess_edges
from jacobiconv_fast.models import create_model
from jacobiconv_fast.training import Settings
from jacobiconv_fast.training.experiment import Experiment
from jacobiconv_fast.training.settings import resolve_settings

GRAPHS = [graph for graph in nodes.GRAPHS if nodes.get_data_path(graph).exists()]
TABLE_4 = ["jacobiconv", "appnp", "bernnet", "gprgnn"]


class Baseline:
    """One seed of JacobiConv in PyTorch: dense and plain, or sparse with the unfused filter."""

    def __init__(self, graph: str, settings: Settings, sparse: bool, device: torch.device) -> None:
        data, experiment = nodes.load_dataset(graph), get_experiment(graph, device)
        x = torch.nn.functional.normalize(data.x.to_dense().to(device), p=1)
        edges, _ = preprocess_edges(*get_adjacency(data), len(x), True, device)
        matrices = baselines.normalize_adjacency(edges, None, len(x), torch.float32)
        self.settings, self.x = settings, SparseFeatures(x) if sparse else x
        self.y = data.y.to(device)
        self.train, self.val, _ = (part.to(device) for part in experiment.splitter.get_split(0))
        shape = (
            experiment.sizes.out_channels,
            settings.K,
            settings.a,
            settings.b,
            settings.gamma_max,
        )
        self.prop = (baselines.Unfused if sparse else baselines.Plain)(matrices, *shape).to(device)
        self.lin = torch.nn.Linear(x.shape[1], shape[0], device=device)
        parts = {"": self.lin.parameters(), "_theta": self.prop.theta, "_beta": self.prop.beta}
        values = settings.model_dump()
        groups = [
            {"params": part, **{key: values[key + suffix] for key in ("lr", "weight_decay")}}
            for suffix, part in parts.items()
        ]
        self.optimizer = torch.optim.Adam(groups, fused=sparse)

    def compute_logits(self, training: bool) -> Tensor:
        rate = self.settings.input_dropout * training
        if isinstance(self.x, SparseFeatures):
            hidden = self.x.matmul(self.lin.weight.T, rate) + self.lin.bias
        else:
            hidden = self.lin(dropout(self.x, rate, training))
        return self.prop(dropout(hidden, self.settings.dropout, training))

    def run_epoch(self) -> float:
        self.optimizer.zero_grad()
        cross_entropy(self.compute_logits(True)[self.train], self.y[self.train]).backward()
        self.optimizer.step()
        with torch.no_grad():
            return (self.compute_logits(False)[self.val].argmax(1) == self.y[self.val]).sum().item()


class SparseFeatures:
    """Dropout on the stored values of a CSR matrix whose transpose was experiment once."""

    def __init__(self, x: Tensor) -> None:
        self.matrix, self.transpose = (_to_int32_csr(side.to_sparse_csr()) for side in (x, x.T))
        self.order = self.matrix.col_indices().argsort(stable=True).int()

    def matmul(self, weight: Tensor, rate: float) -> Tensor:
        matrices = self.matrix, self.transpose
        if rate:
            values = dropout(self.matrix.values(), rate)
            matrices = map(_to_int32_csr, matrices, (values, values.index_select(0, self.order)))
        return baselines.SparseProduct.apply(weight.contiguous(), *matrices)


def _to_int32_csr(csr: Tensor, values: Tensor | None = None) -> Tensor:
    indices = csr.crow_indices().int(), csr.col_indices().int()
    return torch.sparse_csr_tensor(*indices, csr.values() if values is None else values, csr.shape)


@lru_cache(maxsize=1)
def get_experiment(graph: str, device: torch.device) -> Experiment:
    return Experiment(nodes.load_dataset(graph), nodes.resolve_protocol(), device)


def resolve_timed_settings(graph: str, model: str = "jacobiconv") -> Settings:
    """With early stopping disabled, so that every timed epoch has all of its seeds."""
    preset = graph if model == "jacobiconv" else None
    return nodes.resolve_protocol(preset, model=model, epochs=10**9, patience=10**9)


def build_epoch(graph: str, model: str, seeds: int, device: torch.device) -> Callable[[], None]:
    """One epoch of every seed, in the groups that `fit` makes, and its early-stopping check."""
    experiment, settings = get_experiment(graph, device), resolve_timed_settings(graph, model)
    seed_groups = experiment.partition_seeds(settings, [*range(seeds)])
    groups = [experiment.create_group(settings, members) for members in seed_groups]

    def run_epoch() -> None:
        for group in groups:
            group.train(1)
            if group.epoch % experiment.check_interval == 0:
                group.pop_finished()

    for _ in range(5):  # Layouts are built, and a GPU captures its graph.
        run_epoch()
    return run_epoch


@pytest.fixture(scope="module", params=GRAPHS)
def graph(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.mark.parametrize("implementation", ["plain", "sparse unfused"])
def test_baseline(measure: Measure, device: torch.device, graph: str, implementation: str) -> None:
    baseline = Baseline(graph, resolve_timed_settings(graph), implementation != "plain", device)
    experiment = get_experiment(graph, device)
    normalize = experiment.settings.normalize_features
    settings = resolve_settings(graph, epochs=1, normalize_features=normalize)
    classifier = experiment.train(settings, [0])[0].classifier
    p, data = classifier.parameters, nodes.load_dataset(graph)
    baseline.lin.load_state_dict({"weight": p["weight"].T, "bias": p["bias"][0]})
    baseline.prop.load_state_dict({"beta": p["beta"], "theta": p["theta"][:, 0]})
    expected = classifier.to_module()(data.x, data.edge_index).to(device)
    assert (baseline.compute_logits(False) - expected).norm() <= 1e-4 * expected.norm()
    measure(baseline.run_epoch, f"epoch/{graph}", implementation, seconds=0.5, seeds=1)


@pytest.mark.parametrize("seeds", [10, 1])
def test_ours(measure: Measure, device: torch.device, graph: str, seeds: int) -> None:
    epoch = build_epoch(graph, "jacobiconv", seeds, device)
    measure(epoch, f"epoch/{graph}", f"ours, {seeds}", seconds=0.5, seeds=seeds)


@pytest.mark.parametrize("model", TABLE_4)
def test_model_epoch(measure: Measure, device: torch.device, graph: str, model: str) -> None:
    module = create_model(resolve_timed_settings(graph, model), get_experiment(graph, device).sizes)
    size = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    epochs = nodes.get_seed_values(ResultCache("nodes").results, graph, model, "epochs")
    metadata = {"parameters": size, "epochs": epochs and sum(epochs) / len(epochs)}
    measure(build_epoch(graph, model, 1, device), f"model/{graph}", model, **metadata)


_SPEEDUPS = {
    "ten seeds against plain": ("ours, 10", "plain"),
    "one seed against plain": ("ours, 1", "plain"),
    "ten seeds against sparse": ("ours, 10", "sparse unfused"),
    "one seed against sparse": ("ours, 1", "sparse unfused"),
}
_TIMES = {"plain": "plain", "sparse": "sparse unfused", "one seed": "ours, 1", "of ten": "ours, 10"}


def _build_epochs(cases: Cases) -> str:
    rows, speedups = [], []
    for case, records in cases.items():
        if case.startswith("epoch/"):
            times = [get_seconds(records[n]) / records[n]["seeds"] for n in _TIMES.values()]
            pairs = [(records[ours], records[baseline]) for ours, baseline in _SPEEDUPS.values()]
            speedups.append([compute_speedup(*pair) * pair[0]["seeds"] for pair in pairs])
            cells = [f"{time * 1e3:.3g}" for time in times] + [f"{g:.1f}×" for g in speedups[-1]]
            rows.append([case.split("/")[1], *cells])
    means = [f"**{geometric_mean(column):.1f}×**" for column in zip(*speedups, strict=True)]
    rows.append(["geometric mean", *[""] * len(_TIMES), *means])
    return format_table(["graph", *(f"{name}, ms" for name in _TIMES), *_SPEEDUPS], rows)


def _format_model(record: Record) -> str:
    total_seconds = f"{get_seconds(record) * record['epochs']:.3g}" if record["epochs"] else "–"
    return f"{record['parameters'] / 1e3:.0f}K / {format_ms(record)} / {total_seconds}"


def _build_models(cases: Cases) -> str:
    graphs = {case.split("/")[1]: t for case, t in cases.items() if case.startswith("model/")}
    rows = ([graph, *map(_format_model, records.values())] for graph, records in graphs.items())
    return format_table(["graph", *next(iter(graphs.values()))], rows)


def build_tables(cases: Cases) -> dict[str, str]:
    if not cases:  # No data set was found.
        return {}
    return {"training-epoch": _build_epochs(cases), "training-models": _build_models(cases)}
