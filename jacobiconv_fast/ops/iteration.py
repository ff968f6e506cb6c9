"""Repeats z ← post_step(alpha Â z + (1 - alpha) x) from z = x, which is not a polynomial."""

from collections.abc import Callable

import torch
from torch import Tensor

from jacobiconv_fast._compat.tensors import create_guard, is_materialized
from jacobiconv_fast._compat.tracing import is_eager, needs_grad
from jacobiconv_fast._native.abi import PRODUCT
from jacobiconv_fast.backends.interface import LaunchParams, Projection
from jacobiconv_fast.backends.native import NativeBackend
from jacobiconv_fast.ops.dispatch import DispatchContext
from jacobiconv_fast.ops.linear_operator import LinearOperator

type PostStep = Projection | Callable[[Tensor], Tensor]


def run_fused_iteration(
    operator: LinearOperator, x: Tensor, count: int, alpha: float | Tensor, post_step: PostStep
) -> Tensor | None:
    """`count` steps in one launch, or None if no kernel serves these arguments."""
    if (
        type(post_step) is not Projection
        or (post_step.is_fixed is not None and post_step.fixed_values is not x)
        or isinstance(alpha, Tensor)
        or count < 1
        or x.dim() != 2
        or (context := _get_native_context(operator, x)) is None
    ):
        return None
    return context.backend.iterate(context.matrix, x, count, alpha, post_step)


def run_iteration(
    operator: LinearOperator,
    x: Tensor,
    count: int,
    alpha: float | Tensor,
    post_step: PostStep,
    get_operator: Callable[[Tensor], LinearOperator] | None = None,
) -> Tensor:
    """`count` products. `get_operator` validates a result of `post_step` that is unlike x."""
    z, multiply = x, plan_product(operator, x)
    restart = (1 - alpha) * x if isinstance(alpha, Tensor) or alpha != 1 else None
    for _ in range(count):
        if get_operator is not None and not _has_same_metadata(z, x):
            multiply = get_operator(z).multiply
        z = multiply(z)
        if restart is not None and is_eager() and not isinstance(alpha, Tensor):
            torch.add(restart, z, alpha=alpha, out=z)
        elif restart is not None:
            z = (alpha * z + restart).to(z.dtype)
        z = post_step(z)
    return z


def _has_same_metadata(x: Tensor, other: Tensor) -> bool:
    if not isinstance(x, Tensor) or x.layout != other.layout:
        return False
    return (x.shape, x.dtype, x.device) == (other.shape, other.dtype, other.device)


def _get_native_context(operator: LinearOperator, x: Tensor) -> DispatchContext | None:
    """The operator's context, if a kernel may read `x` directly and no gradient is needed."""
    context = operator.handle
    if (
        is_eager()
        and type(operator) is LinearOperator
        and type(context) is DispatchContext
        and is_materialized(x)
        and not needs_grad(x)
        and x.numel() > 0
        and x.itemsize > 2
    ):
        return context
    return None


def plan_product(operator: LinearOperator, like: Tensor) -> Callable[[Tensor], Tensor]:
    """`operator.multiply`, with the launch packed once for signals with the metadata of `like`."""
    context = _get_native_context(operator, like)
    if not (
        context is not None
        and isinstance(context.backend, NativeBackend)
        and like.is_contiguous()
        and like.dim() <= 3
    ):
        return operator.multiply
    guard = create_guard(like)
    launch = context.backend.create_template(context.matrix, LaunchParams(PRODUCT, like))

    def multiply(x: Tensor) -> Tensor:
        if not guard(x):
            return operator.multiply(x)
        out = torch.empty_like(x)
        launch(x.data_ptr(), 0, out.data_ptr(), 0, 0, 0, 0, 0)
        return out

    return multiply
