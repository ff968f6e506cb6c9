import errno
import json
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

from jacobiconv_fast import __version__
from jacobiconv_fast.backends import BACKENDS
from jacobiconv_fast.cli import app
from jacobiconv_fast.data.datasets import generate_graph
from jacobiconv_fast.training import MODELS, fit, load_data
from tests.processes import ROOT

SHORT_RUN_OPTIONS = ("--epochs", "5", "--seeds", "2")


def run_command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def run_json(*arguments):
    result = run_command(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def get_error_line(*arguments):
    result = run_command(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.fixture(autouse=True)
def arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = {key: value.numpy() for key, value in generate_graph(90, 3, 60)}
    np.savez("graph.npz", **arrays)
    return arrays


def test_help_imports_neither_torch_nor_pyg():
    command = [sys.executable, "-X", "importtime", "-m", "jacobiconv_fast", "train", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "typer" in result.stderr
    assert "torch" not in result.stderr
    assert "--model" in result.stdout


def test_unknown_model_error_lists_models():
    assert ", ".join(MODELS) in get_error_line("train", "graph.npz", "--model", "mlp")


def test_train_defaults_to_generated_graph():
    report = run_json("train", "--seeds", "2", "--epochs", "100")
    assert report["seconds"] > 0
    assert report["epochs"] == [100, 100]
    assert min(report["test_accuracy"] + report["val_accuracy"]) > 0.8


def test_train_output_matches_fit():
    options = ("--preset", "texas", "--model", "NL", "--backend", "reference", *SHORT_RUN_OPTIONS)
    report = run_json("train", "graph.npz", *options)
    result = fit(load_data("graph.npz"), "texas", model="nl", epochs=5, seeds=2)
    assert (report["backend"], report["test_accuracy"]) == ("reference", result.test_accuracy)
    assert (
        f"{sum(result.test_accuracy) / 2:.2%} ± "
        in run_command("train", "graph.npz", *options).stdout
    )


def test_train_reports_split_metric_baseline_and_preprocessing(arrays):
    y = np.where(np.arange(90) < 10, -1, np.arange(90) % 2)
    np.savez("binary.npz", **arrays | {"y": y})
    report = run_json("train", "binary.npz", *SHORT_RUN_OPTIONS)
    result = fit(load_data("binary.npz"), epochs=5, seeds=2)
    assert (report["split"], report["metric"]) == ("stratified", "auc")
    assert (report["test_score"], report["val_score"]) == (result.test_score, result.val_score)
    assert (report["baseline_score"], report["unlabelled_count"]) == ([0.5, 0.5], 10)
    text = run_command("train", "binary.npz", *SHORT_RUN_OPTIONS).stdout
    assert all(part in text for part in ("50.00%", "standardized", "Unlabelled nodes: 10"))
    report = run_json(
        "train", "binary.npz", "--split", "paper", "--metric", "f1", *SHORT_RUN_OPTIONS
    )
    assert (report["split"], report["metric"]) == ("paper", "f1")
    assert "bad setting metric" in get_error_line("train", "binary.npz", "--metric", "r2")


@pytest.mark.parametrize("arguments", [("train", "--save"), ("tune", "--trials=1", "--out")])
def test_failed_save_prints_scores_and_path(arguments):
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        result = run_command(*arguments, "destination", "graph.npz", *SHORT_RUN_OPTIONS)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert "validation" in result.stdout
    assert "destination" not in result.stdout
    assert "No space left on device: 'destination" in line


def test_overwrite_keeps_mode_and_follows_symlink():
    Path("private.json").touch(0o600)
    Path("link.json").symlink_to("private.json")
    result = run_json(
        "tune", "graph.npz", "--trials=1", "--out=link.json", "--overwrite", *SHORT_RUN_OPTIONS
    )
    assert Path("link.json").is_symlink()
    assert json.loads(Path("private.json").read_text()) == result["settings"]
    assert Path("private.json").stat().st_mode & 0o777 == 0o600


def test_file_names_are_not_parsed_as_markup(arrays):
    np.savez("[bold]:smile:.npz", **arrays)
    assert (
        "[bold]:smile:.npz" in run_command("train", "[bold]:smile:.npz", *SHORT_RUN_OPTIONS).stdout
    )
    assert "[/red]" in get_error_line("train", "[/red]")


def test_save_then_predict_without_labels(arrays):
    assert run_command("train", "graph.npz", "--save", "a/model", *SHORT_RUN_OPTIONS).exit_code == 0
    np.savez("new.npz", x=arrays["x"], edge_index=arrays["edge_index"])
    expected = fit(load_data("graph.npz"), epochs=5, seeds=2).best.predict(load_data("new.npz"))
    report = run_json("predict", "a/model", "new.npz")
    assert report["class"] == expected.labels.tolist()
    assert report["probability"] == pytest.approx(expected.probabilities.amax(1).tolist(), abs=1e-6)
    lines = run_command("predict", "a/model", "new.npz").stdout.splitlines()
    assert lines[:2] == [
        "node,class,probability",
        f"0,{report['class'][0]},{report['probability'][0]}",
    ]
    with mock.patch("jacobiconv_fast.training.fit") as fit_mock:
        assert "--overwrite" in get_error_line("train", "graph.npz", "--save", "a/model")
        assert "not a writable directory" in get_error_line(
            "train", "graph.npz", "--save", "new.npz"
        )
    fit_mock.assert_not_called()
    assert (
        run_command(
            "train", "graph.npz", "--save", "a/model", "--overwrite", *SHORT_RUN_OPTIONS
        ).exit_code
        == 0
    )


def test_train_accepts_tuned_preset():
    result = run_json("tune", "graph.npz", "--model", "sgc", "--trials", "3", *SHORT_RUN_OPTIONS)
    used = run_json("train", "graph.npz", "--preset", "tuned.json", "--seeds", "1")["settings"]
    assert used == result["settings"]
    assert "--overwrite" in get_error_line("tune", "graph.npz")
    more = run_command(
        "tune", "graph.npz", "--model", "sgc", "--trials", "4", "--overwrite", *SHORT_RUN_OPTIONS
    )
    assert "4 trials" in more.stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "has no features"),
        ({"y": None}, "has no y"),
        ({"x": np.where(np.arange(90)[:, None] == 7, np.nan, 1)}, "infinite feature at node 7"),
        ({"y": np.arange(89) % 3}, "y has shape [89], but there are 90 nodes"),
        ({"num_nodes": 91}, "x has 90 rows, but num_nodes is 91"),
        ({"edge_index": [[0], [10**12]]}, "there are 90 nodes"),
        ({"edge_index": np.zeros((5, 2), int)}, "shape [2, E]"),
        ({"edge_weight": [1.0]}, "one value for each edge"),
    ],
)
def test_invalid_data_error_format(arrays, change, message):
    np.savez("bad.npz", **{k: v for k, v in (arrays | change).items() if v is not None})
    assert message in get_error_line("train", "bad.npz")


