"""Time and memory on a graph of 60 million edges, and on one a tenth of its size."""

import pytest
import torch
from torch import Tensor

import jacobiconv_fast as jf
from bench import graphs, limits
from bench.store import Cases
from bench.tables import format_table
from bench.timing import Measure, get_seconds

SIZES = {
    "250,000 nodes, 6 million edges": 250_000,
    "2.5 million nodes, 60 million edges": 2_500_000,
}
WIDTH, DEGREE = 47, 24
STAGES = "prepare", "forward_and_backward"


class Job:
    def __init__(self, node_count: int, device: torch.device) -> None:
        half = graphs.generate_power_law(node_count, node_count * DEGREE // 2).to(device)
        self.edge_index = torch.cat([half, half.flip(0)], 1)
        self.x, self.grad = torch.randn(2, node_count, WIDTH, device=device)
        self.prop = jf.JacobiProp(WIDTH).to(device)

    def prepare(self) -> None:
        """Layouts are built on first use, so this includes a filter of no steps, both ways."""
        self.graph = self.prop.prepare(self.edge_index, None, len(self.x))
        x = self.x[:, :1].detach().requires_grad_()
        jf.poly_filter(x, self.graph, x.new_ones(1), self.prop.basis).sum().backward()

    def run_pass(self) -> tuple[Tensor, ...]:
        z = self.prop(self.x.requires_grad_(), self.graph)
        return torch.autograd.grad(z, [self.x, *self.prop.parameters()], self.grad)


def measure_peak_gigabytes(node_count: int, device: torch.device) -> float:
    """The peak memory of the whole process, including the inputs and PyTorch."""
    job = Job(node_count, device)
    job.prepare()
    job.run_pass()
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return limits.read_status_bytes("VmHWM") / 1e9


@pytest.fixture(scope="module", params=SIZES)
def scale_case(request: pytest.FixtureRequest, device: torch.device) -> tuple[str, Job, float]:
    with limits.create_memory_process() as process:
        peak = process.submit(measure_peak_gigabytes, SIZES[request.param], device).result()
    return request.param, Job(SIZES[request.param], device), round(peak, 2)


@pytest.mark.parametrize("stage", STAGES)
def test_scale(measure: Measure, scale_case: tuple[str, Job, float], stage: str) -> None:
    case, job, peak = scale_case
    if not hasattr(job, "graph"):
        job.prepare()
    measure(job.prepare if stage == "prepare" else job.run_pass, case, stage, gigabytes=peak)


def test_limit(measure: Measure, scale_case: tuple[str, Job, float]) -> None:
    """The gathers of a forward and backward pass alone, as a lower bound on its time."""
    case, job, _ = scale_case
    run, calls = limits.build_gather_limit(job.x, job.edge_index.shape[1], 2 * job.prop.K)
    measure(run, case, "limit", calls=calls)


def build_tables(cases: Cases) -> dict[str, str]:
    rows = []
    for case, records in cases.items():
        times = [get_seconds(records[stage]) for stage in STAGES]
        times.append(get_seconds(records["limit"]) / records["limit"]["calls"])
        rows.append([case, *(f"{t:.3g}" for t in times), f"{records['prepare']['gigabytes']:.1f}"])
    header = ["graph", "preparation, s", "forward and backward, s", "limit, s", "peak, GB"]
    return {"scale": format_table(header, rows)}
