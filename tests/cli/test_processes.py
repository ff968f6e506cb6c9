"""The commands as whole processes: under `torchrun`, and interrupted."""

import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import optuna
import pytest

from jacobiconv_fast.data.datasets import generate_graph
from jacobiconv_fast.training import fit, load_data, load_model
from jacobiconv_fast.training.tuning import tune
from tests.processes import ROOT, python, torchrun

# The command, which prints a line after each call of `SeedGroup.train`.
LOGGING_SCRIPT = """
import signal
from jacobiconv_fast import cli
from jacobiconv_fast.training.group import SeedGroup
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
train = SeedGroup.train
SeedGroup.train = lambda self, epochs: (train(self, epochs), print("training", flush=True))
cli.main()
"""


@pytest.fixture
def graph(tmp_path):
    data = generate_graph(nodes=200, words=50)
    np.savez(
        tmp_path / "graph.npz",
        x=data.x.numpy(),
        edge_index=data.edge_index.numpy(),
        y=data.y.numpy(),
    )
    return tmp_path / "graph.npz"


def run_distributed(ranks, *arguments):
    job = torchrun(ranks, "-m", "jacobiconv_fast", *arguments, "--epochs=30", "--json")
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout)


@pytest.mark.parametrize(("ranks", "seeds"), [(2, 3), (3, 2)])
def test_seeds_are_sharded_across_ranks(graph, tmp_path, ranks, seeds):
    report = run_distributed(
        ranks, "train", graph, f"--seeds={seeds}", "--save", tmp_path / "model"
    )
    alone = fit(load_data(graph), seeds=seeds, epochs=30, device="cpu")
    assert report["test_accuracy"] == alone.test_accuracy
    assert report["val_accuracy"] == alone.val_accuracy
    assert load_model(tmp_path / "model").classes == alone.best.classes


def test_trials_are_sharded_across_ranks(graph, tmp_path):
    report = run_distributed(2, "tune", graph, "--trials=6", "--out", tmp_path / "best.json")
    storage = f"sqlite:///{tmp_path / 'best.db'}"
    trials = optuna.load_study(study_name=None, storage=storage).trials
    assert report["trials"] == len({str(trial.params) for trial in trials}) == len(trials) == 6
    assert json.loads((tmp_path / "best.json").read_text()) == report["settings"]


@pytest.mark.parametrize(("command", "option"), [("train", "--save"), ("tune", "--out")])
def test_sigint_leaves_no_partial_files(graph, tmp_path, command, option):
    unbounded_options = ["--epochs=100000000", "--patience=100000000"]
    arguments = [
        sys.executable,
        "-c",
        LOGGING_SCRIPT,
        command,
        graph,
        option,
        tmp_path / "out",
        *unbounded_options,
    ]
    with subprocess.Popen(
        arguments, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "training\n"
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in errors
    remaining = {path.name for path in tmp_path.iterdir()} - {"graph.npz"}
    assert remaining == ({"out.db"} if command == "tune" else set())
    if remaining:
        with closing(sqlite3.connect(tmp_path / "out.db")) as study:
            assert study.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def run_command(*arguments, **options):
    command = [sys.executable, "-m", "jacobiconv_fast", *arguments, "--seeds=2", "--epochs=2"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(command, cwd=ROOT, text=True, **options)


def test_ascii_stdout(graph):
    path = graph.rename(graph.with_name("gräph.npz"))
    process = run_command("train", path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert process.returncode == 0, process.stderr
    assert "+/-" in process.stdout
    assert r"gr\xe4ph" in process.stdout


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_closed_pipe_is_silent_and_keeps_the_model(graph, tmp_path, options):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "wb") as pipe:
        process = run_command("train", graph, "--save", tmp_path / "model", *options, stdout=pipe)
    assert (process.returncode, process.stderr) == (1, "")
    assert load_model(tmp_path / "model").num_nodes == 200


@pytest.mark.parametrize("size_limit", [20_000, 130_000], ids=["creating", "searching"])
def test_tune_reports_full_disk_in_one_line_and_resumes(graph, tmp_path, size_limit):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))

    arguments = "tune", graph, "--out", tmp_path / "best.json"
    process = run_command(*arguments, preexec_fn=limit_file_size)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1
    assert f"cannot write the study {tmp_path / 'best.db'}" in line
    assert tune(load_data(graph), trials=1, seeds=2, epochs=2, study=tmp_path / "best.db").trials


def test_commands_emit_no_warnings(graph, tmp_path):
    model = tmp_path / "model"
    for arguments in [
        ("train", graph, "--seeds=1", "--epochs=2", "--save", model),
        ("predict", model, graph),
        ("tune", graph, "--trials=9", "--seeds=1", "--epochs=2", "--out", tmp_path / "best.json"),
        ("spectrum", graph),
        ("doctor",),
    ]:
        # An unclosed SQLite connection is a ResourceWarning, which is hidden by default.
        process = python("-W", "always::ResourceWarning", "-m", "jacobiconv_fast", *arguments)
        assert process.returncode == 0, process.stderr
        assert "Warning" not in process.stderr
