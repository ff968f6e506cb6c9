"""The paper's signal density f(λ) = ΔF/Δλ, from Chebyshev moments (kernel polynomial method)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jacobiconv_fast._utils.limits import MAX_K, check_count
from jacobiconv_fast.graph.inputs import Adjacency
from jacobiconv_fast.spectral.operator import prepare_operator
from jacobiconv_fast.spectral.signals import check_energy, check_features, split_channels

_MAX_BINS = 2**14


class Density(NamedTuple):
    """A signal's energy for each unit of λ, in equal bins that cover [0, 2]."""

    lam: Tensor  # [bins], the centres
    density: Tensor  # [bins, C]; twice a column's mean is that channel's sum of squares

    def cumulative(self) -> Tensor:
        """The paper's F: the energy up to the end of each bin, as `[bins, C]`."""
        return self.density.cumsum(0) * (2 / len(self.lam))


def chebyshev_moments(x: Tensor, graph: Adjacency, num_moments: int) -> Tensor:
    """xᵀ T_k(Â) x for k < `num_moments`, as `[num_moments, C]` in float64, from one pass.

    `x` is a dense `[..., N, C]`, whose batches are summed, or a sparse `[N, C]`.
    """
    check_features(x)
    if check_count("num_moments", num_moments, MAX_K + 1) == 0:
        raise ValueError("num_moments must be at least 1")
    operator = prepare_operator(x, graph)
    moments = [operator.compute_moments(block, num_moments) for block in split_channels(x)]
    return check_energy(torch.cat(moments, 1))


def signal_density(x: Tensor, graph: Adjacency, num_moments: int = 32, bins: int = 200) -> Density:
    """The density of each channel of `x`, in float64, from one pass of `num_moments` - 1 products.

    It is never negative, and blurs a frequency over about π / `num_moments`, less near 0 and 2.
    """
    if check_count("bins", bins, _MAX_BINS) == 0:
        raise ValueError("bins must be at least 1")
    moments = chebyshev_moments(x, graph, num_moments)
    k = torch.arange(num_moments, dtype=torch.float64, device=x.device)
    edges = torch.linspace(0, 2, bins + 1, dtype=torch.float64, device=x.device)
    # With λ = 1 - cos θ the density is a cosine series in θ. Integrating it over each bin keeps
    # the energy exact, and the ends finite, where most signals have a spike.
    theta = torch.acos(1 - edges)[:, None]
    integrals = torch.where(k == 0, theta, 2 * torch.sin(k * theta) / k) / math.pi
    # Jackson damping replaces the Gibbs oscillations by the narrowest non-negative kernel.
    n, angle = num_moments + 1, math.pi / (num_moments + 1)
    damping = ((n - k) * torch.cos(k * angle) + torch.sin(k * angle) / math.tan(angle)) / n
    energy = (integrals.diff(dim=0) * damping) @ moments
    return Density((edges[1:] + edges[:-1]) / 2, energy.clamp(min=0) * (bins / 2))
