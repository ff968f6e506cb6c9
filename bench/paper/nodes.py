"""Node classification: Tables 2, 3, 6 and 9, and a hyperparameter search."""

import math
from functools import lru_cache
from pathlib import Path
from statistics import mean
from typing import Any

import pytest
import torch
from torch_geometric.data import Data

from bench.graphs import DATA_DIRECTORY
from bench.paper import OPT_IN, PUBLISHED
from bench.store import Record, ResultCache, Results
from bench.tables import format_table
from jacobiconv_fast import use_backend
from jacobiconv_fast.training import DATASETS, Settings, fit, load_data
from jacobiconv_fast.training.results import compute_mean_and_margin
from jacobiconv_fast.training.settings import Preset, resolve_settings

Score = tuple[float, float]  # mean accuracy and its 95% margin, in points

GRAPHS = [name for name in DATASETS if name != "pubmed"]
ABLATED = ["texas", "cora", "chameleon", "squirrel"]
BASELINES = ["gcn", "sgc", "appnp", "chebynet", "gprgnn", "bernnet"]
BASES = ["monomial", "chebyshev", "bernstein", "jacobi"]
VARIANTS = [*BASES, "unifilter", "nl-res", "nl", "learnable", "random", "fullcoef"]

# The reported seeds run in two batches, so that an interruption loses at most five.
SEED_BATCHES = {"0-4": range(5), "5-9": range(5, 10)}

# Candidates, selected by validation accuracy in short runs on splits that are not reported.
_DECAYS = [{"weight_decay": decay} for decay in (0.0, 5e-4)]
CHOICES = {
    **{model: [{"gamma_max": value} for value in (0.5, 1.0, 1.5, 2.0)] for model in BASES},
    **dict.fromkeys(BASELINES, _DECAYS),
    **{
        model: [decay | {"alpha": alpha} for decay in _DECAYS for alpha in (0.1, 0.9)]
        for model in ("appnp", "gprgnn")
    },
}
# The total node count of a trial's splits. Accuracy on a small graph has high variance.
_SEARCH_NODES, _MAX_SEARCH_SEEDS = 13_000, 16
_SEARCH_FIELDS = "seconds", "seeds", "trials", "pruned"


def get_data_path(graph: str) -> Path:
    """The paper's Cornell is the one from before Geom-GCN corrected its features in 2022."""
    return DATA_DIRECTORY / ("cornell_2020.npz" if graph == "cornell" else f"{graph}.npz")


@lru_cache(maxsize=1)
def load_dataset(graph: str) -> Data:
    """Load from `DATA_DIRECTORY` if the file exists and has features, or else through PyG."""
    data = load_data(get_data_path(graph)) if get_data_path(graph).exists() else None
    return data if data is not None and "x" in data else load_data(graph)


def resolve_protocol(preset: str | None = None, **settings: Any) -> Settings:
    """`settings` under the paper's split and preprocessing, which the named presets also carry."""
    chosen = resolve_settings(preset, **settings | {"split": "paper", "scale_features": False})
    return chosen.fill_dropout()


def _list_graphs(defaults: list[str]) -> list[Any]:
    """Every data set as a test parameter. One outside `defaults` runs only if -k selects it."""
    return [pytest.param(g, marks=() if g in defaults else OPT_IN) for g in DATASETS]


@pytest.mark.parametrize("graph", _list_graphs(GRAPHS))
def test_jacobiconv(result_cache: ResultCache, device: torch.device, graph: str) -> None:
    _run_model(result_cache, device, graph, "jacobiconv")


@pytest.mark.parametrize("graph", _list_graphs(["cora"]))
def test_reference(result_cache: ResultCache, device: torch.device, graph: str) -> None:
    with use_backend("reference"):
        run_seeds(result_cache, device, graph, "reference", {"preset": graph})


