import subprocess
import sys

import pytest

from bench import ROOT, SUITES, import_suite, store
from bench.speed.overhead import LAYERS


def run_bench(*arguments):
    command = [sys.executable, "-m", "bench", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("suite", SUITES)
def test_suite_defines_cases_and_tables(suite):
    names = dir(import_suite(suite))
    assert "build_tables" in names
    assert any(name.startswith("test_") for name in names)


def test_speed_suite_saves_to_output_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It disables pytest-benchmark.
    process = run_bench("overhead", "--processes", "1", "--out", tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    (path,) = tmp_path.iterdir()
    records = store.load_file(path)["suites"]["overhead"]["records"]
    assert [record["implementation"] for record in records] == list(LAYERS)
    assert "| forward and backward | empty |" in process.stdout


def test_stop_after_starts_no_case(tmp_path):
    process = run_bench("images", "--stop-after", "0", "--out", tmp_path)
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert "run the command again" in process.stdout
    assert list(tmp_path.iterdir()) == []
