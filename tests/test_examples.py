"""Each program in examples/ runs with no arguments, and reaches the result that it prints."""

import runpy

import pytest

from tests.processes import ROOT

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
# A condition on the global variables of each program. Chance accuracy is 0.2 on the generated
# graph, which has five classes, and 0.5 in graph classification.
CHECKS = {
    "accelerate_pyg": lambda values: (
        values["relative_error"] < 1e-4
        and type(values["model"].prop).__module__.startswith("jacobiconv_fast")
    ),
    "filter_design": lambda values: values["output_error"] < values["input_error"] / 2,
    "graph_classification": lambda values: values["accuracy"] > 0.75,
    "neighbor_sampling": lambda values: values["accuracy"] > 0.6,
    "node_classification": lambda values: (
        min(values["accuracy"], *values["result"].test_score) > 0.6
    ),
    "recommendation": lambda values: values["recall"] > 1.5 * values["baseline_recall"],
}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_reaches_its_result(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    values = runpy.run_path(str(path), run_name="__main__")
    assert CHECKS[path.stem](values), capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []  # A download would create `data/`.


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_is_under_80_lines(path):
    assert len(path.read_text("utf-8").splitlines()) < 80