@pytest.mark.parametrize("model", VARIANTS + BASELINES)
@pytest.mark.parametrize("graph", _list_graphs(ABLATED))
def test_model(result_cache: ResultCache, device: torch.device, graph: str, model: str) -> None:
    _run_model(result_cache, device, graph, model)


@pytest.mark.parametrize("graph", _list_graphs(GRAPHS))
def test_tuned(
    result_cache: ResultCache, device: torch.device, pytestconfig: pytest.Config, graph: str
) -> None:
    """Search for --tune-seconds from the paper's settings, and run ten seeds of the best trial."""
    case, seconds = f"chosen/{graph}/tuned", pytestconfig.option.tune_seconds
    tuning = result_cache.get_or_compute(case, tune_settings, device, graph, graph, seconds)
    if tuning["val_accuracy"] > tuning["first_val_accuracy"]:
        run_seeds(result_cache, device, graph, "tuned", tuning["settings"])
    else:  # No trial improved on the paper's settings.
        _run_model(result_cache, device, graph, "jacobiconv")


def _run_model(cache: ResultCache, device: torch.device, graph: str, model: str) -> None:
    """Run ten seeds of `model`. JacobiConv and its variants start from the graph's preset."""
    settings = {"model": model, "preset": None if model in BASELINES else graph}
    if model in CHOICES:
        case = f"chosen/{graph}/{model}"
        settings |= cache.get_or_compute(case, _select_settings, device, graph, settings)
    run_seeds(cache, device, graph, model, settings)


def run_seeds(
    cache: ResultCache, device: torch.device, graph: str, label: str, settings: Record
) -> None:
    for batch, seeds in SEED_BATCHES.items():
        case = f"nodes/{graph}/{label}/{batch}"
        cache.get_or_compute(case, _compute_accuracies, device, graph, seeds, settings)


def _compute_accuracies(device: torch.device, graph: str, seeds: range, settings: Record) -> Record:
    result = fit(load_dataset(graph), resolve_protocol(**settings), seeds=seeds, device=device)
    return {
        "test": [round(value, 5) for value in result.test_accuracy],
        "val": [round(value, 5) for value in result.val_accuracy],
        "epochs": result.epochs,
        "parameters": result.best.num_parameters,
    }


def _select_settings(device: torch.device, graph: str, settings: Record) -> Record:
    def compute_score(choice: Record) -> float:
        data, candidate = load_dataset(graph), resolve_protocol(**settings, **choice)
        return mean(fit(data, candidate, seeds=(100, 101), epochs=200, device=device).val_accuracy)

    return max(CHOICES[settings["model"]], key=compute_score)


def count_search_seeds(graph: str) -> int:
    return min(math.ceil(_SEARCH_NODES / load_dataset(graph).num_nodes), _MAX_SEARCH_SEEDS)


def tune_settings(device: torch.device, graph: str, start: Preset, seconds: float) -> Record:
    from jacobiconv_fast.training.tuning import tune

    data, seeds = load_dataset(graph), count_search_seeds(graph)
    tuning = tune(data, start, trials=None, seconds=seconds, seeds=seeds, device=device)
    search = {"settings": tuning.settings.model_dump(), "seconds": seconds, "seeds": seeds}
    fields = ("val_accuracy", "first_val_accuracy", "trials", "pruned")
    return {name: getattr(tuning, name) for name in fields} | search


def get_seed_values(results: Results, graph: str, label: str, field: str) -> list[float] | None:
    """The value of `field` for each of the ten seeds, or None unless all have run."""
    batches = [results.get(f"nodes/{graph}/{label}/{batch}") for batch in SEED_BATCHES]
    return [value for batch in batches for value in batch[field]] if all(batches) else None


def _compute_scores(results: Results, label: str) -> dict[str, Score]:
    lists = {graph: get_seed_values(results, graph, label, "test") for graph in DATASETS}
    return {
        g: compute_mean_and_margin([100 * v for v in values])
        for g, values in lists.items()
        if values
    }


def _get_published(graph: str, label: str) -> Score | None:
    return PUBLISHED[f"nodes/{graph}"].get(label)


