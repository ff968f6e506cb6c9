"""Reduces a wide feature matrix to its leading singular directions."""

import torch
from torch import Tensor

_ITERATIONS = 3


def fit_projection(x: Tensor, component_count: int) -> Tensor:
    """An orthonormal `[F, component_count]` basis near the leading right singular vectors of `x`.

    This is subspace iteration on xᵀx from a fixed start. `x` is dense or COO, on the CPU.
    """
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(x.shape[1], component_count, generator=generator, dtype=x.dtype)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(x.T @ (x @ basis)).Q.contiguous()
    return basis
