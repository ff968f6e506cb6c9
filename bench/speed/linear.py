"""`DropoutLinear` against `Dropout` then `Linear`, forward plus backward, at each density."""

from functools import lru_cache

import pytest
import torch

import jacobiconv_fast as jf
from bench.store import Cases
from bench.tables import format_table
from bench.timing import Measure, format_speedup

SHAPES = [(5000, 256, 256), (5000, 500, 64), (5000, 500, 7), (5000, 64, 7), (200, 64, 7)]
# By name: the density, p, and whether x needs a gradient.
INPUTS = {
    "1% nonzero": (0.01, 0.5, False),
    "30%": (0.3, 0.5, False),
    "100%": (1.0, 0.5, False),
    "hidden layer": (0.5, 0.5, True),
    "1%, p = 0": (0.01, 0.0, False),
    "100%, p = 0": (1.0, 0.0, False),
}


@lru_cache(maxsize=1)
def create_input(shape: tuple[int, ...], density: float, device: torch.device) -> torch.Tensor:
    return (torch.randn(shape) * (torch.rand(shape) < density)).to(device)


@pytest.mark.parametrize("implementation", ["plain", "ours"])
@pytest.mark.parametrize("repetition", range(2))
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_pass(
    measure: Measure,
    device: torch.device,
    shape: tuple[int, int, int],
    kind: str,
    repetition: int,
    implementation: str,
) -> None:
    (rows, *channels), (density, p, is_hidden) = shape, INPUTS[kind]
    layer: torch.nn.Module = jf.DropoutLinear(*channels, p)
    if implementation == "plain":
        layer = torch.nn.Sequential(torch.nn.Dropout(p), torch.nn.Linear(*channels))
    x = create_input(shape[:2], density, device).detach().requires_grad_(is_hidden)
    leaves = [*layer.to(device).parameters(), *[x] * is_hidden]
    grad, row = torch.randn(rows, channels[1], device=device), "{:,} × {} → {}".format(*shape)
    case = f"{row}, {kind}"
    measure(
        lambda: torch.autograd.grad(layer(x), leaves, grad), case, implementation, 0.03, row=row
    )


def build_tables(cases: Cases) -> dict[str, str]:
    rows: dict[str, list[str]] = {}
    for records in cases.values():
        ours = records["ours"]
        rows.setdefault(ours["row"], [ours["row"]]).append(format_speedup(ours, records["plain"]))
    return {"linear": format_table(["x → channels", *INPUTS], rows.values())}
