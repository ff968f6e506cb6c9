"""The result store: JSON files that hold a section for each suite, with one record on each line.

Timings are in one file for each kind of hardware. The paper suites' results do not depend on the
hardware, and are in `paper.json`.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench import ROOT

RESULTS_DIRECTORY = ROOT / "bench" / "results"

Record = dict[str, Any]
Results = dict[str, Record]  # by case in a paper suite; by implementation in one timed case
Cases = dict[str, Results]  # a speed suite's records, by case and then by implementation


def get_path(directory: Path, hardware: str | None) -> Path:
    return directory / f"{re.sub(r'[^a-z0-9]+', '-', (hardware or 'paper').lower())}.json"


def load_file(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {"suites": {}}


def save_section(directory: Path, hardware: str | None, suite: str, section: Record) -> Path:
    """Atomically replace the section of `suite` in the file of `hardware`, and return its path."""
    path = get_path(directory, hardware)
    content = ({"hardware": hardware} if hardware else {}) | load_file(path)
    content["suites"][suite] = section
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(content).replace('{"case"', '\n{"case"') + "\n")
    return temporary_path.replace(path)


def index_records(records: list[Record]) -> dict[str, Any]:
    """Index `records` by case, and then by implementation if they have one."""
    index: dict[str, Any] = {}
    for record in records:
        values = {key: value for key, value in record.items() if key != "case"}
        if "implementation" in record:
            index.setdefault(record["case"], {})[record["implementation"]] = values
        else:
            index[record["case"]] = values
    return index


class ResultCache:
    """A paper suite's stored results. Each is saved as soon as it is computed."""

    def __init__(self, suite: str, directory: Path = RESULTS_DIRECTORY) -> None:
        self.suite, self.directory = suite, directory
        section = load_file(get_path(directory, None))["suites"].get(suite, {"records": []})
        self.results: Results = index_records(section["records"])

    def get_or_compute(self, case: str, compute: Callable[..., Record], *arguments: Any) -> Record:
        """Return the stored result of `case`, or store and return `compute(*arguments)`."""
        if case not in self.results:
            self.results[case] = compute(*arguments)
            records = [{"case": key, **self.results[key]} for key in sorted(self.results)]
            save_section(self.directory, None, self.suite, {"records": records})
        return self.results[case]
