"""Alternative launch plans against the default. Each is a replayed CUDA graph, with no Python."""

from collections.abc import Iterator
from itertools import product

import pytest
import torch

import jacobiconv_fast as jf
from bench import graphs
from bench.store import Cases
from bench.tables import format_table
from bench.timing import Measure, format_speedup, get_seconds
from bench.workload import Case, get_workload, list_default_cases
from jacobiconv_fast.backends import BACKENDS, gpu_heuristics

PAPER = list_default_cases(graphs.PAPER)
LARGE = [*list_default_cases(["twitter", "powerlaw_170k"]), Case("powerlaw_170k", 128)]
WIDE = [Case("cora", 256), Case("dblp", 64)]
# Each new shape of Triton's tiles costs two compilations, so only these cases try them.
RESHAPED = list_default_cases(["computers", "twitter", "powerlaw_170k"])


def list_combinations(**choices: tuple[int, ...]) -> Iterator[dict[str, int]]:
    return (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))


def list_plans(case: Case) -> Iterator[tuple[str, dict[str, int]]]:
    """Overrides of each back end's default plan, starting with none."""
    cuda = [{}, *list_combinations(shared=(0,), threads=(256, 512, 1024), chunk=(4, 8, 16, 64))]
    cuda += list_combinations(shared=(0,), threads=(256, 512), blocks=(264, 528))
    if case not in LARGE:
        cuda += list_combinations(shared=(1,), vector=(1, 4), threads=(256, 1024), chunk=(8, 32))
        cuda += list_combinations(cluster=(1, 2, 4, 8, 16), threads=(256, 1024), chunk=(16, 64))
    if case.width > 16:
        cuda += list_combinations(shared=(0,), lanes=(4, 8, 16, 32))
    triton = [{}, *list_combinations(chunk=(16, 64, 256), hub=(2048, 16384)), {"programs": 32}]
    if case in RESHAPED:
        triton += [{"slots": 256}, {"warps": 32}]
    yield from (("cuda", plan) for plan in cuda)
    yield from (("triton", plan) for plan in triton)


@pytest.mark.parametrize(
    ("case", "backend", "plan"),
    [(case, *choice) for case in PAPER + WIDE + LARGE for choice in list_plans(case)],
    ids=str,
)
def test_plan(
    measure: Measure, device: torch.device, case: Case, backend: str, plan: dict[str, int]
) -> None:
    if device.type != "cuda":
        pytest.exit("the launch suite needs --device cuda")
    if reason := BACKENDS[backend].get_unavailable_reason(device):
        pytest.skip(reason)
    workload = get_workload(case, device)
    workload.get_checked_run("unfused addmm")  # The results of every plan are checked against this.
    changes = " ".join(f"{name}={value}" for name, value in plan.items()) or "default"
    with jf.use_backend(backend), gpu_heuristics.override(**plan):
        try:
            run = workload.get_checked_run(f"ours {backend} {changes} optimized replayed")
        except gpu_heuristics.PlanError as error:
            pytest.skip(str(error))
    measure(run, str(case), f"{backend} {changes}", 0.01, backend=backend, changes=changes)


def build_tables(cases: Cases) -> dict[str, str]:
    rows = []
    for case, records in cases.items():
        for default in (record for record in records.values() if record["changes"] == "default"):
            backend = default["backend"]
            best = min((r for r in records.values() if r["backend"] == backend), key=get_seconds)
            cells = best["changes"], format_speedup(best, default, digits=2)
            rows.append([case, backend, f"{get_seconds(default) * 1e6:.0f}", *cells])
    return {"launch": format_table(["case", "back end", "µs", "best plan", "speed-up"], rows)}
