"""The runner: runs each suite under pytest, stores its results, and updates the docs."""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from bench import ROOT, SUITES, import_suite, store, tables, timing


def run_pytest(suite: str, *options: str) -> int:
    """Run `suite` in a new process, and return pytest's exit status."""
    command = [sys.executable, "-m", "pytest", f"bench/{SUITES[suite]}/{suite}.py", *options]
    return subprocess.run(command, cwd=ROOT).returncode


def collect_report(suite: str, *options: str) -> dict[str, Any]:
    """Run a speed suite once, and return pytest-benchmark's report."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "report.json"
        if run_pytest(suite, "-q", "--benchmark-quiet", f"--benchmark-json={path}", *options):
            sys.exit(f"suite {suite} failed; its results were not saved")
        return json.loads(path.read_text())


def main(
    suites: Annotated[list[str] | None, typer.Argument(help=f"any of {', '.join(SUITES)}")] = None,
    device: str = "cpu",
    processes: Annotated[
        int, typer.Option(min=0, help="runs of each speed suite; 0 only updates the docs")
    ] = 3,
    expression: Annotated[
        str, typer.Option("-k", help="pytest's case filter; a speed suite then saves nothing")
    ] = "",
    output_directory: Annotated[
        Path, typer.Option("--out", help="the docs are updated only from the default")
    ] = store.RESULTS_DIRECTORY,
    stop_after: Annotated[
        float, typer.Option(help="seconds after which a paper suite starts no case")
    ] = math.inf,
    tune_seconds: Annotated[float, typer.Option(help="search time for each graph in nodes")] = 300,
) -> None:
    """Run SUITES, by default throughput. A paper suite runs only cases with no stored result."""
    suites, output_directory, status = suites or ["throughput"], output_directory.resolve(), 0
    if unknown := [suite for suite in suites if suite not in SUITES]:
        raise typer.BadParameter(f"suite {unknown[0]!r} is not one of {', '.join(SUITES)}")
    options = [
        *("-k", expression, f"--device={device}", f"--output-directory={output_directory}"),
        *(f"--deadline={time.time() + stop_after}", f"--tune-seconds={tune_seconds}"),
    ]
    for suite in suites if processes else []:
        if SUITES[suite] == "paper":
            status = run_pytest(suite, "-v", *options) or status
            continue
        reports = [collect_report(suite, *options) for _ in range(processes)]
        records = timing.merge_reports(reports)
        if expression:
            for record in records:
                milliseconds = timing.get_seconds(record) * 1e3
                print(f"{record['case']:40} {record['implementation']:28} {milliseconds:10.3f} ms")
            continue
        hardware = timing.describe_hardware(reports[0], device)
        section = timing.describe_environment(device) | {"records": records}
        path = store.save_section(output_directory, hardware, suite, section)
        suite_tables = import_suite(suite).build_tables(store.index_records(records))
        print(*suite_tables.values(), f"saved to {path}", sep="\n\n")
    changed = [suite for suite in suites if SUITES[suite] == "paper" or not expression]
    if changed and output_directory == store.RESULTS_DIRECTORY.resolve():
        tables.update_docs(changed)
    raise typer.Exit(status)


if __name__ == "__main__":
    typer.run(main)
