"""Chebyshev series, the common representation of responses, bases and moments."""

import math

import torch
from torch import Tensor

from jacobiconv_fast._utils.modes import cache_constant
from jacobiconv_fast.bases import Basis


@cache_constant
def compute_nodes(count: int) -> Tensor:
    """The roots of T_count, in z."""
    halves = torch.arange(0.5, count, dtype=torch.float64, device="cpu")
    return torch.cos(halves * (math.pi / count))


def to_series(values: Tensor, K: int) -> Tensor:
    """The coefficients of T_0 to T_K from `values` at `compute_nodes`, along the last dimension."""
    count = values.shape[-1]
    shift = _compute_shift(count, K, values.device)
    series: Tensor = (torch.fft.rfft(values, 2 * count)[..., : K + 1] * shift).real
    return series.contiguous()


@cache_constant
def _compute_shift(count: int, K: int, device: torch.device) -> Tensor:
    """The twiddle factors of the cosine transform, whose nodes are half a step off the FFT grid."""
    k = torch.arange(K + 1, dtype=torch.float64, device=device)
    return torch.polar((1 + k.sign()) / count, k * (-math.pi / 2 / count))


def expand_in_chebyshev(basis: Basis, K: int) -> Tensor:
    """The `[K+1, K+1]` matrix whose column k is the series of term k of `basis`."""
    return to_series(basis.evaluate(compute_nodes(K + 1), K).T, K).T
