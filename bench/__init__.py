"""The benchmark suites and their runner. docs/benchmarks.md says how to add a suite."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[1]
# Each suite's name, and its kind: the directory that holds its file.
SUITES = {
    path.stem: kind
    for kind in ("speed", "paper")
    for path in sorted((ROOT / "bench" / kind).glob("[a-z]*.py"))
}


def import_suite(suite: str) -> ModuleType:
    return import_module(f"bench.{SUITES[suite]}.{suite}")
