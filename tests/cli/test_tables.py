"""The commands on an edge table and a node table, for each task."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jacobiconv_fast.training import MODELS, fit, load_data, load_model
from tests.cli.test_commands import get_error_line, run_command, run_json

FILES = ("edges.csv", "--nodes", "nodes.csv")
SHORT_RUN = ("--seeds=1", "--epochs=60")
FEATURES = ("--id=key", "--features=size,colour")


@pytest.fixture(autouse=True)
def nodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator, count = np.random.default_rng(0), 120
    keys = ["=1+1", "@a", "-x", "+1", "a\r=1", "-5", "NA", *(f"{i:03}" for i in range(count - 7))]
    size, colour = generator.normal(5e4, 1e4, count), generator.choice(["red", "blue"], count)
    frame = pd.DataFrame({"size": size, "colour": colour, "key": keys})
    frame["kind"] = np.where(colour == "red", "=hot", "cold")
    frame["is_big"], frame["is_red"] = size > 5e4, (colour == "red").astype(int)
    frame["price"], frame["tax"] = size / 7, size / 70
    frame.to_csv("nodes.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)
    edges = pd.DataFrame({"source": keys[:30], "target": keys[30:60]})
    edges.to_csv("edges.csv", index=False, quoting=csv.QUOTE_ALL)
    return frame


def train_model(target, *options):
    return run_json(
        "train", *FILES, *FEATURES, "--target", target, "--save=m", *SHORT_RUN, *options
    )


def predict_rows():
    return list(csv.reader(io.StringIO(run_command("predict", "m", *FILES).stdout, newline="")))


def test_classes_are_predicted_in_the_users_names(nodes):
    assert train_model("kind")["task"] == "classes"
    report = run_json("predict", "m", *FILES)
    assert (report["node"], report["class"]) == (nodes.key.tolist(), nodes.kind.tolist())
    header, *rows = predict_rows()
    assert header == ["node", "class", "probability"]
    expected_ids = ["'=1+1", "'@a", "'-x", "'+1", "a\r=1", "-5", "NA", "000"]
    assert [row[0] for row in rows[:8]] == expected_ids
    assert {row[1] for row in rows} == {"'=hot", "cold"}
    assert run_json("spectrum", *FILES, "--saved=m")["classes"] == ["=hot", "cold"]

    reordered = nodes[["key", "colour", "size"]][::-1]
    reordered.to_csv("nodes.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)
    probabilities = run_json("predict", "m", *FILES)["probability"]
    assert probabilities[::-1] == pytest.approx(report["probability"], abs=1e-5)
    assert "set --nodes" in get_error_line("predict", "m", "edges.csv")


def test_labels(nodes):
    report = train_model("is_big,is_red")
    assert (report["task"], report["metric"]) == ("labels", "auc")
    report, (header, *rows) = run_json("predict", "m", *FILES), predict_rows()
    assert header == ["node", "is_big", "is_big_probability", "is_red", "is_red_probability"]
    assert [row[1] for row in report["labels"]] == nodes.is_red.tolist()
    assert [[int(row[1]), int(row[3])] for row in rows] == report["labels"]
    assert [[float(row[2]), float(row[4])] for row in rows] == report["probability"]


@pytest.mark.parametrize(
    ("target", "columns"),
    [("price", ["prediction"]), ("price,tax", ["price_prediction", "tax_prediction"])],
)
def test_regression(target, columns):
    report = train_model(target, "--metric=mae")
    assert (report["task"], report["metric"]) == ("regression", "mae")
    model = load_model("m")
    expected = model.predict(load_data("edges.csv", nodes="nodes.csv", schema=model.data_schema))[0]
    assert run_json("predict", "m", *FILES)["prediction"] == expected.tolist()
    header, *rows = predict_rows()
    assert header == ["node", *columns]
    assert [list(map(float, row[1:])) for row in rows] == expected.view(len(rows), -1).tolist()
    options = *FILES, *FEATURES, "--target", target, "--metric=mae", *SHORT_RUN
    assert f" {report['test_score'][0]:.5g} " in run_command("train", *options).stdout
    text = run_command("tune", *options, "--trials=2").stdout
    assert ("validation mae" in text, "%" in text) == (True, False)


def test_set_matches_keywords_of_fit():
    options = "--set", "K=2", "--set", "lr=1e-2", "--set=symmetrize=False", "--set=metric=f1"
    report = train_model("kind", *options)
    data = load_data(
        "edges.csv", nodes="nodes.csv", id="key", target="kind", features="size,colour"
    )
    expected = fit(data, seeds=1, epochs=60, K=2, lr=0.01, symmetrize=False, metric="f1")
    assert report["settings"] == expected.settings.model_dump()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*FILES, "--set=K"), "must be NAME=VALUE"),
        ((*FILES, "--set=seeds=3"), "for one of model, K"),
        ((*FILES, "--set=K=many"), "bad setting K"),
        ((*FILES, "--set=epochs=3", "--epochs=4"), "given twice"),
        (FILES, "set --target"),
        ((*FILES, "--target=kind", "--features=colour"), "set --id"),
        (("edges.csv",), "--nodes and --target"),
        (("edges.csv", "--target=kind"), "set --nodes"),
        (("edges.csv", "--nodes=absent.csv", "--target=kind"), "is not a file"),
    ],
)
def test_option_error_format(arguments, message):
    assert message in get_error_line("train", *arguments)


def test_warning_is_one_line_on_stderr():
    Path("dated.csv").write_text("from,to,year\n1,2,2020\n2,3,2021\n")
    result = run_command("spectrum", "dated.csv", "--json")
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, line.startswith("warning: ignored 'year'")) == (0, True)


def test_auto_model_is_saved(nodes):
    assert train_model("kind", "--model=auto")["settings"]["model"] in MODELS
    assert set(run_json("predict", "m", *FILES)["class"]) == set(nodes.kind)
