"""A linear map of a dense signal, with a block-diagonal weight, an addend and ReLU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from jacobiconv_fast._compat.tensors import is_materialized
from jacobiconv_fast._compat.tracing import is_eager
from jacobiconv_fast.backends import BACKENDS, get_backend
from jacobiconv_fast.backends.cpu import block_linear as kernel
from jacobiconv_fast.ops.recompute import is_plain_backward
from jacobiconv_fast.ops.registration import get_bare_apply


def apply_block_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    rectify: bool = False,
) -> Tensor:
    """`linear(x, weight, bias) + addend`, and then ReLU if `rectify` is set.

    A `[G, O, C]` weight is block-diagonal, and maps `[..., G * C]` to `[..., G * O]`.
    """
    if _can_fuse(x, weight, bias, addend):
        out: Tensor = _apply(x, weight, bias, addend, rectify)
        return out
    if weight.dim() == 2:
        out = linear(x, weight, bias)
    else:
        out = torch.einsum("...gc,goc->...go", _split_blocks(x, weight, -1), weight).flatten(-2)
        out = accumulate(out, bias)
    out = accumulate(out, addend)
    return out.relu() if rectify else out


def accumulate(total: Tensor, addend: Tensor | None, scale: float = 1) -> Tensor:
    """`total + scale * addend`. It may overwrite `total`, which autograd must not have saved."""
    if addend is None:
        return total
    if is_eager() and total.dtype == addend.dtype:  # `vmap` may batch `addend` alone.
        return total.add_(addend, alpha=scale)
    return total.add(addend, alpha=scale)


def _split_blocks(x: Tensor, weight: Tensor, dim: int) -> Tensor:
    """The channels of `x` as `[G, weight.shape[dim]]`."""
    return x.reshape(*x.shape[:-1], weight.shape[0], weight.shape[dim])


def _can_fuse(x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None) -> bool:
    """The kernel checks no argument, and the tensor operations raise on a mismatch."""
    if not (
        x.is_cpu
        and is_eager()
        and x.dim() == 2
        and kernel.is_kernel_faster(x, weight, addend is not None)
    ):
        return False
    dtype, width = x.dtype, weight.numel() // weight.shape[-1]
    for tensor in (x, weight, bias, addend):
        if tensor is not None and not (
            tensor.dtype is dtype and tensor.is_cpu and is_materialized(tensor)
        ):
            return False
    return (
        dtype in (torch.float32, torch.float64)
        and x.shape[1] * weight.shape[-2] == weight.numel()
        and (bias is None or bias.shape == (width,))
        and (addend is None or addend.shape == (x.shape[0], width))
        and not torch.is_autocast_enabled("cpu")
        and get_backend(x.device) is BACKENDS["cpu"]
    )


class _BlockLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, addend: Any, rectify: bool) -> Any:
        out = kernel.run_forward(x, weight, bias, addend, rectify)
        # As in `linear`, a factor that the backward pass does not read may be updated before it.
        needs = ctx.needs_input_grad
        factors = (
            x if needs[1] else _create_placeholder(x),
            weight if needs[0] else _create_placeholder(weight),
        )
        ctx.save_for_backward(*factors, out if rectify else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight, rectified), needs = ctx.saved_tensors, ctx.needs_input_grad
        if is_plain_backward(grad):
            return *kernel.run_backward(grad, x, weight, rectified, needs), None
        grad = grad if rectified is None else grad.masked_fill(rectified <= 0, 0)
        blocks = weight.reshape(-1, *weight.shape[-2:])
        grads, inputs = (
            _split_blocks(t, blocks, dim).transpose(0, 1) for t, dim in ((grad, 1), (x, 2))
        )
        return (
            (grads @ blocks).transpose(0, 1).reshape(x.shape) if needs[0] else None,
            (grads.mT @ inputs).reshape(weight.shape) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
            grad if needs[3] else None,
            None,
        )


def _create_placeholder(like: Tensor) -> Tensor:
    return like.new_empty(()).expand(like.shape)


_apply: Any = get_bare_apply(_BlockLinear)
