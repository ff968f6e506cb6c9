"""`JacobiProp` against its baselines. docs/benchmarks.md gives the method."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

import pytest
import torch
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

import jacobiconv_fast as jf
from bench import baselines, graphs, limits
from bench.store import Cases, Record, Results, load_file
from bench.tables import format_table
from bench.timing import Measure, compute_speedup, format_ms, format_speedup, get_seconds
from bench.workload import MODEL_VARIANTS, MODELS, Case, Workload, get_workload, list_default_cases
from jacobiconv_fast._native import cpu_library
from jacobiconv_fast.backends import BACKENDS

UNFUSED = [f"unfused {product}" for product in baselines.PRODUCTS]
REPETITION_SECONDS = 0.03
PYG = [f"{model} {form}" for model in MODELS for form in ("edges", "csr")]
PYG_LABEL = "the fastest of APPNP, GPRGNN and BernNet on PyG"
RATE_LABEL = "10⁹ edges × channels × steps / s"
HEADLINE = {
    "the best unfused code": UNFUSED,
    "plain PyTorch": ["plain"],
    "the fastest PyG model": PYG,
}
INTERLEAVED = "unfused", "ours"
PREPARATIONS = ["gcn_norm and CSR", "Graph", "optimized Graph"]


PAPER = list_default_cases(graphs.PAPER)
UNTUNED = [
    *list_default_cases([*graphs.ADDITIONAL, "powerlaw_1k", "powerlaw_170k", "powerlaw_1m"]),
    *(Case(name, width) for name in ("dblp", "email_enron") for width in (1, 64, 256)),
    Case("powerlaw_170k", 1),
    Case("powerlaw_170k", 64),
    *(Case("coauthor_cs", 15, K) for K in (2, 40)),
    *(Case("coauthor_cs", 15, 10, variant) for variant in ("weighted", "float64", "forward")),
    Case("slashdot", 16, 10, "directed"),
]
PREPARED = [*PAPER, *list_default_cases(["dblp", "twitter", "powerlaw_170k"])]
MEMORY = [Case("as_caida", 64, K) for K in (4, 40)]
LARGE = [  # GPU only. A case that is also in UNTUNED is assigned to this set.
    Case(name, width)
    for name in graphs.GENERATED
    if name != "powerlaw_1k"
    for width in (16, 47, 64, 128)
]


def get_case_sets(device: torch.device) -> dict[Case, str]:
    sets = dict.fromkeys(PAPER, "paper") | dict.fromkeys(UNTUNED, "untuned")
    return sets | dict.fromkeys(LARGE if device.type == "cuda" else [], "large")


def list_implementations(case: Case, device: torch.device) -> list[str]:
    if device.type == "cuda":
        names = ["unfused addmm", "ours", "ours triton"]
        if case not in PAPER:
            return names
        names += ["empty", *(f"{n} {f}" for f in ("unthreaded", "replayed") for n in INTERLEAVED)]
        return [*names, "ours optimized replayed", "ours raw", "plain", *MODEL_VARIANTS]
    names = [*UNFUSED, "ours", "ours optimized"]
    if case not in PAPER:
        return names
    avx2 = ["ours avx2"] if "avx2" in cpu_library.list_instruction_sets() else []
    return [*names, "ours raw", *avx2, "plain", "reference", *MODEL_VARIANTS]


def configure_implementation(implementation: str) -> AbstractContextManager[Any]:
    if implementation == "ours avx2":
        return mock.patch.object(cpu_library, "instruction_set", "avx2")
    if implementation.endswith("unthreaded"):
        return torch.autograd.set_multithreading_enabled(False)
    backend = implementation.removeprefix("ours ")
    return jf.use_backend(backend) if backend in BACKENDS else nullcontext()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.function is not test_filter:
        return
    device = torch.device(metafunc.config.getoption("--device"))
    runs = [
        (case, repetition, name)
        for case in get_case_sets(device)
        for repetition in range(case.repetitions)
        for name in [*list_implementations(case, device), "limit"]
        if repetition == 0 or name.startswith((*INTERLEAVED, "empty"))
    ]
    metafunc.parametrize(("case", "repetition", "implementation"), runs, ids=str)


def test_filter(
    measure: Measure, device: torch.device, case: Case, repetition: int, implementation: str
) -> None:
    workload, metadata = get_workload(case, device), {"set": get_case_sets(device)[case]}
    with configure_implementation(implementation):
        if implementation == "limit":
            edge_count = workload.edge_index.shape[1]
            steps = case.K * (1 if case.variant == "forward" else 2)
            run, calls = limits.build_gather_limit(workload.x, edge_count, steps)
            metadata.update(calls=calls, work=edge_count * case.width * steps)
        elif implementation == "empty":
            run = workload.build_pass(limits.EmptyLayer(case.width, case.K))
        else:
            run = workload.get_checked_run(implementation)
        measure(run, str(case), implementation, REPETITION_SECONDS, **metadata)


@pytest.mark.parametrize("name", PREPARATIONS)
@pytest.mark.parametrize("case", PREPARED, ids=str)
def test_preparation(measure: Measure, device: torch.device, case: Case, name: str) -> None:
    """Layouts are built on first use, so ours includes a filter of no steps."""
    edges, node_count = graphs.load_graph(case.graph, False, device)
    x, one = torch.ones(node_count, 1, device=device), torch.ones(1, device=device)

    def prepare_pyg() -> None:
        edge_index, values = gcn_norm(edges, None, node_count, add_self_loops=False)
        to_torch_csr_tensor(edge_index.flip(0), values, node_count)

    def prepare_ours() -> None:
        graph = jf.Graph(edges, None, node_count, optimize=name != "Graph")
        jf.poly_filter(x, graph, one, jf.bases.Monomial())

    run = prepare_ours if "Graph" in name else prepare_pyg
    measure(run, str(case), name, 2 * REPETITION_SECONDS)


def measure_peak_copies(case: Case, implementation: str, device: torch.device) -> float:
    workload = Workload(case, device)
    peak_bytes = limits.measure_peak_bytes(workload.get_checked_run(implementation), device)
    return round(peak_bytes / workload.x.nbytes, 2)


@pytest.fixture(scope="module")
def memory_process() -> Iterator[Executor]:
    with limits.create_memory_process() as process:
        yield process


@pytest.mark.parametrize("name", ["unfused addmm", "plain", "ours"])
@pytest.mark.parametrize("case", MEMORY, ids=str)
def test_memory(
    measure: Measure, device: torch.device, memory_process: Executor, case: Case, name: str
) -> None:
    copies = memory_process.submit(measure_peak_copies, case, name, device).result()
    run = get_workload(case, device).get_checked_run(name)
    measure(run, str(case), name, set="memory", copies=copies)


def select_set(cases: Cases, name: str) -> Cases:
    return {case: records for case, records in cases.items() if records["ours"]["set"] == name}


def _select_records(records: Results, names: list[str]) -> list[Record]:
    return [records[name] for name in names if name in records]


def _list_speedups(cases: Cases, implementation: str, baseline_names: list[str]) -> list[float]:
    return [
        compute_speedup(records[implementation], *_select_records(records, baseline_names))
        for records in cases.values()
        if implementation in records
    ]


def _build_summary(cases: Cases) -> str:
    paper, untuned, large = (select_set(cases, name) for name in ("paper", "untuned", "large"))
    replayed, unthreaded_label = ["unfused replayed"], "with autograd on the calling thread"
    comparisons = [
        ("paper set, against unfused", paper, "ours", UNFUSED),
        ("paper set, `optimize=True`", paper, "ours optimized", UNFUSED),
        ("paper set, raw `edge_index`", paper, "ours raw", UNFUSED),
        ("paper set, held to AVX2", paper, "ours avx2", UNFUSED),
        ("paper set, both replayed", paper, "ours replayed", replayed),
        ("paper set, both replayed, `optimize=True`", paper, "ours optimized replayed", replayed),
        (f"paper set, both {unthreaded_label}", paper, "ours unthreaded", ["unfused unthreaded"]),
        ("further cases, against unfused", untuned, "ours", UNFUSED),
        ("further cases, `optimize=True`", untuned, "ours optimized", UNFUSED),
        ("large graphs, against unfused", large, "ours", UNFUSED),
        ("paper set, against plain PyTorch", paper, "ours", ["plain"]),
        (f"paper set, against {PYG_LABEL}", paper, "ours", PYG),
        ("paper set, an empty layer against unfused", paper, "empty", UNFUSED),
        ("paper set, an empty layer against PyG", paper, "empty", PYG),
        ("all cases, Triton against unfused", cases, "ours triton", UNFUSED),
        ("all cases, Triton against CUDA", cases, "ours triton", ["ours"]),
    ]
    rows = [
        [title, *(f"{reduce(speedups):.1f}×" for reduce in (geometric_mean, min, max))]
        for title, *comparison in comparisons
        if (speedups := _list_speedups(*comparison))
    ]
    return format_table(["speed-up", "geometric mean", "least", "most"], rows)


def _build_headline(cases: Cases) -> str:
    means = (geometric_mean(_list_speedups(cases, "ours", names)) for names in HEADLINE.values())
    row = ["mean speed-up on the paper's graphs", *(f"{mean:.1f}×" for mean in means)]
    return format_table(["forward and backward", *HEADLINE], [row])


def _build_cpu_details(cases: Cases) -> str:
    rows = []
    for case, records in cases.items():
        ours, limit, unfused = records["ours"], records["limit"], _select_records(records, UNFUSED)
        speedups = (format_speedup(records[name], *unfused) for name in ("ours", "ours optimized"))
        rate = f"{limit['work'] / get_seconds(ours) / 1e9:.1f}"
        limit_ratio = f"{compute_speedup(limit, ours) * limit['calls']:.1f}"
        rows.append([case, format_ms(*unfused), format_ms(ours), *speedups, rate, limit_ratio])
    header = ["case", "unfused, ms", "ours, ms", "speed-up", "optimized"]
    return format_table([*header, RATE_LABEL, "time / limit"], rows)


def _build_gpu_details(cases: Cases) -> str:
    rows = []
    for case, records in cases.items():
        ours, limit, baseline = records["ours"], records["limit"], records["unfused addmm"]
        row = {"case": case, "unfused, ms": format_ms(baseline), "CUDA, ms": format_ms(ours)}
        row["speed-up"] = format_speedup(ours, baseline)
        row["Triton's"] = format_speedup(records["ours triton"], baseline)
        if "ours replayed" in records:
            ours, baseline = records["ours replayed"], records["unfused replayed"]
            row["unfused replayed, ms"] = format_ms(baseline)
            row["CUDA replayed, ms"] = format_ms(ours)
            row["replayed speed-up"] = format_speedup(ours, baseline)
            if optimized := records.get("ours optimized replayed"):
                row["with `optimize=True`"] = format_speedup(optimized, baseline)
        else:
            row[RATE_LABEL] = f"{limit['work'] / get_seconds(ours) / 1e9:.0f}"
            row["share of bandwidth"] = f"{compute_speedup(ours, limit) / limit['calls']:.0%}"
        rows.append(row)
    return format_table(list(rows[0]), (row.values() for row in rows))


def _build_baselines(cases: Cases) -> str:
    rows = []
    for case, records in cases.items():
        names = [name for name in ("ours", "ours raw", "plain", "reference") if name in records]
        row = {"ms": case.split(",")[0]} | {name: format_ms(records[name]) for name in names}
        for model in MODELS:
            pyg = format_ms(records[f"{model} edges"], records[f"{model} csr"])
            row[f"{model}: PyG / ours"] = f"{pyg} / {format_ms(records[f'{model} ours'])}"
        rows.append(row)
    return format_table(list(rows[0]), (row.values() for row in rows))


def _build_preparation(cases: Cases) -> str:
    rows = []
    for case, records in cases.items():
        if preparations := _select_records(records, PREPARATIONS):
            pass_count = compute_speedup(records["ours"], records["optimized Graph"])
            rows.append([case.split(",")[0], *map(format_ms, preparations), f"{pass_count:.0f}"])
    return format_table(["ms", *PREPARATIONS, "optimized, in passes"], rows)


def _build_memory(cases: Cases) -> str:
    names = ["ours", "unfused addmm", "plain"]
    rows = ([case, *(f"{cases[case][name]['copies']:.1f}" for name in names)] for case in cases)
    return format_table(["peak, in copies of x", "ours", "unfused", "plain"], rows)


def build_tables(cases: Cases) -> dict[str, str]:
    large = select_set(cases, "large")  # GPU only
    build_details = _build_gpu_details if large else _build_cpu_details
    return {
        **({"large-graphs": build_details(large)} if large else {}),
        "headline": _build_headline(select_set(cases, "paper")),
        "summary": _build_summary(cases),
        "paper-set": build_details(select_set(cases, "paper")),
        "further-cases": build_details(select_set(cases, "untuned")),
        "baselines": _build_baselines(select_set(cases, "paper")),
        "preparation": _build_preparation(cases),
        "memory": _build_memory(select_set(cases, "memory")),
    }


def draw_figure(cases: Cases, results_path: Path) -> None:
    """Draw the speed-up over each baseline on the paper set, next to `results_path`."""
    from matplotlib.figure import Figure

    paper, hardware = select_set(cases, "paper"), load_file(results_path)["hardware"]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (label, names) in enumerate(HEADLINE.items()):
        speedups = _list_speedups(paper, "ours", names)
        positions = [case + 0.29 * (index - 1) for case in range(len(paper))]
        color = ("#1f6feb", "#e3862b", "#6e7781")[index]
        bars = axes.bar(positions, speedups, 0.27, color=color)
        bars.set_label(PYG_LABEL if names is PYG else label)
        axes.bar_label(bars, [f"{s:.1f}" if s < 10 else f"{s:.0f}" for s in speedups], fontsize=8)
    graph_names = [case.split(",")[0].split("_")[0] for case in paper]
    axes.set_xticks(range(len(paper)), graph_names, fontsize=9)
    axes.set_yscale("log")
    axes.set_yticks([1, 3, 10, 30, 100], ["1×", "3×", "10×", "30×", "100×"])
    axes.set_ylim(bottom=1)
    axes.set_title(f"Speed-up of a forward and backward pass, K = 10 ({hardware})", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(results_path.with_suffix(".png"), dpi=120)
