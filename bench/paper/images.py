"""Learning filters on images: Tables 1 and 8, and Figure 5. The 50 images are 50 channels."""

import itertools
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.functional import pad

import jacobiconv_fast as jf
from bench import ROOT
from bench.graphs import DATA_DIRECTORY
from bench.paper import PUBLISHED
from bench.store import Record, ResultCache, Results
from bench.tables import format_table
from jacobiconv_fast.bases import pcd

RESPONSES = {
    "low": lambda lam: np.exp(-10 * lam**2),
    "high": lambda lam: 1 - np.exp(-10 * lam**2),
    "band": lambda lam: np.exp(-10 * (lam - 1) ** 2),
    "reject": lambda lam: 1 - np.exp(-10 * (lam - 1) ** 2),
    "comb": lambda lam: np.abs(np.sin(np.pi * lam)),
}
# a, b, gamma_max and weight decay, from the paper's released code
SETTINGS = {
    "low": (-0.75, 0.75, 1.0, 1e-4),
    "high": (-0.85, 0.95, 2.0, 1e-4),
    "band": (-0.75, 0.75, 2.0, 1e-4),
    "reject": (-0.75, 0.5, 2.0, 1e-3),
    "comb": (-0.75, 0.75, 2.0, 0.0),
}
BASES = {
    "jacobi": jf.bases.Jacobi,
    "monomial": lambda a, b: jf.bases.Monomial(),
    "chebyshev": lambda a, b: jf.bases.Chebyshev(kind=2),
    "bernstein": lambda a, b: jf.bases.Bernstein(),
}
K, EPOCHS, CURVE_STRIDE = 10, 1000, 20
_LR_BETA, _LR_THETA = 0.05, 5e-4


@pytest.mark.parametrize("response", RESPONSES)
@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("mode", ["fixed", "pcd"])
def test_filter(result_cache: ResultCache, mode: str, basis: str, response: str) -> None:
    case = f"images/{mode}/{basis}/{response}"
    result_cache.get_or_compute(case, _fit_best_gamma, response, basis, mode == "pcd")