def _format_score(score: Score | None) -> str:
    return "–" if score is None else f"{score[0]:.2f} ± {score[1]:.2f}"


def compare_with_paper(results: Results, label: str) -> dict[str, list[str]]:
    """Our score, that of the paper's JacobiConv, and the gap: by graph, and then for "mean"."""
    scores = _compute_scores(results, label)
    pairs = {graph: (scores[graph], _get_published(graph, "jacobiconv")) for graph in scores}
    cells = {
        graph: [_format_score(ours), _format_score(published), f"{ours[0] - published[0]:+.2f}"]
        for graph, (ours, published) in pairs.items()
    }
    if pairs:
        ours, published = (mean(pair[side][0] for pair in pairs.values()) for side in (0, 1))
        cells["mean"] = [f"**{ours:.2f}**", f"{published:.2f}", f"{ours - published:+.2f}"]
    return cells


def _build_comparison(results: Results) -> str:
    overlaps = {}
    for graph, ours in _compute_scores(results, "jacobiconv").items():
        published = _get_published(graph, "jacobiconv")
        overlaps[graph] = "yes" if abs(ours[0] - published[0]) <= ours[1] + published[1] else "no"
    cells = compare_with_paper(results, "jacobiconv")
    rows = ([graph, *cells[graph], overlaps.get(graph, "")] for graph in cells)
    return format_table(["graph", "ours", "paper", "gap", "intervals overlap"], rows)


def _build_tuned(results: Results) -> str:
    before, rows, scores = _compute_scores(results, "jacobiconv"), [], []
    for graph in (graph for graph in DATASETS if f"chosen/{graph}/tuned" in results):
        tuning = results[f"chosen/{graph}/tuned"]
        gain = 100 * (tuning["val_accuracy"] - tuning["first_val_accuracy"])
        after = _compute_scores(results, "tuned") if gain else before
        search = *(f"{tuning[key]:g}" for key in _SEARCH_FIELDS), f"{gain:+.2f}"
        rows.append([graph, *search, _format_score(after.get(graph))])
        scores.append(after.get(graph))
    if scores and all(scores):
        rows.append(["mean", *[""] * len(search), f"{mean(score[0] for score in scores):.2f}"])
    return format_table(["graph", *_SEARCH_FIELDS, "validation gain", "tuned"], rows)


def _build_models(results: Results, *labels: str) -> str:
    """A row for each of `labels`, and a column for each graph that has a score for one."""
    scores = {label: _compute_scores(results, label) for label in labels}
    graphs = [graph for graph in DATASETS if any(graph in scores[label] for label in labels)]

    def format_cell(graph: str, label: str) -> str:
        text, published = _format_score(scores[label].get(graph)), _get_published(graph, label)
        return f"{text} ({published[0]:.2f})" if published else text

    rows = ([label, *(format_cell(graph, label) for graph in graphs)] for label in labels)
    return format_table(["model", *graphs], rows)


def _build_choices(results: Results) -> str:
    labels = [*BASES, *BASELINES]
    graphs = [g for g in DATASETS if any(f"chosen/{g}/{label}" in results for label in labels)]
    rows = []
    for label in labels:
        choices = [results.get(f"chosen/{graph}/{label}", {}) for graph in graphs]
        cells = (", ".join(f"{value:g}" for value in choice.values()) or "–" for choice in choices)
        names = ", ".join(f"`{name}`" for name in CHOICES[label][0])
        rows.append([f"{label}: {names}", *cells])
    return format_table(["chosen", *graphs], rows)


def build_tables(results: Results) -> dict[str, str]:
    return {
        "paper-jacobiconv": _build_comparison(results),
        "paper-reference": _build_models(results, "reference"),
        "paper-tuned": _build_tuned(results),
        "paper-baselines": _build_models(results, *BASELINES),
        "paper-variants": _build_models(results, *VARIANTS),
        "paper-chosen": _build_choices(results),
    }
