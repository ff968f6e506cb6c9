"""linear(dropout(x), weight, bias), where an entry's mask depends on its row-major index in x.

A constant x on the CPU is scanned once. An eager call passes the entries that it found to the
backward pass, and a traced one, whose sizes must not depend on the data, scans again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from jacobiconv_fast._compat.tensors import is_materialized
from jacobiconv_fast._compat.tracing import is_eager, is_exporting, needs_grad
from jacobiconv_fast._utils.modes import is_readable, needs_tensor_path
from jacobiconv_fast.backends import get_backend, masks
from jacobiconv_fast.backends.interface import FeatureEntries
from jacobiconv_fast.graph.convention import UNNORMALIZED_CONVENTION
from jacobiconv_fast.graph.inputs import read_edges
from jacobiconv_fast.ops.block_linear import apply_block_linear
from jacobiconv_fast.ops.dispatch import look_up_edges
from jacobiconv_fast.ops.dropout import dropped_product
from jacobiconv_fast.ops.filters import Grads, NeedsGrad
from jacobiconv_fast.ops.products import multiply_entries, product
from jacobiconv_fast.ops.registration import Operator, get_bare_apply


def apply_dropout(x: Tensor, p: float) -> Tensor:
    """`functional.dropout(x, p)` for a dense x, with no stored mask."""
    if not p:
        return x
    if needs_tensor_path(x.device) or not x.numel():
        return functional.dropout(x, p)
    return dense_dropout(x, masks.generate_keys(1, device=x.device), p)


def apply_dropout_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    p: float,
    dense_linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = apply_block_linear,
) -> Tensor:
    """For a dense `[..., F]` or a sparse `[N, F]` x, and a `[C, F]` weight on its device.

    `dense_linear` runs the product if that is faster. Otherwise an eager call does not save x.
    """
    is_dense = x.layout == torch.strided
    if not is_dense and x.dtype != weight.dtype:
        x = x.to(weight.dtype)
    if (
        not x.is_cpu
        or needs_grad(x)
        or needs_tensor_path(x.device)
        or x.dtype != weight.dtype
        or (bias is not None and (bias.dtype != weight.dtype or not bias.is_cpu))
        or (is_dense and (torch.is_autocast_enabled("cpu") or not x.numel()))
    ):
        if is_dense:
            return dense_linear(apply_dropout(x, p), weight, bias)
        return _multiply_sparse(x, weight, bias, _generate_keys(x, p), p)
    keys = _generate_keys(x, p)
    matrix = x.reshape(-1, x.shape[-1]) if is_dense and x.dim() != 2 else x
    if is_eager():
        tensors = (x, weight) if bias is None else (x, weight, bias)
        entries = None
        if all(map(is_materialized, tensors)) and (is_dense or not x.dense_dim()):
            entries = get_backend(x.device).compress_features(matrix, keys, p, weight.shape[0])
        if entries is not None:
            out: Tensor = _multiply_entries(entries, weight, bias)
            return out if matrix is x else out.view(*x.shape[:-1], -1)
    elif is_dense and (p or not is_exporting()):
        keys = x.new_zeros(1, dtype=torch.int64) if keys is None else keys
        out = dropout_linear(weight, matrix, keys, p).view(*x.shape[:-1], weight.shape[0])
        return out if bias is None else out + bias
    if not is_dense:
        return _multiply_sparse(x, weight, bias, keys, p)
    return dense_linear(x if keys is None else dense_dropout(x, keys, p), weight, bias)


def _generate_keys(x: Tensor, p: float) -> Tensor | None:
    return (
        masks.generate_keys(1, device=x.device) if p and not needs_tensor_path(x.device) else None
    )


def _multiply_sparse(
    x: Tensor, weight: Tensor, bias: Tensor | None, keys: Tensor | None, p: float
) -> Tensor:
    """The product through the filters' own row gather, which every back end has."""
    cols, rows, values, _ = read_edges(x.coalesce() if x.is_sparse else x)
    assert values is not None
    shape, weights = (x.shape[0], x.shape[1]), weight.T
    if needs_tensor_path(x.device):
        out = multiply_entries(rows, cols, functional.dropout(values, p), shape[0], weights)
    # Fixed values are laid out once, with the pattern. The cache takes only finite ones.
    elif needs_grad(values) or not (is_readable(values) and values.sum().isfinite()):
        if keys is not None:
            tags = masks.compute_tags(rows.long() * shape[1] + cols)
            values = values * masks.compute_factors(tags, keys, p, values.dtype)
        handle = look_up_edges(cols, rows, None, shape, UNNORMALIZED_CONVENTION)
        out = product(weights, values, *shape, False, handle)
    else:
        handle = look_up_edges(cols, rows, values, shape, UNNORMALIZED_CONVENTION)
        if keys is None:
            out = product(weights, None, *shape, False, handle)
        else:
            out = dropped_product(weights[:, None], keys, p, *shape, False, handle)[:, 0]
    return out if bias is None else out + bias


