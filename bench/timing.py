"""Timing records: how they are made from pytest-benchmark's reports, and their statistics."""

import platform
import subprocess
from collections import defaultdict
from collections.abc import Callable
from datetime import date
from importlib.metadata import version
from statistics import median
from typing import Any

import torch

from bench import ROOT
from bench.graphs import DATA_DIRECTORY
from bench.store import Record

Measure = Callable[..., None]  # the `measure` fixture


def merge_reports(reports: list[dict[str, Any]]) -> list[Record]:
    """One record for each case and implementation. `seconds` has a median for each report."""
    records: dict[tuple[str, str], Record] = {}
    for report in reports:
        repetitions = defaultdict(list)
        for benchmark in report["benchmarks"]:
            metadata = benchmark["extra_info"]
            key = metadata["case"], metadata["implementation"]
            records.setdefault(key, {**metadata, "seconds": []})
            repetitions[key].append(benchmark["stats"]["median"])
        for key, medians in repetitions.items():
            records[key]["seconds"].append(float(f"{median(medians):.4g}"))
    return list(records.values())


def get_seconds(record: Record) -> float:
    return median(record["seconds"])


def compute_speedup(record: Record, *baselines: Record) -> float:
    """The median over processes of the fastest baseline's time divided by that of `record`."""
    fastest = map(min, zip(*(baseline["seconds"] for baseline in baselines), strict=True))
    return median(a / b for a, b in zip(fastest, record["seconds"], strict=True))


def format_speedup(record: Record, *baselines: Record, digits: int = 1) -> str:
    return f"{compute_speedup(record, *baselines):.{digits}f}×"


def format_ms(*records: Record) -> str:
    """The time of the fastest of `records`, in milliseconds."""
    value = min(map(get_seconds, records)) * 1e3
    return f"{value:.3g}" if value < 1000 else f"{value:,.0f}"


def describe_hardware(report: dict[str, Any], device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    cpu = report["machine_info"]["cpu"]
    return f"{cpu['brand_raw']} family {cpu.get('family')}, {torch.get_num_threads()} threads"


def _read_stdout(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def describe_environment(device: str) -> dict[str, Any]:
    environment = {
        "date": date.today().isoformat(),
        "commit": _read_stdout("git", "rev-parse", "--short", "HEAD") or None,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch_geometric": version("torch_geometric"),
        "real_graphs": DATA_DIRECTORY.exists(),
    }
    if device != "cpu":
        drivers = _read_stdout("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        environment.update(driver=drivers.split()[0], cuda=torch.version.cuda)
        environment["triton"] = version("triton")
    return environment
