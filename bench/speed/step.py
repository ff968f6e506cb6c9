"""A user's whole step: forward, loss, backward and Adam, with dense x and a raw `edge_index`."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from statistics import geometric_mean

import pytest
import torch
from torch import Tensor
from torch.nn import Dropout, Linear, ReLU, Sequential
from torch.nn.functional import cross_entropy, normalize
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import jacobiconv_fast as jf
from bench import baselines, graphs, limits
from bench.store import Cases
from bench.tables import format_table
from bench.timing import Measure, compute_speedup, format_ms, format_speedup
from jacobiconv_fast.training import load_data

# The kernels were tuned on Cora and Photo, which the mean leaves out.
TUNED = ("cora", "photo")
HELD_OUT = (
    "texas",
    "citeseer",
    "chameleon",
    "actor",
    "squirrel",
    "computers",
    "dblp",
    "coauthor_cs",
)
MODELS, IMPLEMENTATIONS = ("JacobiConv", "APPNP network"), ("plain", "ours")
HIDDEN, P = 64, 0.5


class PlainJacobiProp(baselines.TensorJacobi):
    """K steps of PyG's message passing under autograd."""

    def __init__(self, channels: int) -> None:
        super().__init__((torch.empty(0), torch.empty(0)), channels)
        self.conv = pyg.LGConv(normalize=False)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        graph, terms = gcn_norm(edge_index, None, len(x), add_self_loops=False), [x]
        for s, t, u in self.table:
            term = s * self.conv(terms[-1], *graph) + t * terms[-1]
            terms.append(term - u * terms[-2] if len(terms) > 1 else term)
        return (torch.stack(terms) * self.compute_alpha()[:, None]).sum(0)


class Network(torch.nn.Module):
    def __init__(self, prop: torch.nn.Module, *layers: torch.nn.Module) -> None:
        super().__init__()
        self.layers, self.prop = Sequential(*layers), prop

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.prop(self.layers(x), edge_index)


def create_model(model: str, implementation: str, features: int, classes: int) -> torch.nn.Module:
    torch.manual_seed(0)
    if model == "JacobiConv" and implementation == "ours":
        return jf.JacobiConv(features, classes, input_dropout=P, dropout=P)
    if model == "JacobiConv":
        layers = Dropout(P), pyg.Linear(features, classes), Dropout(P)
        return Network(PlainJacobiProp(classes), *layers)
    if implementation == "ours":
        first, second = jf.DropoutLinear(features, HIDDEN, P), jf.DropoutLinear(HIDDEN, classes, P)
        return Network(jf.APPNP(10, 0.1), first, ReLU(), second)
    layers = Dropout(P), Linear(features, HIDDEN), ReLU(), Dropout(P), Linear(HIDDEN, classes)
    return Network(pyg.APPNP(10, 0.1), *layers)


@lru_cache(maxsize=1)
def load_inputs(name: str, device: torch.device) -> tuple[Tensor, ...]:
    data = load_data(graphs.get_path(name))
    train = torch.randperm(len(data.y))[: len(data.y) * 6 // 10]
    tensors = normalize(data.x.to_dense(), p=1), graphs.load_graph(name)[0], train, data.y[train]
    return tuple(tensor.to(device) for tensor in tensors)


@lru_cache(maxsize=1)
def build_steps(name: str, model: str, device: torch.device) -> dict[str, Callable[[], None]]:
    """Each implementation's step. Their logits are compared without dropout."""
    x, edge_index, train, y = load_inputs(name, device)
    shape = x.shape[1], graphs.SIZES[name].width
    modules = [create_model(model, key, *shape).to(device) for key in IMPLEMENTATIONS]
    with torch.no_grad():
        expected, actual = (module.eval()(x, edge_index) for module in modules)
    assert (actual - expected).norm() <= 1e-4 * expected.norm()

    def build_step(module: torch.nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.Adam(module.train().parameters(), 0.01, fused=True)

        def run_step() -> None:
            optimizer.zero_grad()
            cross_entropy(module(x, edge_index)[train], y).backward()
            optimizer.step()

        run_step()
        return run_step

    return dict(zip(IMPLEMENTATIONS, map(build_step, modules), strict=True))


def measure_peak_megabytes(name: str, model: str, device: torch.device) -> dict[str, float]:
    steps = build_steps(name, model, device)
    return {key: round(limits.measure_peak_bytes(steps[key], device) / 1e6, 1) for key in steps}


@pytest.fixture(scope="module")
def get_peaks(device: torch.device) -> Iterator[Callable[[str, str], dict[str, float]]]:
    with limits.create_memory_process() as process:
        yield lru_cache(
            lambda *case: process.submit(measure_peak_megabytes, *case, device).result()
        )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", [n for n in TUNED + HELD_OUT if graphs.get_path(n).exists()])
def test_step(
    measure: Measure,
    get_peaks: Callable[[str, str], dict[str, float]],
    device: torch.device,
    name: str,
    model: str,
    implementation: str,
) -> None:
    peak, run = get_peaks(name, model)[implementation], build_steps(name, model, device)
    measure(run[implementation], f"{name}, {model}", implementation, 0.3, peak_megabytes=peak)


def build_tables(cases: Cases) -> dict[str, str]:
    rows, held_out = [], []
    for case, records in cases.items():
        plain, ours = (records[key] for key in IMPLEMENTATIONS)
        peaks = (f"{record['peak_megabytes']:,.1f}" for record in (plain, ours))
        rows.append([case, format_ms(plain), format_ms(ours), format_speedup(ours, plain), *peaks])
        held_out += [compute_speedup(ours, plain)] * case.startswith(HELD_OUT)
    rows.append(
        ["geometric mean, not tuned to", "", "", f"**{geometric_mean(held_out):.1f}×**", "", ""]
    )
    header = ["step", "plain, ms", "ours, ms", "speed-up", "plain, MB", "ours, MB"]
    headline = [
        [
            "speed-up over PyTorch and PyG",
            f"{geometric_mean(held_out):.1f}×",
            f"{min(held_out):.1f}×",
        ]
    ]
    return {
        "step": format_table(header, rows),
        "step-headline": format_table(["a whole training step", "mean", "worst"], headline),
    }
