"""Checks a back end against the reference on this machine, and times both."""

import statistics
import time
from typing import NamedTuple

import torch
from torch import Tensor

import jacobiconv_fast as jf
from jacobiconv_fast.backends import BACKENDS

_NODES, _EDGES, _CHANNELS, _K, _REPEATS = 10_000, 100_000, 8, 10, 15
_TOLERANCE = 1e-4
DESCRIPTION = (
    f"Each ran JacobiProp({_CHANNELS}, K={_K}) forward and backward in float32, on {_NODES:,} nodes"
    f" and {_EDGES:,} edges. The relative error must be under {_TOLERANCE:.0e}. The reference is"
    " plain PyTorch and works in float64, so it is slower than the best unfused code."
)


class Report(NamedTuple):
    """The reason that a back end is `missing`, or its results."""

    backend: str
    missing: str | None = None
    device: str | None = None
    error: float = torch.nan  # the largest of the output's and the three gradients'
    seconds: float = torch.nan
    reference_seconds: float = torch.nan  # on the same device
    agrees: bool = False


def check_backend(name: str) -> Report:
    has_cuda = torch.cuda.is_available()
    device = torch.device("cuda" if has_cuda and name != "cpu" else "cpu")
    if reason := BACKENDS[name].get_unavailable_reason(device):
        needs_gpu = name != "cpu" and not has_cuda
        return Report(name, f"PyTorch {torch.__version__} finds no GPU" if needs_gpu else reason)
    generator = torch.Generator().manual_seed(0)
    edges = torch.randint(_NODES, (2, _EDGES // 2), generator=generator)
    graph = jf.Graph(torch.cat([edges, edges.flip(0)], 1).to(device), num_nodes=_NODES)
    x, grad = torch.randn(2, _NODES, _CHANNELS, generator=generator).to(device)
    x, layer = x.detach().requires_grad_(), jf.JacobiProp(_CHANNELS, _K, a=1.0, b=0.5).to(device)

    def time_backend(backend: str) -> tuple[list[Tensor], float]:
        times = []
        with jf.use_backend(backend):
            for _ in range(_REPEATS):
                start = time.perf_counter()
                z = layer(x, graph)
                grads = torch.autograd.grad(z, [x, *layer.parameters()], grad)
                if x.is_cuda:
                    torch.cuda.synchronize(device)
                times.append(time.perf_counter() - start)
        return [z.detach(), *grads], statistics.median(times)

    (actual, seconds), (expected, reference_seconds) = map(time_backend, (name, "reference"))
    errors = [(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]
    error = torch.stack(errors).max().item()
    return Report(name, None, str(device), error, seconds, reference_seconds, error <= _TOLERANCE)
