"""The fused operators and their derivatives.

With F(alpha) = sum_k alpha_k P_k(A), `filter` is F(alpha) x. `filter_backward` gives F(alpha) g and
the column dot products <P_k(A) g, x>. The derivatives of each are made of these two, so memory does
not grow with K at any order. `stack` and `sum` are each other's adjoints.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._native.abi import FILTER, FILTER_BACKWARD, STACK, SUM
from jacobiconv_fast._utils.modes import get_compute_dtype
from jacobiconv_fast.bases import pcd
from jacobiconv_fast.ops.dispatch import DispatchContext, Handle
from jacobiconv_fast.ops.registration import Operator

NeedsGrad = tuple[bool, ...]
Grads = tuple[Tensor | None, ...]

_TAIL = "Tensor table, bool transposed, Tensor handle"


def _filter(*arguments: Any) -> Tensor:
    x, coefficients, gamma, gamma_max, table, transposed, context = arguments
    params = FILTER, x, table.contiguous(), coefficients, gamma, gamma_max
    return context.launch(transposed, *params)[0]  # type: ignore[no-any-return]


def differentiate_filter(
    needs: NeedsGrad,
    grad: Tensor,
    x: Tensor | None,
    coefficients: Tensor,
    gamma: Tensor | None,
    gamma_max: float | None,
    table: Tensor,
    transposed: bool,
    handle: Handle,
) -> Grads:
    """The gradients of `filter`. `x` is None if only its own is needed."""
    adjoint = table, not transposed, handle
    if x is None:
        return filter(grad, coefficients, gamma, gamma_max, *adjoint), None, None
    if gamma is not None and torch.is_grad_enabled():
        # A higher derivative may follow, so PCD's chain rule runs where autograd can see it.
        alpha = pcd.scale_coefficients(coefficients, gamma, gamma_max)
        grad_x, grad_alpha, _ = filter_backward(grad, x, alpha, None, None, *adjoint)
        return grad_x, *pcd.compute_parameter_grads(grad_alpha, coefficients, gamma, gamma_max)
    grads: Grads = filter_backward(grad, x, coefficients, gamma, gamma_max, *adjoint)
    return (*grads[:2], None) if gamma is None else grads


def _filter_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    grad, x, coefficients, gamma, gamma_max, table, transposed, context = arguments
    params = FILTER_BACKWARD, grad, table.contiguous(), coefficients, gamma, gamma_max, x
    grad_x, grad_coefficients, grad_gamma = context.launch(transposed, *params)
    return grad_x, grad_coefficients, x.new_empty(0) if grad_gamma is None else grad_gamma


def _fake_filter_backward(
    grad: Tensor, x: Tensor, coefficients: Tensor, gamma: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    templates = x, coefficients, x.new_empty(0) if gamma is None else gamma
    return tuple(like.new_empty(like.shape) for like in templates)


def _differentiate_backward(
    needs: NeedsGrad,
    grad_grad_x: Tensor,
    grad_dots: Tensor,
    grad_grad_gamma: Tensor,
    grad: Tensor | None,
    x: Tensor,
    alpha: Tensor,
    gamma: Tensor | None,
    gamma_max: float | None,
    table: Tensor,
    transposed: bool,
    handle: Handle,
) -> Grads:
    if gamma is not None:
        raise NotImplementedError("filter_backward is differentiable only with gamma folded in")
    same, adjoint = ((None, None, table, flip, handle) for flip in (transposed, not transposed))
    grad_grad = filter(x, grad_dots, *adjoint)
    if grad is None:
        return grad_grad + filter(grad_grad_x, alpha, *adjoint), None, None, None
    through_filter, grad_alpha, _ = filter_backward(grad_grad_x, grad, alpha, *adjoint)
    return grad_grad + through_filter, filter(grad, grad_dots, *same), grad_alpha, None


def _run_terms(
    kind: int, x: Tensor, gamma: Any, table: Tensor, transposed: bool, context: DispatchContext
) -> Tensor:
    return context.launch(transposed, kind, x, table.contiguous(), None, gamma)[0]


def _compute_gamma_grad(stacked: Tensor, x: Tensor, gamma: Tensor, *tail: Any) -> Tensor:
    """The gradient in gamma of <stacked, stack(x, gamma)>."""
    products = stacked * stack(x.to(get_compute_dtype(x)), None, *tail)
    return pcd.compute_gamma_grad(products.flatten(0, -3).sum(0), gamma)


def differentiate_stack(
    needs: NeedsGrad, grad: Tensor, x: Tensor, gamma: Tensor, *tail: Any
) -> Grads:
    table, transposed, handle = tail
    return (
        sum(grad, gamma, table, not transposed, handle) if needs[0] else None,
        _compute_gamma_grad(grad, x, gamma, *tail) if needs[1] else None,
    )


def differentiate_sum(
    needs: NeedsGrad, grad: Tensor, xs: Tensor, gamma: Tensor, *tail: Any
) -> Grads:
    table, transposed, handle = tail
    return (
        stack(grad, gamma, table, not transposed, handle) if needs[0] else None,
        _compute_gamma_grad(xs, grad, gamma, table, not transposed, handle) if needs[1] else None,
    )


filter = Operator(
    f"filter(Tensor x, Tensor coefficients, Tensor? gamma, float? gamma_max, {_TAIL}) -> Tensor",
    3,
    _filter,
    lambda x, *_: x.new_empty(x.shape),
    differentiate_filter,
    is_batched=True,
)
filter_backward = Operator(
    "filter_backward(Tensor grad, Tensor x, Tensor coefficients, Tensor? gamma, float? gamma_max,"
    f" {_TAIL}) -> (Tensor, Tensor, Tensor)",
    4,
    _filter_backward,
    _fake_filter_backward,
    _differentiate_backward,
)
stack = Operator(
    f"stack(Tensor x, Tensor? gamma, {_TAIL}) -> Tensor",
    2,
    partial(_run_terms, STACK),
    lambda x, gamma, table, *_: x.new_empty((*x.shape[:-1], table.shape[0] + 1, x.shape[-1])),
    differentiate_stack,
    is_batched=True,
)
sum = Operator(
    f"sum(Tensor xs, Tensor? gamma, {_TAIL}) -> Tensor",
    2,
    partial(_run_terms, SUM),
    lambda xs, *_: xs.new_empty((*xs.shape[:-2], xs.shape[-1])),
    differentiate_sum,
    is_batched=True,
)
