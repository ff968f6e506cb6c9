import itertools
import sqlite3
import subprocess
import sys
from contextlib import closing
from unittest import mock

import optuna
import pytest
import scipy.sparse
import torch
from optuna.distributions import IntDistribution
from optuna.trial import TrialState
from torch_geometric.data import Data

from jacobiconv_fast.training import MODELS, Settings, experiment, fit, studies, tuning
from jacobiconv_fast.training.experiment import Experiment
from jacobiconv_fast.training.tuning import FIRST_SEED, SPACE, tune
from tests.processes import ROOT

KILL_IN_THIRD_TRIAL_SCRIPT = """
import os, signal, sys
from jacobiconv_fast.training import experiment, tuning
from jacobiconv_fast.data import datasets
calls, train = [], experiment.Experiment.train
def train_until_killed(*arguments):
    calls.append(0)
    return train(*arguments) if len(calls) < 3 else os.kill(os.getpid(), signal.SIGKILL)
experiment.Experiment.train = train_until_killed
tuning.tune(datasets.generate_graph(150, 3, 60), study=sys.argv[1], epochs=5)
"""


def test_search_prunes_and_score_is_reproducible(data):
    result = tune(data, trials=12, seeds=2, epochs=200, lr=5e-4)
    assert result.trials == 12
    assert result.pruned > 0
    assert result.val_accuracy > result.first_val_accuracy
    again = fit(data, result.settings, seeds=[FIRST_SEED, FIRST_SEED + 1])
    assert sum(again.val_accuracy) / 2 == result.val_accuracy


def test_trials_are_unique_perturbations_of_best(data, tmp_path):
    tune(data, study=tmp_path / "study.db", trials=12, seeds=1, epochs=5)
    trials = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path}/study.db").trials
    assert len({str(trial.params) for trial in trials}) == 12
    for trial in trials[1:]:
        best = max(trials[: trial.number], key=lambda earlier: earlier.value)
        changes = len(trial.params.items() - best.params.items())
        assert (changes <= 3) == (trial.number % 4 > 0)


@pytest.mark.parametrize("group_size", [1, 3])
def test_trial_equal_to_best_is_not_pruned(data, group_size):
    settings = Experiment(data, None, "cpu", epochs=100, lr=5e-3).settings
    with (
        mock.patch.object(experiment, "_MAX_GROUP_SEEDS", group_size),
        mock.patch.object(tuning, "resolve_settings", return_value=settings),
    ):
        assert tune(data, settings, trials=2, seeds=3).pruned == 0


def test_study_resumes_after_space_is_extended(data, tmp_path):
    options = {"study": tmp_path / "study.db", "seeds": 1, "epochs": 5}
    narrower = {name: SPACE[name][:5] for name in SPACE if name.startswith(("lr", "weight_decay"))}
    with mock.patch.dict(SPACE, narrower):
        before = tune(data, trials=6, **options)
    assert tune(data, trials=6, **options) == before
    assert tune(data, trials=10, **options).trials == 10


def test_tuning_has_no_test_label_leakage(data):
    index = torch.arange(150)
    data.train_mask, data.val_mask = index < 90, (index >= 90) & (index < 120)
    before = tune(data, trials=7, seeds=1, epochs=10)
    data.y[120:] = 0
    assert tune(data, trials=7, seeds=1, epochs=10) == before


def test_study_resumes_after_sigkill(data, tmp_path):
    path = tmp_path / "odd ?#%41 name.db"
    command = [sys.executable, "-c", KILL_IN_THIRD_TRIAL_SCRIPT, path]
    assert subprocess.run(command, cwd=ROOT).returncode == -9
    seen = []
    tune(data, study=path, trials=4, epochs=5, on_trial=seen.append)
    assert [result.trials for result in seen] == [2, 3, 4]
    assert list(tmp_path.iterdir()) == [path]
    data.x[0, 0] += 1
    assert tune(data, study=path, trials=1, epochs=5).trials == 1


