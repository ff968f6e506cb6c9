"""The search behind the `best-*` presets, on validation scores only, and their test accuracy."""

import json
from pathlib import Path
from statistics import mean

import pytest
import torch

from bench.paper import nodes
from bench.store import Record, ResultCache, Results
from bench.tables import format_table
from jacobiconv_fast.training import MODELS, PRESETS, Settings, fit
from jacobiconv_fast.training.tuning import FIRST_SEED

# Those of `favard` and `optbasis` follow the settings that Guo and Wei (2023) released.
STARTS = json.loads(Path(__file__).with_name("search_starts.json").read_text())
# An epoch on these graphs takes several times as long, so they try two starts and tune one.
_SLOW_GRAPHS, _SLOW_GRAPH_STARTS = ("computers", "photo", "squirrel"), (3, 6)
# The best trial of a search is partly luck, so the finalists are compared on other splits.
_FINAL_SEED = 2 * FIRST_SEED


@pytest.mark.parametrize("graph", nodes.GRAPHS)
def test_search(
    result_cache: ResultCache, device: torch.device, pytestconfig: pytest.Config, graph: str
) -> None:
    """Tune the best start of the two best models, and compare both with the tuned JacobiConv."""
    compute, seconds = result_cache.get_or_compute, pytestconfig.option.tune_seconds
    seed_count = nodes.count_search_seeds(graph)
    seeds = range(FIRST_SEED, FIRST_SEED + seed_count)
    starts = [
        compute(f"start/{graph}/{i}", _validate, device, graph, nodes.resolve_protocol(**s), seeds)
        for i, s in enumerate(STARTS)
        if graph not in _SLOW_GRAPHS or i in _SLOW_GRAPH_STARTS
    ]
    best_starts: dict[str, Settings] = {}
    for start in sorted(starts, key=lambda start: -start["val"]):
        best_starts.setdefault(start["settings"]["model"], Settings(**start["settings"]))
    tunings = [
        ResultCache("nodes", result_cache.directory).get_or_compute(
            f"chosen/{graph}/tuned", nodes.tune_settings, device, graph, graph, seconds
        )
    ]
    for model, start in list(best_starts.items())[: 1 if graph in _SLOW_GRAPHS else 2]:
        case = f"tuned/{graph}/{model}"
        tunings.append(compute(case, nodes.tune_settings, device, graph, start, seconds))
    seeds = range(_FINAL_SEED, _FINAL_SEED + 2 * seed_count)
    for settings in (nodes.resolve_protocol(**tuning["settings"]) for tuning in tunings):
        compute(f"final/{graph}/{settings.model}", _validate, device, graph, settings, seeds)


@pytest.mark.parametrize("graph", nodes.GRAPHS)
def test_preset(result_cache: ResultCache, device: torch.device, graph: str) -> None:
    """Write the winner of the search as the graph's preset, and run that on seeds 0 to 9."""
    if (winner := _find_winner(result_cache.results, graph)) is None:
        pytest.skip(f"the search on {graph} has not run")
    path = PRESETS[graph].with_stem(f"best-{graph}")
    path.write_text(json.dumps(winner, indent=2) + "\n")
    nodes.run_seeds(result_cache, device, graph, "best", {"preset": str(path)})


def _validate(device: torch.device, graph: str, settings: Settings, seeds: range) -> Record:
    """The mean validation accuracy, and the fields that apply to the model. Divergence scores 0."""
    try:
        accuracy = mean(
            fit(nodes.load_dataset(graph), settings, seeds=seeds, device=device).val_accuracy
        )
    except FloatingPointError:
        accuracy = 0.0
    fields = {"model", "K", "scale_features", "split", *MODELS[settings.model].tunable}
    return {"val": round(accuracy, 5), "settings": settings.model_dump(include=fields)}


def _find_winner(results: Results, graph: str) -> Record | None:
    """The settings of the finalist with the best validation accuracy, if there is one."""
    finalists = [record for case, record in results.items() if case.startswith(f"final/{graph}/")]
    return max(finalists, key=lambda record: record["val"])["settings"] if finalists else None


def build_tables(results: Results) -> dict[str, str]:
    rows = []
    for graph, cells in nodes.compare_with_paper(results, "best").items():
        winner = _find_winner(results, graph)
        names = (
            [f"`best-{graph}`", winner["model"], str(winner["K"])] if winner else [graph, "", ""]
        )
        rows.append([*names, *cells])
    return {"paper-best": format_table(["preset", "model", "K", "ours", "paper", "gap"], rows)}
