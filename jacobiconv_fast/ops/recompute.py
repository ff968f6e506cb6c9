"""The backward pass of an eager kernel, where its result must itself be differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jacobiconv_fast._compat.tensors import is_materialized
from jacobiconv_fast._compat.tracing import is_eager


def is_plain_backward(grad: Tensor) -> bool:
    """Whether a backward pass is neither differentiated nor transformed, so may call kernels."""
    return not torch.is_grad_enabled() and is_eager() and is_materialized(grad)


def differentiate_composite(
    function: Callable[..., Tensor], inputs: Sequence[Any], needs: Sequence[bool], grad: Tensor
) -> tuple[Any, ...]:
    """The gradients of `function(*inputs)`, which can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may depend on another. A view of each keeps the derivatives partial.
        inputs = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        out = function(*inputs)
    leaves = [tensor for tensor, is_needed in zip(inputs, needs, strict=True) if is_needed]
    grads = iter(
        torch.autograd.grad(out, leaves, grad, create_graph=create_graph, allow_unused=True)
    )
    return tuple(next(grads) if is_needed else None for is_needed in needs)
