"""`load_data` on ten million edges and their node table, against `pandas.read_csv` on the edges."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import csv

from bench.store import Cases
from bench.tables import format_table
from bench.timing import Measure, format_ms, format_speedup
from jacobiconv_fast.training import load_data

EDGE_COUNT, NODE_COUNT = 10**7, 200_000
CASES = ("integers", "integers, no node table", "64-bit integers", "text")


@pytest.fixture(scope="module", params=CASES)
def files(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[tuple[str, Path, Path | None]]:
    """The case, and the paths of its edges and its nodes."""
    case, generator = request.param, np.random.default_rng(0)
    id_count = 2**62 if case == "64-bit integers" else 5 * NODE_COUNT
    numbers = generator.choice(id_count, NODE_COUNT, replace=False)
    ids = pa.array([f"user{number}" for number in numbers] if case == "text" else numbers)
    source, target = map(ids.take, generator.integers(NODE_COUNT, size=(2, EDGE_COUNT)))
    directory, options = tmp_path_factory.mktemp("tables"), csv.WriteOptions(quoting_style="none")
    edges, nodes = directory / "edges.csv", directory / "nodes.csv"
    csv.write_csv(pa.table({"source": source, "target": target}), edges, options)
    csv.write_csv(pa.table({"id": ids, "age": generator.random(NODE_COUNT)}), nodes, options)
    yield case, edges, None if "no node table" in case else nodes
    edges.unlink()


@pytest.mark.parametrize("implementation", ["pandas", "ours"])
def test_load(measure: Measure, files: tuple[str, Path, Path | None], implementation: str) -> None:
    case, edges, nodes = files
    read = pd.read_csv if implementation == "pandas" else partial(load_data, nodes=nodes)
    measure(partial(read, edges), case, implementation, 1.0)


def build_tables(cases: Cases) -> dict[str, str]:
    rows = [
        [
            case,
            format_ms(records["pandas"]),
            format_ms(records["ours"]),
            format_speedup(records["pandas"], records["ours"], digits=2),
        ]
        for case, records in cases.items()
    ]
    return {"loading": format_table(["ids", "`read_csv`, ms", "`load_data`, ms", "multiple"], rows)}
