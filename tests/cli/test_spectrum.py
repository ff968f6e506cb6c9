import json
from unittest import mock

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected
from typer.testing import CliRunner

from jacobiconv_fast import spectral
from jacobiconv_fast.cli import app
from jacobiconv_fast.data.splits import draw_stratified_split
from jacobiconv_fast.training import fit, load_data, load_model, save_model
from jacobiconv_fast.training.spectrum import analyze_spectrum
from tests.oracle import adjacency, assert_close, random_edges, star
from tests.spectral.cases import BASES, compute_dense_conditions, decompose_signal, evaluate_terms

N = 80


def run_spectrum(*arguments):
    return CliRunner().invoke(app, ["spectrum", *map(str, arguments), "--device", "cpu"])


def write_npz(path, x, edge_index):
    np.savez(path, x=x.numpy(), edge_index=edge_index.numpy(), y=np.arange(len(x)) % 3 * 10)
    return path


@pytest.fixture
def graph(tmp_path):
    """A file of a directed graph with word counts, its normalized rows, and its edges."""
    counts, edge_index = (torch.rand(N, 12) < 0.3).float(), random_edges(N, 130)
    path = write_npz(tmp_path / "[bold]graph.npz", counts, edge_index)
    return path, counts / counts.sum(1, keepdim=True).clamp(min=1), to_undirected(edge_index)


def save_trained_model(path, model):
    directory = path.with_name(model)
    save_model(
        fit(load_data(path), model=model, K=4, seeds=1, epochs=5, device="cpu").best, directory
    )
    return directory


def assert_conditions(report, z, components):
    for name in ("monomial", "chebyshev", "bernstein"):
        expected = compute_dense_conditions(
            components, evaluate_terms(BASES[name][1], report["K"], z)
        )
        np.testing.assert_allclose(report["condition"][name], expected, rtol=1e-4)


def test_features_are_row_normalized(graph):
    path, x, edge_index = graph
    report = json.loads(run_spectrum(path, "-K", 6, "--universality", "--json").stdout)
    z, components = decompose_signal(x, adjacency(edge_index, N))
    assert_conditions(report, z, np.linalg.norm(components, axis=1, keepdims=True))
    assert (report["a"], report["b"]) == spectral.suggest_ab(x, edge_index, 6, shared_filter=True)
    assert 2 * np.mean(report["density"]) == pytest.approx(x.square().sum().item())
    assert report["universality"]["distinct"] == len(np.unique(z.round(9)))


@pytest.mark.parametrize(
    "size", [{}, {"num_nodes": 310}, {"y": np.zeros(310)}], ids=["edges", "count", "labels"]
)
def test_featureless_graph_gives_eigenvalue_density(tmp_path, size):
    edge_index, nodes = to_undirected(random_edges(300, 900)), 310 if size else 300
    np.savez(path := tmp_path / "bare.npz", edge_index=edge_index.numpy(), **size)
    report = json.loads(run_spectrum(path, "--json").stdout)
    exact = spectral.signal_density(torch.eye(nodes), edge_index).density.sum(1)
    assert_close(torch.tensor(report["density"][0]), exact, 0.05)
    assert 2 * np.mean(report["density"]) == pytest.approx(nodes)
    assert report["signal"] == "noise"
    assert "White noise in place of features" in run_spectrum(path).stdout


@pytest.mark.parametrize("model", ["jacobiconv", "sgc"])
def test_saved_model_signal_and_operator(graph, model):
    path, _, edge_index = graph
    data = load_data(path)
    train_x = data.x[draw_stratified_split(data.y // 10, 0).train]
    x = (data.x - train_x.mean(0)) / train_x.std(0, correction=0)
    directory = save_trained_model(path, model)
    report, classifier = (
        json.loads(run_spectrum(path, "--saved", directory, "--json").stdout),
        load_model(directory),
    )
    signal = x @ classifier.parameters["weight"]
    signal = signal + classifier.parameters["bias"] if model == "jacobiconv" else signal
    matrix = adjacency(edge_index, N, add_self_loops=model == "sgc")
    assert_conditions(report, *decompose_signal(signal, matrix))
    assert (report["K"], report["classes"]) == (4, [0, 10, 20])
    gains = classifier.frequency_response(torch.tensor(report["lam"], dtype=torch.float64))
    np.testing.assert_allclose(report["response"], gains.T)


def test_wide_sparse_features_are_estimated_from_a_fixed_number_of_columns():
    index = torch.stack([torch.arange(400).repeat(10), torch.randint(3000, (4000,))])
    x = torch.sparse_coo_tensor(index, torch.ones(4000), (400, 3000), check_invariants=True)
    data = Data(x=x, edge_index=random_edges(400, 1200))
    exact = analyze_spectrum(data, K=4, device="cpu")
    with (
        mock.patch("jacobiconv_fast.training.spectrum._EXACT_ELEMENTS", 0),
        mock.patch.object(spectral, "Hessian", wraps=spectral.Hessian) as hessian,
    ):
        estimate = analyze_spectrum(data, K=4, device="cpu")
    assert (exact.is_estimate, estimate.is_estimate) == (False, True)
    assert hessian.call_args.args[0].shape == (400, 256)
    assert_close(estimate.density.density, exact.density.density, 0.05)
    assert_close(estimate.conditions["chebyshev"], exact.conditions["chebyshev"], 0.1)


def test_plots_require_overwrite(graph, tmp_path):
    path, image_path = graph[0], tmp_path / "plots" / "responses.png"
    arguments = path, "--saved", save_trained_model(path, "jacobiconv"), "--plot", image_path.parent
    result = run_spectrum(*arguments)
    assert all(text in result.stdout for text in ("[bold]graph.npz", "best jacobi", "gain"))
    assert image_path.with_name("bases.png").read_bytes().startswith(b"\x89PNG")
    image_path.write_text("mine")
    assert "--overwrite" in run_spectrum(*arguments).stderr
    assert image_path.read_text() == "mine"
    assert run_spectrum(*arguments, "--overwrite").exit_code == 0
    assert image_path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("scale", [0, 1])
def test_singular_signal_has_density(tmp_path, scale):
    path = write_npz(tmp_path / "star.npz", scale * torch.randn(9, 2), star(8))
    report = json.loads(run_spectrum(path, "--json").stdout)
    assert (report["a"], report["condition"]["chebyshev"]) == (None, [None])
    assert "lower K" in run_spectrum(path, "--plot", tmp_path).stdout


def test_error_format(graph, tmp_path):
    large = write_npz(tmp_path / "large.npz", torch.ones(10_001, 1), star(10_000))
    for arguments, message in [
        ((large, "--universality"), "limit of 10,000"),
        ((graph[0], "--saved", save_trained_model(graph[0], "gcn")), "no single filter"),
        ((large, "--saved", save_trained_model(graph[0], "sgc")), "trained on 12"),
        ((graph[0], "-K", 500), "limit of 128"),
    ]:
        result = run_spectrum(*arguments)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert message in result.stderr
