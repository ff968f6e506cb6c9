"""The experiments of docs/spectral.md, which always run on the CPU."""

import re
from functools import partial
from itertools import product
from statistics import mean

import pytest
import torch
from torch_geometric.data import Data

from bench import ROOT
from bench.paper import OPT_IN, PUBLISHED, images, nodes
from bench.store import RESULTS_DIRECTORY, Record, ResultCache, Results
from bench.tables import format_table
from jacobiconv_fast import spectral
from jacobiconv_fast.spectral.plots import plot_responses
from jacobiconv_fast.training import fit
from jacobiconv_fast.training.results import compute_mean_and_margin
from jacobiconv_fast.training.settings import resolve_settings
from jacobiconv_fast.training.spectrum import analyze_spectrum, compute_signal

K = 10
TRAINED_GRAPHS = ["cora", "citeseer", "photo", "chameleon", "squirrel", "actor", "texas"]
CHOICES = ["own", "suggested"]
# The paper's N_miss and R_multi in per cent, for the graphs under the limit of `universality`.
TABLE_7 = PUBLISHED["table7"]
# Generated graphs with narrow spectra: the mean degree, and the fraction of intra-class edges.
BLOCK_MODELS = {"blocks_20": (20, 0.25), "blocks_100": (100, 0.12)}


def generate_block_model(degree: int, homophily: float, size: int = 2000, classes: int = 4) -> Data:
    """Random edges that favour their own class, and Gaussian features about a mean for each."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(size) % classes
    source = torch.arange(size).repeat_interleave(degree // 2)
    target = torch.randint(size, source.shape, generator=generator)
    is_intra_class = torch.rand(source.shape, generator=generator) < homophily
    target = (target - y[target] + y[source]).where(is_intra_class, target)
    x = torch.randn(size, 16, generator=generator)
    x += 0.35 * torch.randn(classes, 16, generator=generator)[y]
    return Data(x=x, y=y, edge_index=torch.stack([source, target]))


def count_frequencies(graph: str) -> Record:
    return spectral.universality(*compute_signal(nodes.load_dataset(graph), device="cpu"))._asdict()


def compute_conditions(graph: str) -> Record:
    """For the features as one channel, which is the mean Hessian over a random linear layer."""
    analysis = analyze_spectrum(nodes.load_dataset(graph), K=K, device="cpu")
    numbers = {basis: float(f"{value.item():.4g}") for basis, value in analysis.conditions.items()}
    return {"a": analysis.best.a, "b": analysis.best.b, "condition": numbers}


def train_seeds(graph: str, settings: str, choice: str) -> Record:
    """Ten seeds with the "paper" or "default" `settings`, at their "own" or "suggested" (a, b)."""
    block_model = BLOCK_MODELS.get(graph)
    data = generate_block_model(*block_model) if block_model else nodes.load_dataset(graph)
    chosen = resolve_settings(graph) if settings == "paper" else nodes.resolve_protocol()
    if choice == "suggested":
        a, b = spectral.suggest_ab(*compute_signal(data, device="cpu"), K, shared_filter=True)
        chosen = resolve_settings(chosen, a=a, b=b)
    result = fit(data, chosen, seeds=10, device="cpu")
    return {
        "a": chosen.a,
        "b": chosen.b,
        "val_accuracy": [round(value, 5) for value in result.val_accuracy],
        "test_accuracy": [round(value, 5) for value in result.test_accuracy],
        "epochs": result.epochs,
    }


def fit_image_filter(response: str, choice: str) -> Record:
    """The loss of Table 1, at the paper's "own" (a, b) or at the "suggested" one."""
    graph, x, _, _ = images.load_task()
    a, b, gamma_max, _ = images.SETTINGS[response]
    if choice == "suggested":
        a, b = spectral.suggest_ab(x, graph, K)
    loss = images.fit_filter(response, "jacobi", False, gamma_max, (a, b))["loss"]
    return {"a": a, "b": b, "loss": loss}


CASES = {
    "/".join([name, *arguments]): partial(compute, *arguments)
    for name, compute, *axes in [
        ("table7", count_frequencies, TABLE_7),
        ("conditions", compute_conditions, [*TABLE_7, "computers"]),
        ("image_filter", fit_image_filter, images.RESPONSES, CHOICES),
        ("training", train_seeds, TRAINED_GRAPHS, ["paper", "default"], CHOICES),
        ("training", train_seeds, BLOCK_MODELS, ["default"], CHOICES),
    ]
    for arguments in product(*axes)
}


