"""`model="auto"` against the default settings, on heterophilous graphs that did not shape it."""

import shutil
import tempfile
import time
from functools import lru_cache, partial
from pathlib import Path
from statistics import mean

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.datasets import Actor, WebKB

from bench.graphs import DATA_DIRECTORY
from bench.store import Record, ResultCache, Results
from bench.tables import format_table
from jacobiconv_fast.training import fit, load_data

# The number of seeds in one call of `fit`, which selects one model for them all.
GRAPHS = {"minesweeper": 5, "chameleon_filtered": 10, "actor": 5, "texas": 10}
MODELS: dict[str, Record] = {
    "unscaled": {"scale_features": False, "input_dropout": 0.5, "dropout": 0.5},
    "default": {},
    "auto": {"model": "auto"},
}
PYG_DATASETS = {"actor": ("Actor", Actor), "texas": ("", partial(WebKB, name="Texas"))}
PUBLISHED_MINESWEEPER_AUC = 89.7  # of JacobiConv, in Platonov et al., 2023


@lru_cache(maxsize=1)
def load_graph(graph: str) -> Data:
    """With its published masks."""
    if graph in PYG_DATASETS:
        root, create_dataset = PYG_DATASETS[graph]
        with tempfile.TemporaryDirectory() as directory:  # PyG writes beside the raw files.
            shutil.copytree(DATA_DIRECTORY / "pyg", directory, dirs_exist_ok=True)
            return create_dataset(Path(directory, root))[0]
    return load_data(DATA_DIRECTORY / "published" / f"{graph}.npz")


def _list_batches(graph: str) -> dict[str, range]:
    """Ten seeds, by the name of their case. A seed selects a column of the masks."""
    batches = (range(start, start + GRAPHS[graph]) for start in range(0, 10, GRAPHS[graph]))
    return {f"{seeds[0]}-{seeds[-1]}": seeds for seeds in batches}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("graph", "batch"), [(g, b) for g in GRAPHS for b in _list_batches(g)])
def test_selection(
    result_cache: ResultCache, device: torch.device, graph: str, batch: str, model: str
) -> None:
    case, seeds = f"{graph}/{model}/{batch}", _list_batches(graph)[batch]
    result_cache.get_or_compute(case, _run_fit, device, graph, MODELS[model], seeds)


def _run_fit(device: torch.device, graph: str, settings: Record, seeds: range) -> Record:
    """The scores, and the process's CPU time on one thread."""
    data, thread_count = load_graph(graph), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        fit(data, seeds=1, epochs=1, device=device)  # A first call imports modules.
        start = time.process_time()
        result = fit(data, seeds=seeds, device=device, **settings)
        seconds = time.process_time() - start
    finally:
        torch.set_num_threads(thread_count)
    return {
        "metric": result.metric,
        "test": [round(value, 5) for value in result.test_score],
        "val": [round(value, 5) for value in result.val_score],
        "seconds": round(seconds, 2),
        "settings": result.settings.model_dump(exclude_defaults=True),
    }


def build_tables(results: Results) -> dict[str, str]:
    rows, scores = [], []
    for graph in GRAPHS:
        batches = [
            b for b in _list_batches(graph) if all(f"{graph}/{m}/{b}" in results for m in MODELS)
        ]
        if not batches:
            continue
        sides = [[results[f"{graph}/{model}/{batch}"] for batch in batches] for model in MODELS]
        tests = [[value for record in records for value in record["test"]] for records in sides]
        scores.append([100 * mean(values) for values in tests])
        _, default_seconds, seconds = (sum(record["seconds"] for record in side) for side in sides)
        winners = {record["settings"].get("model", "jacobiconv") for record in sides[-1]}
        published = f"{PUBLISHED_MINESWEEPER_AUC}" if graph == "minesweeper" else ""
        description = graph, sides[0][0]["metric"], str(len(tests[0]))
        cells = *(f"{score:.1f}" for score in scores[-1]), published
        ratio = f"{seconds / default_seconds:.1f}×"
        rows.append([*description, *cells, ratio, ", ".join(sorted(winners))])
    if scores:
        means = (f"**{mean(column):.1f}**" for column in zip(*scores, strict=True))
        rows.append(["mean", "", "", *means, "", "", ""])
    header = ["graph", "metric", "splits", *MODELS, "published JacobiConv", "time", "selected"]
    return {"auto-selection": format_table(header, rows)}
