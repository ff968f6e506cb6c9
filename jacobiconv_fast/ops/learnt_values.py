"""The stored values of a prepared matrix, as a differentiable function of its edge weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import pad

from jacobiconv_fast.graph.matrix import Matrix, SparsityPattern, cache_layout
from jacobiconv_fast.graph.weights import compute_weight_grad
from jacobiconv_fast.ops.filters import Grads
from jacobiconv_fast.ops.recompute import differentiate_composite, is_plain_backward
from jacobiconv_fast.ops.registration import get_bare_apply


def _to_saveable(tensor: Tensor) -> Tensor:
    """A new reference to a cached tensor, which may have been made in inference mode."""
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def select_stored(pattern: SparsityPattern, per_entry: Tensor) -> Tensor:
    """`pattern.select_stored`, for a tensor that may require gradients."""
    origin = pattern.origin
    return per_entry if origin is None else per_entry.index_select(0, _to_saveable(origin))


def expand_stored(pattern: SparsityPattern, values: Tensor) -> Tensor:
    """The adjoint of `select_stored`."""
    if pattern.origin is None:
        return values
    zeros = values.new_zeros(pattern.snapshot[0].shape[0])
    return zeros.index_copy(0, _to_saveable(pattern.origin).long(), values)


class _Normalize(Function):
    """Returns the values, and the matrix's snapshot of `weight` as the identity function of it.

    A second derivative starts from that snapshot, so the caller may update `weight` in place.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Matrix, weight: Tensor) -> tuple[Tensor, Tensor]:
        assert matrix.edge_weight is not None
        outputs = _to_saveable(matrix.compute_entry_values()), _to_saveable(matrix.edge_weight)
        ctx.matrix = matrix
        ctx.save_for_backward(*outputs)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_snapshot: Tensor | None) -> Grads:
        if grad is None:
            return None, grad_snapshot
        matrix, (values, snapshot) = ctx.matrix, ctx.saved_tensors
        result = compute_weight_grad(matrix, values, grad) if is_plain_backward(grad) else None
        if result is None:
            pattern = matrix.pattern

            def compute_values(weight: Tensor) -> Tensor:
                values = pattern.convention.compute_values(*pattern.edges, weight, pattern.shape[0])
                return select_stored(pattern, values)

            (result,) = differentiate_composite(compute_values, [snapshot], [True], grad)
        assert result is not None
        return None, result if grad_snapshot is None else result + grad_snapshot


_normalize: Callable[..., tuple[Tensor, Tensor]] = get_bare_apply(_Normalize)


@cache_layout
def _get_fixed_values(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # A later call may have to save them for backward.
        return matrix.compute_entry_values().to(dtype, copy=True)


def compute_stored_values(
    matrix: Matrix, weight: Tensor | None, mask: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The values of `matrix` times `mask`, in at least the precision of `dtype`.

    `weight` is None, or the tensor that `matrix` was prepared from and that needs a gradient.
    """
    values = _get_fixed_values(matrix, dtype) if weight is None else _normalize(matrix, weight)[0]
    if mask is None:
        return values
    pattern, mask = matrix.pattern, mask.to(values.dtype)
    if pattern.convention.adds_loops:
        mask = pad(mask, (0, pattern.shape[0]), value=1)
    return values * select_stored(pattern, mask)