class _MultiplyEntries(Function):
    """X weightᵀ + bias, for constant entries X."""

    @staticmethod
    def forward(ctx: Any, entries: FeatureEntries, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.entries, ctx.has_bias = entries, bias is not None
        return entries.multiply(weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        entries = ctx.entries
        if not (is_eager() and is_materialized(grad)):  # as under `is_grads_batched`
            grads = grad.mT @ entries.to_dense(), grad.sum(-2)
        elif torch.is_grad_enabled():
            grads = _MultiplyEntriesTransposed.apply(entries, grad)
        else:
            grads = entries.multiply_transposed(grad)
        return None, grads[0], grads[1] if ctx.has_bias else None


class _MultiplyEntriesTransposed(Function):
    """The adjoint of `_MultiplyEntries`."""

    @staticmethod
    def forward(ctx: Any, entries: FeatureEntries, grad: Tensor) -> tuple[Tensor, Tensor]:
        ctx.entries = entries
        return entries.multiply_transposed(grad)

    @staticmethod
    def backward(ctx: Any, weight: Tensor, bias: Tensor) -> Any:
        if is_eager() and is_materialized(weight) and is_materialized(bias):
            return None, _multiply_entries(ctx.entries, weight, bias)
        return None, ctx.entries.to_dense() @ weight.mT + bias


_multiply_entries: Any = get_bare_apply(_MultiplyEntries)


def _run_dense_dropout(x: Tensor, keys: Tensor, p: float) -> Tensor:
    signal = x.reshape(-1, 1, x.shape[-1] if x.dim() else 1)
    return get_backend(x.device).apply_dropout(signal, keys, p).view(x.shape)


def _run_product(is_backward: bool, operand: Tensor, x: Tensor, keys: Tensor, p: float) -> Tensor:
    entries = get_backend(x.device).compress_features(x, keys, p, operand.shape[is_backward])
    if entries is not None:
        return (
            entries.multiply_transposed(operand)[0]
            if is_backward
            else entries.multiply(operand, None)
        )
    dropped = _run_dense_dropout(x, keys, p) if p else x
    return operand.T @ dropped if is_backward else dropped @ operand.T


def _differentiate_linear(needs: NeedsGrad, grad: Tensor, weight: Tensor, *inputs: Any) -> Grads:
    grad_x = dense_dropout(grad @ weight, *inputs[1:]) if needs[1] else None
    return dropout_linear_backward(grad, *inputs) if needs[0] else None, grad_x, None


def _differentiate_backward(needs: NeedsGrad, weight: Tensor, grad: Tensor, *inputs: Any) -> Grads:
    grad_x = dense_dropout(grad @ weight, *inputs[1:]) if needs[1] else None
    return dropout_linear(weight, *inputs) if needs[0] else None, grad_x, None


dense_dropout: Operator[Tensor] = Operator(
    "dense_dropout(Tensor x, Tensor keys, float p) -> Tensor",
    2,
    _run_dense_dropout,
    lambda x, *_: x.new_empty(x.shape),
    lambda needs, grad, x, keys, p: (dense_dropout(grad, keys, p), None),
)
dropout_linear = Operator(
    "dropout_linear(Tensor weight, Tensor x, Tensor keys, float p) -> Tensor",
    3,
    lambda *arguments: _run_product(False, *arguments),
    lambda weight, x, *_: x.new_empty((x.shape[0], weight.shape[0])),
    _differentiate_linear,
)
dropout_linear_backward = Operator(
    "dropout_linear_backward(Tensor grad, Tensor x, Tensor keys, float p) -> Tensor",
    3,
    lambda *arguments: _run_product(True, *arguments),
    lambda grad, x, *_: x.new_empty((grad.shape[1], x.shape[1])),
    _differentiate_backward,
)