def test_auc_selects_the_trial(data):
    data.y %= 2
    result = tune(data, trials=4, seeds=2, epochs=10)
    again = fit(data, result.settings, seeds=[FIRST_SEED, FIRST_SEED + 1])
    assert result.metric == "auc"
    assert result.val_score == pytest.approx(sum(again.val_score) / 2)
    assert result.val_accuracy == pytest.approx(sum(again.val_accuracy) / 2)


def test_study_name_covers_every_form_of_graph(data):
    matrices = [scipy.sparse.random(150, 150, 0.02, "csr", random_state=seed) for seed in (0, 1)]
    graphs = [
        {"edge_index": data.edge_index},
        {"edge_index": data.edge_index.flip(0)},
        {"edge_index": data.edge_index, "edge_weight": torch.rand(data.num_edges)},
        *({"adj_t": matrix} for matrix in [*matrices, matrices[0] * 2]),
        {"edge_index": matrices[1].T},
    ]
    graphs = [Data(x=data.x, y=data.y, **graph) for graph in graphs]
    assert len({studies.compute_study_name(graph, Settings(), 3) for graph in graphs}) == 7


def test_study_name_ignores_an_added_setting(data):
    class ExtendedSettings(Settings):
        later_field: int | None = None

    names = (studies.compute_study_name(data, cls(K=3), 3) for cls in (Settings, ExtendedSettings))
    assert len(set(names)) == 1


@pytest.mark.parametrize("table", ["orders", "studies", None])
def test_foreign_database_is_not_modified(data, tmp_path, table):
    path = tmp_path / "sales.db"
    if table is None:
        studies.open_study(path, "another program's")
    else:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(f"CREATE TABLE {table}(id)")
    content = path.read_bytes()
    with pytest.raises(ValueError, match="tune did not create"):
        tune(data, study=path)
    assert path.read_bytes() == content


def test_non_sqlite_file_is_rejected(data, tmp_path):
    path = tmp_path / "notes.db"
    path.write_text("my notes\n" * 50)
    with pytest.raises(ValueError, match="cannot hold a study"):
        tune(data, study=path)
    assert path.read_text() == "my notes\n" * 50


@pytest.mark.parametrize("model", MODELS)
def test_tunable_settings_match_effective_settings(data, model):
    def train_parameters(**change):
        prepared = Experiment(data, None, "cpu", model=model, K=2, **change)
        group = prepared.create_group(prepared.settings, [0])
        group.train(3)
        return torch.cat([value.flatten() for value in group.model.parameters.values()])

    changing = {
        name
        for name in SPACE.keys() - {"K"}
        if not train_parameters().equal(train_parameters(**{name: 0.3}))
    }
    assert changing == set(MODELS[model].tunable) - {"K"}


def test_timeout_interrupts_all_but_first_trial(data):
    assert tune(data, trials=None, seconds=0, epochs=20).trials == 1
    with mock.patch.object(tuning, "monotonic", side_effect=itertools.count()):
        assert tune(data, trials=None, seconds=3, epochs=20, device="cpu").trials == 1


def test_interrupted_trial_does_not_affect_sampling(data):
    names = ["lr", "a", "dropout"]
    distributions = {name: IntDistribution(0, len(SPACE[name]) - 1) for name in names}

    def sample_after(state):
        study = optuna.create_study(direction="maximize")
        tuning._Search(Experiment(data, None, "cpu"), study, 0, 1, 0.0)  # sets the sampler
        for index in range(16):
            params = {"lr": index % 7, "a": index % 13, "dropout": index % 10}
            fields = {"value": index / 16} if index < 8 else {"state": state}
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=distributions, **fields)
            )
        trial = study.trials[-1]
        return [
            study.sampler.sample_independent(study, trial, name, distribution)
            for name, distribution in [*distributions.items()] * 10
        ]

    assert sample_after(TrialState.RUNNING) == sample_after(TrialState.FAIL)