def compute_exact_filters(edge_index: np.ndarray, images: np.ndarray) -> dict[str, np.ndarray]:
    """Each of `RESPONSES` on a square grid of even side, through the Laplacian's eigenvectors.

    The Laplacian commutes with both reflections of the grid, so it splits into four blocks of a
    quarter of the size, whose eigendecompositions take a sixteenth of the time.
    """
    nodes, side = len(images), round(len(images) ** 0.5)
    weights = np.bincount(edge_index[0])[edge_index].prod(0) ** -0.5
    adjacency = scipy.sparse.csr_array((weights, tuple(edge_index)), (nodes, nodes))
    half = np.eye(side)[:, : side // 2]
    projections = [scipy.sparse.csr_array((half + sign * half[::-1]) / 2**0.5) for sign in (1, -1)]
    filtered = {name: np.zeros(images.shape) for name in RESPONSES}
    for rows, columns in itertools.product(projections, projections):
        projection = scipy.sparse.kron(rows, columns)
        block = projection.T @ adjacency @ projection
        residual = adjacency @ projection - projection @ block
        assert abs(residual).max() < 1e-12, "edge_index is not a square grid"
        z, vectors = np.linalg.eigh(block.toarray())
        spectrum = vectors.T @ (projection.T @ images)
        for name, response in RESPONSES.items():
            filtered[name] += projection @ (vectors @ (response(1 - z)[:, None] * spectrum))
    return filtered


@cache
def load_task() -> tuple[jf.Graph, Tensor, Tensor, dict[str, np.ndarray]]:
    with np.load(DATA_DIRECTORY / "grid_images.npz") as file:
        edge_index, images, mask = file["edge_index"], file["images"], file["mask"]
    graph, targets = jf.Graph(torch.tensor(edge_index)), compute_exact_filters(edge_index, images)
    return graph, torch.tensor(images).double(), torch.tensor(mask), targets


def _fit_best_gamma(response: str, basis: str, learn_theta: bool) -> Record:
    """Jacobi uses the paper's gamma_max. As in the paper, the other bases use the best of four."""
    choices = [SETTINGS[response][2]] if basis == "jacobi" else [0.5, 1.0, 1.5, 2.0]
    fits = (fit_filter(response, basis, learn_theta, gamma_max) for gamma_max in choices)
    return min(fits, key=lambda result: result["loss"])


def fit_filter(
    response: str, basis: str, learn_theta: bool, gamma_max: float, ab: tuple[float, ...] = ()
) -> Record:
    """Return the mean over images of the minimum squared error, and the mean loss curve.

    The signal is fixed, so its terms are computed once. The error is then a quadratic form in the
    coefficients, and an epoch does not read the pixels.
    """
    graph, x, mask, targets = load_task()
    *tuned_ab, _, decay = SETTINGS[response]
    terms = jf.poly_stack(x, graph, K, BASES[basis](*ab or tuned_ab))
    columns = torch.cat([terms, -torch.tensor(targets[response])[:, None]], 1)[mask]
    gram = torch.einsum("njc,nkc->jkc", columns, columns)
    beta = x.new_ones(K + 1, x.shape[1], requires_grad=True)
    theta = x.new_full((K, x.shape[1]), min(1 / gamma_max, 1), requires_grad=learn_theta)
    groups = [{"params": [beta], "lr": _LR_BETA}, {"params": [theta], "lr": _LR_THETA}]
    optimizer = torch.optim.Adam(groups, weight_decay=decay, fused=True)
    losses = x.new_empty(EPOCHS, x.shape[1])
    for epoch in range(EPOCHS):
        alpha = pad(pcd.scale_coefficients(beta, theta, gamma_max), (0, 0, 0, 1), value=1.0)
        errors = (gram * alpha * alpha[:, None]).sum((0, 1))
        losses[epoch] = errors.detach()
        optimizer.zero_grad()
        errors.sum().backward()
        optimizer.step()
    curve = losses.mean(1)[::CURVE_STRIDE].tolist()
    return {
        "gamma_max": gamma_max,
        "loss": float(f"{losses.amin(0).mean():.4g}"),
        "curve": [float(f"{value:.3g}") for value in curve],
    }


def _build_losses(results: Results, mode: str) -> str:
    def format_cell(basis: str, response: str) -> str:
        ours = results.get(f"images/{mode}/{basis}/{response}")
        published = PUBLISHED[f"images/{mode}/{basis}"][response]
        digits = "#.4g" if published >= 1 else ".4f"
        return f"{ours['loss']:{digits}} ({published:{digits}})" if ours else "–"

    rows = ([basis, *(format_cell(basis, name) for name in RESPONSES)] for basis in BASES)
    return format_table(["basis", *RESPONSES], rows)


def build_tables(results: Results) -> dict[str, str]:
    return {f"paper-images-{mode}": _build_losses(results, mode) for mode in ("fixed", "pcd")}


def draw_figure(results: Results, results_path: Path) -> None:
    """Draw Figure 5, the loss curves."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.9), layout="constrained")
    panels = figure.subplots(1, len(RESPONSES), sharey=True)
    for panel, response in zip(panels, RESPONSES, strict=True):
        panel.set(title=response, xlabel="epoch", yscale="log")
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.25)
        for basis, color in zip(BASES, ("#0072b2", "#e69f00", "#009e73", "#cc79a7"), strict=True):
            if run := results.get(f"images/fixed/{basis}/{response}"):
                epochs = range(0, EPOCHS, CURVE_STRIDE)
                panel.plot(epochs, run["curve"], color=color, label=basis.title())
    panels[0].set_ylabel("squared error")
    legend_entries = panels[0].get_legend_handles_labels()
    figure.legend(*legend_entries, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(ROOT / "docs" / "figure5.png", dpi=100)
