"""Dense operations that the drop-ins run between sparse products."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.nn import Linear

from jacobiconv_fast._compat.modules import is_plain
from jacobiconv_fast.ops.block_linear import accumulate, apply_block_linear
from jacobiconv_fast.ops.linear import apply_dropout, apply_dropout_linear


def apply_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float = 0.0,
    dense_linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = apply_block_linear,
) -> Tensor:
    """`dense_linear(dropout(x, p), weight, bias)`, which skips the zeros of constant features."""
    if (  # The kernel checks no argument, and `dense_linear` raises on a mismatch.
        not x.requires_grad
        and x.is_floating_point()
        and x.device == weight.device
        and weight.shape[1:] == x.shape[-1:]
        and (bias is None or bias.shape == weight.shape[:1])
    ):
        return apply_dropout_linear(x, weight, bias, p, dense_linear)
    return dense_linear(apply_dropout(x, p) if p else x, weight, bias)


def call_linear(lin: Linear, x: Tensor) -> Tensor:
    """`lin(x)`, through `apply_linear` unless `lin` is hooked, lazy or replaced."""
    out: Tensor = apply_linear(x, lin.weight, lin.bias) if is_plain(lin) else lin(x)
    return out


def apply_affine(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    """`apply_block_linear(x, weight).to(dtype) + bias`. Autocast does not narrow `bias`."""
    if x.is_cpu and x.dtype == weight.dtype and not torch.is_autocast_enabled("cpu"):
        return apply_block_linear(x, weight, bias)
    return accumulate(apply_block_linear(x, weight).to(dtype), bias)


def propagates_first(x: Tensor, out_channels: int, in_channels: int) -> bool:
    """Whether (Â x) W is faster than Â (x W). It adds the bias for free, but fills x's zeros."""
    return in_channels < out_channels or (in_channels == out_channels and x.requires_grad)