@pytest.mark.parametrize(
    ("preset", "message"),
    [
        ('{"lr": 1e30, "lr_beta": 1e30}', "diverged"),
        ('{"lr": "fast"}', "bad setting lr"),
        ('{"lr": true}', "bad setting lr"),
        ('{"lr": 0.1, "lr": 0.2}', "lr twice"),
        ("lr = 0.1", "not JSON"),
        ("[]", "one JSON object"),
    ],
)
def test_invalid_preset_error_format(preset, message):
    Path("mine.json").write_text(preset)
    assert message in get_error_line(
        "train", "graph.npz", "--preset", "mine.json", "--save", "model"
    )
    assert not Path("model").exists()


def test_other_error_format():
    assert "must be one of" in get_error_line("train", "graph.npz", "--backend", "tpu")
    assert "holds no saved model" in get_error_line("predict", ".", "graph.npz")
    with mock.patch(
        "torch_geometric.datasets.Planetoid.download", side_effect=TimeoutError("a\nb")
    ):
        assert "could not download or read cora" in get_error_line("train", "cora")


def test_doctor_reports_every_backend():
    reports = run_json("doctor")["backends"]
    assert {*reports, "reference"} == set(BACKENDS)
    assert 0 < reports["cpu"]["error"] < 1e-4
    assert all(report["agrees"] or report["missing"] for report in reports.values())


def test_doctor_fails_on_incorrect_or_missing_backend():
    cpu = BACKENDS["cpu"]

    def create_with_wrong_gamma_max(matrix, params):
        return type(cpu).create_template(cpu, matrix, params._replace(gamma_max=2.0))

    with mock.patch.object(cpu, "create_template", create_with_wrong_gamma_max):
        wrong = run_command("doctor")
    assert (wrong.exit_code, "NO" in wrong.stdout, "float64" in wrong.stdout) == (1, True, True)
    with mock.patch.object(cpu, "get_unavailable_reason", return_value="it was not built"):
        missing = run_command("doctor")
    assert (missing.exit_code, "cpu is missing: it was not built" in missing.stdout) == (1, True)


def test_versions_are_printed():
    assert run_command("--version").stdout == f"jacobiconv {__version__}\n"
    report = run_json("doctor")
    assert report["torch_geometric"] == version("torch_geometric")
    assert report["python"] == platform.python_version()
    assert ("typing._eval_type" in report["pyg_patches"]) == (sys.version_info >= (3, 15))
