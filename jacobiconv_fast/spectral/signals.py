"""The signals that are analysed: `[..., N, C]` dense or `[N, C]` sparse, read in float64."""

from collections.abc import Iterator

import torch
from torch import Tensor

from jacobiconv_fast._utils.checks import check_signal

_BLOCK_ELEMENTS = 2**24
_MIN_BLOCK_CHANNELS = 16  # channels: a multiple of the kernels' slices


def check_features(x: Tensor) -> None:
    """Raise unless `x` is a non-empty floating-point signal."""
    is_sparse = isinstance(x, Tensor) and x.layout != torch.strided
    check_signal("x", torch.empty(x.shape, dtype=x.dtype, device="meta") if is_sparse else x)
    if x.numel() == 0:
        raise ValueError(f"x is empty, with shape {list(x.shape)}, and has no spectrum")


def check_energy(energy: Tensor) -> Tensor:
    """`energy`, which holds sums of the squares of x, if it is finite."""
    if not energy.isfinite().all():
        raise ValueError("x holds NaN or infinity, or squares that overflow; clean or rescale it")
    return energy


def split_channels(x: Tensor) -> Iterator[Tensor]:
    """Dense, detached float64 blocks of the channels, so that wide features need no full copy."""
    channels = x.shape[-1]
    multiple = _BLOCK_ELEMENTS * channels // x.numel() // _MIN_BLOCK_CHANNELS
    step = max(multiple, 1) * _MIN_BLOCK_CHANNELS
    if x.layout == torch.strided:
        return (block.double() for block in x.detach().split(step, -1))
    x = x.detach().to_sparse_coo()
    blocks = torch.arange(channels, device=x.device).split(step)
    return (x.index_select(-1, block).to_dense().double() for block in blocks)
