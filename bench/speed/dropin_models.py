"""The nine drop-ins that are not one polynomial filter, against PyG's classes of the same names.

A case's builder takes the library, which is the only difference between the two sides.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from statistics import geometric_mean
from types import SimpleNamespace
from typing import Any

import pytest
import torch
import torch_geometric
from torch import Tensor
from torch_geometric.data import Data

import jacobiconv_fast as jf
from bench import graphs
from bench.store import Cases
from bench.tables import format_table
from bench.timing import Measure, compute_speedup
from jacobiconv_fast.training import load_data

Step = Callable[[], tuple[Tensor, ...]]

PYG = SimpleNamespace(**vars(torch_geometric.transforms) | vars(torch_geometric.nn))
LIBRARIES = {"PyG": PYG, "ours": jf}
# These drop-ins were tuned on Cora, Chameleon and Photo.
GRAPHS = ("citeseer", "actor", "squirrel", "dblp")
WIDTH = 64
ARMA_STACKS = {"num_stacks": 3, "num_layers": 2, "shared_weights": True}  # as in PyG's example


@lru_cache(maxsize=1)
def load_graph(name: str, device: torch.device) -> Data:
    """Dense features, labels, symmetrised edges, and a mask of 60% of the nodes."""
    data = load_data(graphs.get_path(name))
    mask = torch.rand(len(data.y), generator=torch.Generator().manual_seed(0)) < 0.6
    return Data(data.x.to_dense(), graphs.load_graph(name)[0], y=data.y, mask=mask).to(device)


def draw_signal(data: Data, width: int) -> Tensor:
    return torch.randn(data.num_nodes, width, device=data.x.device)


def build_pass(module: torch.nn.Module, data: Data, run: Callable[[], Tensor], *xs: Tensor) -> Step:
    """`run`, and the gradients of its result in `xs` and in the module's parameters."""
    leaves, grads = [*xs, *module.to(data.x.device).parameters()], []

    def run_step() -> tuple[Tensor, ...]:
        out = run()
        if not grads:
            grads.append(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out))
        return out, *torch.autograd.grad(out, leaves, grads, allow_unused=True)

    return run_step


def build_hidden_layer(name: str, library: Any, data: Data, **options: Any) -> Step:
    layer, x = getattr(library, name)(WIDTH, WIDTH, **options), draw_signal(data, WIDTH)
    return build_pass(layer, data, partial(layer, x, data.edge_index), x.requires_grad_())


def build_first_layer(name: str, width: int, library: Any, data: Data, **options: Any) -> Step:
    layer = getattr(library, name)(data.num_features, width, **options)
    return build_pass(layer, data, partial(layer, data.x, data.edge_index))


def build_gcn2_conv(library: Any, data: Data) -> Step:
    layer = library.GCN2Conv(WIDTH, 0.1, 0.5, 2)
    signals = [draw_signal(data, WIDTH).requires_grad_() for _ in range(2)]
    return build_pass(layer, data, partial(layer, *signals, data.edge_index), *signals)


def build_light_gcn(pair_count: int | None, library: Any, data: Data) -> Step:
    """Scores of new random pairs in each step, or with no `pair_count`, of every edge."""
    model, generator = library.LightGCN(data.num_nodes, WIDTH, 3), torch.Generator().manual_seed(0)

    def score_pairs() -> Tensor:
        if pair_count is None:
            return model(data.edge_index)
        pairs = torch.randint(data.num_nodes, (2, pair_count), generator=generator)
        return model(data.edge_index, pairs.to(data.x.device))

    return build_pass(model, data, score_pairs)


def build_label_propagation(layer_count: int, library: Any, data: Data) -> Step:
    model = library.LabelPropagation(layer_count, 0.9)
    return lambda: (model(data.y, data.edge_index, data.mask),)


def build_correct_and_smooth(autoscale: bool, library: Any, data: Data) -> Step:
    model = library.CorrectAndSmooth(50, 0.8, 50, 0.8, autoscale)
    y_soft = draw_signal(data, int(data.y.max()) + 1).softmax(1)
    return lambda: (model(y_soft, data.y[data.mask], data.mask, data.edge_index),)


