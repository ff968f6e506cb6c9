"""The files in tests/fixtures/training, which format 1 wrote, reproduce their recorded results."""

import json
import shutil

import numpy as np
import pytest
import torch

from jacobiconv_fast.training import fit, load_data, load_model, save_model
from jacobiconv_fast.training.settings import resolve_settings
from jacobiconv_fast.training.tuning import FIRST_SEED, tune
from tests.processes import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "training"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize(("name", "graph"), EXPECTED["models"].items())
def test_saved_model_predictions_and_round_trip(tmp_path, name, graph):
    data = load_data(FIXTURES / f"{graph}.npz")
    expected = torch.from_numpy(np.load(FIXTURES / name / "probabilities.npy"))
    save_model(load_model(FIXTURES / name), tmp_path)
    for directory in (FIXTURES / name, tmp_path):
        torch.testing.assert_close(load_model(directory).predict(data).probabilities, expected)


@pytest.mark.parametrize("name", ["preset", "texas"])
def test_preset_scores(name):
    preset = resolve_settings(FIXTURES / "preset.json", split="paper") if name == "preset" else name
    result = fit(load_data(FIXTURES / "words.npz"), preset, seeds=3, epochs=10, device="cpu")
    assert {key: getattr(result, key) for key in EXPECTED[name]} == EXPECTED[name]


def test_study_resumes_with_format_1_settings(tmp_path):
    path = shutil.copy(FIXTURES / "study.db", tmp_path)
    data, options = load_data(FIXTURES / "words.npz"), {"seeds": 2, "epochs": 10, "device": "cpu"}
    result, expected = tune(data, trials=1, study=path, **options), EXPECTED["study"]
    settings = result.settings.model_dump(include=set(expected["settings"]))
    assert settings == expected["settings"] | {"normalize_features": True}
    assert all(getattr(result, key) == expected[key] for key in expected.keys() - {"settings"})
    again = fit(data, result.settings, seeds=[FIRST_SEED, FIRST_SEED + 1], device="cpu")
    assert sum(again.val_accuracy) / 2 == expected["val_accuracy"]

    assert tune(data, trials=6, study=path, **options).trials == 6
    assert tune(data, trials=1, study=path, **options).trials == 6
    assert tune(data, trials=1, study=path, split="stratified", **options).trials == 1
    data.y = data.y.roll(1)
    assert tune(data, trials=1, study=path, **options).trials == 1
