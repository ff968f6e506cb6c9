"""Σ_k alpha[k] h_k, where each channel's h_k is the orthonormal basis of its Krylov space."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from jacobiconv_fast._compat.tensors import is_materialized
from jacobiconv_fast._compat.tracing import is_eager
from jacobiconv_fast._utils.modes import get_compute_dtype, to_widest_dtype
from jacobiconv_fast.ops.dispatch import DispatchContext
from jacobiconv_fast.ops.linear_operator import LinearOperator
from jacobiconv_fast.ops.recompute import differentiate_composite, is_plain_backward
from jacobiconv_fast.ops.registration import get_bare_apply


def filter_with_lanczos(operator: LinearOperator, x: Tensor, alpha: Tensor) -> Tensor:
    """For `[..., N, C]` and `[K+1, C]`. Each channel of each batch has a basis of its own."""
    dtype, context = get_compute_dtype(x), operator.handle
    signal, alpha = x.to(dtype), alpha.to(dtype)
    if not (
        type(operator) is LinearOperator
        and type(context) is DispatchContext
        and context.backend.runs_lanczos
        and is_eager()
        and x.numel()
        and is_materialized(x)
        and is_materialized(alpha)
    ):
        return _run_products(operator, signal, alpha).to(x.dtype)
    if x.dim() == 2:
        return _apply(operator, signal, alpha).to(x.dtype)
    by_node = signal.movedim(-2, 0)
    out = _apply(operator, by_node.flatten(1), alpha.repeat(1, x.shape[:-2].numel()))
    return out.view(by_node.shape).movedim(0, -2).to(x.dtype).contiguous()


def _normalize(residual: Tensor, min_norm: float) -> Tensor:
    """`residual` at unit length, or zero. Masking before the root keeps the gradient finite."""
    square = residual.square().sum(-2, keepdim=True)
    is_zero = square.detach().sqrt() < min_norm
    return residual * square.masked_fill(is_zero, 1).rsqrt().masked_fill(is_zero, 0)


def _run_products(operator: LinearOperator, x: Tensor, alpha: Tensor) -> Tensor:
    limits = torch.finfo(x.dtype)
    terms = [_normalize(to_widest_dtype(x), limits.tiny).to(x.dtype)]
    out = alpha[0] * terms[0]
    for row in alpha.unbind()[1:]:
        residual = operator.multiply(terms[0])
        for term in terms:
            residual = residual - (residual * term).sum(-2, keepdim=True) * term
        terms = [_normalize(residual, limits.eps**0.5), terms[0]]
        out = out + row * terms[0]
    return out


class _LanczosFilter(Function):
    @staticmethod
    def forward(ctx: Any, operator: Any, x: Tensor, alpha: Tensor) -> Tensor:
        terms = x.new_empty((alpha.shape[0], *x.shape))
        factors = x.new_empty((alpha.shape[0], 3, x.shape[1]), dtype=torch.float64)
        ctx.operator, context = operator, operator.handle
        ctx.save_for_backward(x, alpha, terms, factors)
        out: Tensor = context.backend.run_lanczos(context.matrix, x, alpha, terms, factors, None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, alpha, *state), context = ctx.saved_tensors, ctx.operator.handle
        if not is_plain_backward(grad):
            run, needs = partial(_run_products, ctx.operator), ctx.needs_input_grad[1:]
            return None, *differentiate_composite(run, (x, alpha), needs, grad)
        matrix, grad_alpha = context.get_matrix(True), alpha.new_empty(alpha.shape)
        return (
            None,
            context.backend.run_lanczos(matrix, grad, alpha, *state, grad_alpha),
            grad_alpha,
        )


_apply: Callable[..., Tensor] = get_bare_apply(_LanczosFilter)