@pytest.mark.parametrize("case", CASES)
def test_case(result_cache: ResultCache, case: str) -> None:
    result_cache.get_or_compute(case, CASES[case])


@OPT_IN
def test_responses_figure(pytestconfig: pytest.Config) -> None:
    """Draw the figure of `spectrum --plot` for Chameleon's first seed at the paper's settings."""
    directory, data = pytestconfig.option.output_directory, nodes.load_dataset("chameleon")
    directory = ROOT / "docs" if directory == RESULTS_DIRECTORY.resolve() else directory
    directory.mkdir(parents=True, exist_ok=True)
    classifier = fit(data, "chameleon", seeds=1, device="cpu").best
    density = analyze_spectrum(data, classifier, device="cpu").density
    plot_responses(classifier.frequency_response, density).savefig(directory / "responses.png")


def _select_records(results: Results, pattern: str) -> Results:
    """The records whose keys match, by the pattern's one group."""
    matches = (re.fullmatch(pattern, key) for key in sorted(results))
    return {match[1]: results[match[0]] for match in matches if match}


def _select_pairs(results: Results, pattern: str) -> dict[str, tuple[Record, Record]]:
    """The "own" and "suggested" records, where both are stored."""
    own, suggested = (_select_records(results, f"{pattern}/{choice}") for choice in CHOICES)
    return {key: (own[key], suggested[key]) for key in own if key in suggested}


def _format_ab(record: Record) -> str:
    return f"{record['a']:.2f}, {record['b']:.2f}"


def _build_table7(results: Results) -> str:
    rows = []
    for graph, ours in _select_records(results, "table7/(.+)").items():
        missing, percentage = TABLE_7[graph]
        counts = ours["missing"], missing, ours["distinct"], ours["multiple"]
        percentages = 100 * ours["multiple"] / ours["distinct"], percentage
        rows.append([graph, *(f"{n:,}" for n in counts), *(f"{p:.2f}" for p in percentages)])
    header = ["graph", "N_miss", "paper", "distinct", "multiple", "R_multi, %", "paper"]
    return format_table(header, rows)


def _build_conditions(results: Results) -> str:
    def format_cell(value: float) -> str:
        return f"{value:.3g}" if value < 999.5 else f"{value:.1e}".replace("e+0", "e")

    rows = (
        [graph, *map(format_cell, analysis["condition"].values()), _format_ab(analysis)]
        for graph, analysis in _select_records(results, "conditions/(.+)").items()
    )
    header = ["graph", "Monomial", "Chebyshev", "Bernstein", "best Jacobi", "a, b"]
    return format_table(header, rows)


def _build_images(results: Results) -> str:
    rows = (
        [response, *(text for run in runs for text in (_format_ab(run), f"{run['loss']:.3g}"))]
        for response, runs in _select_pairs(results, "image_filter/(.+)").items()
    )
    return format_table(["filter", "searched a, b", "loss", "suggested a, b", "loss"], rows)


def _build_training(results: Results, settings: str, label: str) -> str:
    rows = []
    for graph, (own, suggested) in _select_pairs(results, f"training/(.+)/{settings}").items():
        row = [graph]
        for run in (own, suggested):
            row += [_format_ab(run), f"{100 * mean(run['test_accuracy']):.1f}"]
        for key in ("test_accuracy", "val_accuracy"):
            gains = [100 * (new - old) for old, new in zip(own[key], suggested[key], strict=True)]
            row.append("{:+.1f} ± {:.1f}".format(*compute_mean_and_margin(gains)))
        rows.append(row)
    header = [f"{label} a, b", "test", "suggested a, b", "test", "test gain", "validation gain"]
    return format_table(["graph", *header], rows)


def build_tables(results: Results) -> dict[str, str]:
    return {
        "study-table7": _build_table7(results),
        "study-conditions": _build_conditions(results),
        "study-images": _build_images(results),
        "study-paper-settings": _build_training(results, "paper", "searched"),
        "study-default-settings": _build_training(results, "default", "default"),
    }