def build_sign(width: int | None, library: Any, data: Data) -> Step:
    x = data.x if width is None else draw_signal(data, width)
    return lambda: (library.SIGN(3)(Data(x, data.edge_index)).x3,)


def build_feature_propagation(mask_width: int, library: Any, data: Data) -> Step:
    x = draw_signal(data, 128)
    missing = (torch.rand(len(x), mask_width, device=x.device) < 0.9).expand_as(x).contiguous()
    return lambda: (library.FeaturePropagation(missing)(Data(x, data.edge_index)).x,)


CASES: dict[str, Callable[[Any, Data], Step]] = {
    "GCNConv, hidden": partial(build_hidden_layer, "GCNConv"),
    "GCNConv, features to 64": partial(build_first_layer, "GCNConv", WIDTH),
    "GCN2Conv, hidden": build_gcn2_conv,
    "MixHopConv, hidden": partial(build_hidden_layer, "MixHopConv"),
    "MixHopConv, features to 60": partial(build_first_layer, "MixHopConv", 60),
    "ARMAConv, hidden": partial(build_hidden_layer, "ARMAConv"),
    "ARMAConv, 3 stacks, hidden": partial(build_hidden_layer, "ARMAConv", **ARMA_STACKS),
    "ARMAConv, 3 stacks, features to 16": partial(build_first_layer, "ARMAConv", 16, **ARMA_STACKS),
    "LightGCN, 4,096 pairs": partial(build_light_gcn, 4096),
    "LightGCN, every edge": partial(build_light_gcn, None),
    "LabelPropagation, 3 steps": partial(build_label_propagation, 3),
    "LabelPropagation, 50 steps": partial(build_label_propagation, 50),
    "CorrectAndSmooth, autoscale": partial(build_correct_and_smooth, True),
    "CorrectAndSmooth, fixed scale": partial(build_correct_and_smooth, False),
    "SIGN, width 128": partial(build_sign, 128),
    "SIGN, features": partial(build_sign, None),
    "FeaturePropagation, missing entries": partial(build_feature_propagation, 128),
    "FeaturePropagation, missing nodes": partial(build_feature_propagation, 1),
}


@lru_cache(maxsize=1)
def build_steps(name: str, case: str, device: torch.device) -> dict[str, Step]:
    """Each library's step, checked for equality."""
    steps, data = {}, load_graph(name, device)
    for key, library in LIBRARIES.items():
        torch.manual_seed(0)
        steps[key] = CASES[case](library, data)
    pairs = list(zip(steps["ours"](), steps["PyG"](), strict=True))
    # ReLU's derivative is discontinuous, so rounding one input near zero changes the gradients.
    for actual, expected in pairs[:1] if case.startswith("ARMAConv") else pairs:
        assert (actual is None) == (expected is None)
        assert expected is None or (actual - expected).norm() <= 1e-4 * expected.norm()
    return steps


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", [name for name in GRAPHS if graphs.get_path(name).exists()])
def test_case(measure: Measure, device: torch.device, name: str, case: str, library: str) -> None:
    run = build_steps(name, case, device)[library]
    measure(run, f"{case}; {name}", library, 0.05, row=case, graph=name)


def build_tables(cases: Cases) -> dict[str, str]:
    speedups = {
        (records["ours"]["row"], records["ours"]["graph"]): compute_speedup(
            records["ours"], records["PyG"]
        )
        for records in cases.values()
    }
    rows, names = (list(dict.fromkeys(keys)) for keys in zip(*speedups, strict=True))
    lines = [[row, *(speedups[row, name] for name in names)] for row in rows]
    for line in lines:
        line.append(geometric_mean(line[1:]))
    columns = [[speedups[row, name] for row in rows] for name in names] + [[*speedups.values()]]
    lines += [["**geometric mean**", *map(geometric_mean, columns)]]
    lines += [["**worst case**", *map(min, columns)]]
    cells = ([title, *(f"{value:.1f}×" for value in values)] for title, *values in lines)
    return {"drop-in-models": format_table(["speed-up over PyG", *names, "all"], cells)}
